"""Qwen3-30B-A3B's gate/up projection in block FP8, with random routing.

We take rows sorted by expert and find our tiles on the device, inside the timing. DeepGEMM's rows
are sorted and padded, and the Triton kernel's routing tables are built, outside the timing.
"""

import dataclasses
import functools

import torch

import ntops_quant
from benchmarks.cases.common.fp8_weights import BLOCK, projection, tma_aligned
from benchmarks.harness.case import Case, Inputs, Rival, Run, Tensors, randn
from ntops_quant import reference


@dataclasses.dataclass(frozen=True)
class Fp8Experts(Case):
    op = "fp8_grouped_gemm"
    axes = "tokens, experts x N x K"
    arithmetic = "fp8"
    atol = 2**-8  # Hopper's FP8 tensor cores keep about 14 bits within a K block.

    tokens: int
    experts: int = 128
    n: int = 1536
    k: int = 2048
    top: int = 8

    @property
    def name(self) -> str:
        return f"{self.tokens}, {self.experts}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.top * self.n * self.k

    @property
    def rule(self) -> str:
        return "fp8_experts"

    def inputs(self, index: int, device: torch.device) -> Inputs:
        tokens = randn(self.tokens, self.k, device=device).to(torch.float8_e4m3fn)
        scales = torch.rand(self.tokens, self.k // 128, device=device) + 0.5
        ids = torch.rand(self.tokens, self.experts, device=device).topk(self.top).indices.int()
        order = ids.flatten().argsort(stable=True)
        b, scale_b = projection(self.experts, self.n, self.k, device)
        operands = {
            "a": tokens.view(torch.uint8)[order // self.top].view(tokens.dtype),
            "b": b,
            "scale_a": scales[order // self.top].T.contiguous().T,  # Column-major, as DeepGEMM's.
            "scale_b": scale_b,
            "offs": (ids.reshape(-1, 1) <= torch.arange(self.experts, device=device)).sum(0).int(),
        }

        return operands | {"tokens": tokens, "scales": scales, "ids": ids, "order": order}

    def traffic(self, inputs: Inputs) -> int:
        weights = inputs["ids"].unique().numel() * self.n * self.k

        return weights + inputs["scale_a"].nbytes + len(inputs["a"]) * (self.k + 2 * self.n)

    def expected(self, inputs: Inputs) -> Tensors:
        return (reference.fp8_grouped_gemm(*list(inputs.values())[:5], out_dtype=torch.float32),)

    def ours(self, inputs: Inputs) -> Run:
        return Run(functools.partial(ntops_quant.fp8_grouped_gemm, *list(inputs.values())[:5]))

    def rivals(self) -> dict[str, Rival]:
        return {
            "deepgemm": Rival("m_grouped_fp8_gemm_nt_contiguous", self._deepgemm),
            "vllm_triton": Rival("invoke_fused_moe_triton_kernel", self._triton),
        }

    def _deepgemm(self, inputs: Inputs) -> Run:
        from vllm.model_executor.layers.fused_moe.deep_gemm_utils import deepgemm_moe_permute
        from vllm.utils import deep_gemm

        # On Hopper, vLLM gives it each expert's last row, so that it skips the unused blocks.
        layout = {"use_psum_layout": True}
        a, scale_a, ends, places, alignment = deepgemm_moe_permute(
            inputs["tokens"], inputs["scales"], inputs["ids"], self.experts, None, None, **layout
        )
        left = a, tma_aligned(scale_a)
        right = inputs["b"], inputs["scale_b"]

        def call() -> torch.Tensor:
            y = a.new_empty((len(a), self.n), dtype=torch.bfloat16)

            with deep_gemm.mk_alignment_scope(alignment):
                deep_gemm.m_grouped_fp8_gemm_nt_contiguous(left, right, y, ends, **layout)

            return y

        return Run(call, lambda y: (y[places.flatten()[inputs["order"]].long()],))

    def _triton(self, inputs: Inputs) -> Run:
        import triton.language as tl
        from vllm.model_executor.layers.fused_moe.fused_moe import (
            _prepare_expert_assignment,
            invoke_fused_moe_triton_kernel,
            try_get_optimal_moe_config,
        )

        a, b, down = inputs["tokens"], inputs["b"], (self.experts, self.k, self.n // 2)
        tiles = try_get_optimal_moe_config(b.shape, down, self.top, "fp8_w8a8", self.tokens, BLOCK)
        tables = _prepare_expert_assignment(
            inputs["ids"], tiles, self.tokens, self.top, self.experts, None, block_shape=BLOCK
        )

        def call() -> torch.Tensor:
            y = a.new_empty((self.tokens, self.top, self.n), dtype=torch.bfloat16)
            invoke_fused_moe_triton_kernel(
                *(a, b, y, inputs["scales"], inputs["scale_b"], None, *tables),
                mul_routed_weight=False,
                top_k=self.top,
                config=tiles,
                compute_type=tl.bfloat16,
                use_fp8_w8a8=True,
                use_int8_w8a8=False,
                use_int8_w8a16=False,
                use_int4_w4a16=False,
                per_channel_quant=False,
                block_shape=BLOCK,
            )

            return y

        return Run(call, lambda y: (y.flatten(0, 1)[inputs["order"]],))


CASES = (
    *(Fp8Experts(tokens) for tokens in (1, 16, 128, 1024, 8192)),
    *(Fp8Experts(tokens, headline=False) for tokens in (4, 384, 3000)),
)
SMALL = (Fp8Experts(5, 4, 128, 256, top=2),)
