"""NVFP4 weights on 16-bit activations: Llama-3-8B's gate/up, and Qwen3-30B-A3B's experts."""

from typing import Any

import torch

import ntops_quant
from benchmarks.cases.common import nvfp4_weights
from benchmarks.cases.common.routes import marlin_sum
from benchmarks.cases.int4_linear import Int4Linear
from benchmarks.cases.int4_moe import Int4Moe
from benchmarks.harness.case import Inputs, Rival, Run, Tensors, randn
from ntops_quant import reference


class Nvfp4Linear(Int4Linear):
    op = "nvfp4_linear"
    atol = 2**-12  # These weights are exact in bf16.

    def inputs(self, index: int, device: torch.device) -> Inputs:
        weight = nvfp4_weights.projection((self.n, self.k), index, device)

        return {"x": randn(self.m, self.k, device=device), "weight": weight}

    def expected(self, inputs: Inputs) -> Tensors:
        return (reference.linear(inputs["x"].float(), inputs["weight"].checkpoint),)

    def ours(self, inputs: Inputs) -> Run:
        x, weight = inputs["x"], inputs["weight"].ours

        return Run(lambda: ntops_quant.linear(x, weight))

    def rivals(self) -> dict[str, Rival]:
        return {
            "humming": super().rivals()["humming"],
            "marlin/nvfp4 linear": Rival("apply_fp4_marlin_linear", self._marlin, slow_start=True),
        }

    def _marlin(self, inputs: Inputs) -> Run:
        from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

        x, locks = inputs["x"], marlin_utils.marlin_make_workspace_new(inputs["x"].device)
        weight = *inputs["weight"].marlin, locks, self.n, self.k

        return Run(lambda: marlin_utils_fp4.apply_fp4_marlin_linear(x, *weight))


class Nvfp4Moe(Int4Moe):
    op, function = "nvfp4_moe", "moe"

    def _projection(self, shape: tuple[int, ...], seed: int, device: torch.device) -> Any:
        return nvfp4_weights.projection(shape, seed, device)

    def rivals(self) -> dict[str, Rival]:
        return {
            "humming": super().rivals()["humming"],
            "marlin/nvfp4": Rival("fused_marlin_moe", self._marlin, slow_start=True),
        }

    def _marlin(self, inputs: Inputs) -> Run:
        from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
        from vllm.model_executor.layers.quantization.utils import marlin_utils
        from vllm.scalar_type import scalar_types

        x, ids, weights, gate_up, down = inputs.values()
        w1, s1, g1, w2, s2, g2 = nvfp4_weights.marlin_experts(gate_up, down)
        arguments = x, w1, w2, None, None, s1, s2, weights, ids, scalar_types.float4_e2m1f.id
        options = {
            "global_scale1": g1,
            "global_scale2": g2,
            "workspace": marlin_utils.marlin_make_workspace_new(x.device, 4),
            "moe_sum": marlin_sum,
        }

        return Run(lambda: fused_marlin_moe(*arguments, **options))


_TOKENS = 1, 16, 128, 1024, 8192
CASES = (
    *(Nvfp4Linear(m, 28672, 4096) for m in _TOKENS),
    Nvfp4Linear(48, 4096, 14336, headline=False),
    *(Nvfp4Moe(tokens, 128, 2048, 768, 8) for tokens in _TOKENS),
    Nvfp4Moe(384, 128, 2048, 768, 8, headline=False),
)
SMALL = (Nvfp4Linear(3, 48, 256), Nvfp4Moe(3, 4, 64, 32, 2))
