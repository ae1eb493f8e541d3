"""A block-FP8 expert layer. Every side starts from the same bf16 tokens, ids and weights."""

import dataclasses
from typing import ClassVar

import torch

import ntops_quant
from benchmarks.cases.common import modular
from benchmarks.cases.common.fp8_weights import BLOCK, projection
from benchmarks.cases.common.routes import Routed
from benchmarks.harness.case import Inputs, Rival, Run, Tensors
from ntops_quant import reference


@dataclasses.dataclass(frozen=True)
class Fp8Moe(Routed):
    op = "fp8_moe"
    arithmetic = "fp8"
    untimed: ClassVar[tuple[tuple[str, str], ...]] = (
        ("flashinfer_cutlass", "under expert parallelism"),
    )

    # A 16-bit rounding can move an intermediate FP8 code by a step, which costs up to 0.02 in norm.
    atol = 2**-2
    l2 = 0.03

    @property
    def rule(self) -> str:
        return "fp8_experts"

    def inputs(self, index: int, device: torch.device) -> Inputs:
        return self.routes(device) | {
            "gate_up": projection(self.experts, 2 * self.inner, self.hidden, device),
            "down": projection(self.experts, self.hidden, self.inner, device),
        }

    def expected(self, inputs: Inputs) -> Tensors:
        x, ids, weights, (w1, s1), (w2, s2) = inputs.values()

        return (reference.fp8_moe(x, ids, weights, w1, w2, s1, s2),)

    def ours(self, inputs: Inputs) -> Run:
        x, ids, weights, (w1, s1), (w2, s2) = inputs.values()

        return Run(lambda: ntops_quant.fp8_moe(x, ids, weights, w1, w2, s1, s2))

    def rivals(self) -> dict[str, Rival]:
        return modular.rivals(self, "vllm_triton", "deepgemm", block_shape=BLOCK)


# DeepSeek-V3 on one of eight GPUs, Qwen3-30B-A3B, and Qwen3-Next.
MODELS = (256, 7168, 256, 8), (128, 2048, 768, 8), (512, 2048, 512, 10)
CASES = (
    *(Fp8Moe(tokens, *sizes) for sizes in MODELS for tokens in (1, 16, 128, 1024, 8192)),
    *(Fp8Moe(tokens, *MODELS[0], headline=False) for tokens in (2, 4, 3000)),
    Fp8Moe(2048, *MODELS[0], skewed=True, headline=False),
    *(Fp8Moe(tokens, *MODELS[1], headline=False) for tokens in (2, 4, 48, 384, 3000)),
    Fp8Moe(128, *MODELS[1], skewed=True, headline=False),
    Fp8Moe(3000, *MODELS[2], headline=False),
    # Few wide experts, and DeepSeek-V2-Lite's.
    Fp8Moe(5000, 8, 4096, 7168, 2, headline=False),
    Fp8Moe(200, 64, 2048, 1408, 6, headline=False),
)
SMALL = (Fp8Moe(3, 4, 128, 128, 2),)
