"""Kimi-K2's expert layer on one of eight GPUs, in symmetric INT4 with groups of 32."""

import dataclasses
from typing import Any

import torch

import ntops_quant
from benchmarks.cases.common import humming
from benchmarks.cases.common.int4_weights import projection
from benchmarks.cases.common.routes import Routed, marlin_sum
from benchmarks.harness.case import Inputs, Rival, Run, Tensors
from ntops_quant import reference

_GROUP = 32


@dataclasses.dataclass(frozen=True)
class Int4Moe(Routed):
    op = "int4_moe"
    arithmetic = "bf16"
    # The weights, the activations and each route are rounded; the reference's are not.
    atol = 2**-4
    l2 = 2**-6
    function = "int4_moe"

    @property
    def rule(self) -> str:
        return "mxfp4_grouped_gemm"

    def _projection(self, shape: tuple[int, ...], seed: int, device: torch.device) -> Any:
        return projection(shape, _GROUP, seed, device)

    def inputs(self, index: int, device: torch.device) -> Inputs:
        return self.routes(device) | {
            "gate_up": self._projection((self.experts, 2 * self.inner, self.hidden), 0, device),
            "down": self._projection((self.experts, self.hidden, self.inner), 1, device),
        }

    def expected(self, inputs: Inputs) -> Tensors:
        x, ids, weights, gate_up, down = inputs.values()
        layer = getattr(reference, self.function)

        return (layer(x.float(), ids, weights, gate_up.checkpoint, down.checkpoint),)

    def ours(self, inputs: Inputs) -> Run:
        x, ids, weights, gate_up, down = inputs.values()
        layer, packed = getattr(ntops_quant, self.function), (gate_up.ours, down.ours)

        return Run(lambda: layer(x, ids, weights, *packed))

    def rivals(self) -> dict[str, Rival]:
        return {
            "humming": Rival(humming.LAYER_CALLS, self._humming, ("humming", "vllm")),
            "marlin/int4": Rival("fused_marlin_moe", self._marlin, slow_start=True),
        }

    def _humming(self, inputs: Inputs) -> Run:
        x, ids, weights, *projections = inputs.values()
        up, down = (projection.humming.for_routes(ids.numel()) for projection in projections)

        return Run(lambda: humming.layer(up, down, humming.SILU, x, ids, weights))

    def _marlin(self, inputs: Inputs) -> Run:
        from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
        from vllm.model_executor.layers.quantization.utils import marlin_utils
        from vllm.scalar_type import scalar_types

        x, ids, weights, gate_up, down = inputs.values()
        (w1, s1), (w2, s2) = gate_up.marlin, down.marlin
        arguments = x, w1, w2, None, None, s1, s2, weights, ids, scalar_types.uint4b8.id
        locks = marlin_utils.marlin_make_workspace_new(x.device, 4)

        return Run(lambda: fused_marlin_moe(*arguments, workspace=locks, moe_sum=marlin_sum))


_KIMI = 384, 7168, 256, 8
CASES = (
    *(Int4Moe(tokens, *_KIMI) for tokens in (1, 16, 128, 1024, 8192)),
    *(Int4Moe(tokens, *_KIMI, headline=False) for tokens in (4, 384, 3000)),
    *(Int4Moe(tokens, *_KIMI, skewed=True, headline=False) for tokens in (128, 2048)),
    Int4Moe(700, 128, 2048, 768, 8, headline=False),
)
SMALL = (Int4Moe(3, 4, 64, 32, 2),)
