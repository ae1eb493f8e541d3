"""Expert layers of 4-bit weights whose activations are cast to FP8, by group or by token."""

import dataclasses
from typing import Any, ClassVar

import torch

import ntops_quant
from benchmarks.cases.common import humming, int4_weights, mxfp4_weights
from benchmarks.cases.common.routes import Routed
from benchmarks.harness.case import Inputs, Rival, Run, Tensors, cached
from ntops_quant import reference
from ntops_quant.reference.weights import Int4, Mxfp4

_mxfp4 = cached(2)(mxfp4_weights.Projection)


@cached(2)
def _for_humming(projection: Any, group: int) -> humming.Humming:
    return projection.for_humming(group)


@dataclasses.dataclass(frozen=True)
class PerGroup(Routed):
    op = "w4a8_moe_per_group"
    arithmetic = "fp8"
    cast: ClassVar[str] = "fp8_per_group"
    group: ClassVar[int] = 128  # Humming's word for the cast; 0 is a whole token.

    # A 16-bit rounding can move an intermediate FP8 code by a step, which costs up to 0.02 in norm.
    atol = 2**-2
    l2 = 0.03
    rival_error = 0.08  # Each side's two casts may cost 0.044, and need not round alike.

    int4: bool = False  # In groups of 128. The others are MXFP4.

    @property
    def name(self) -> str:
        return super().name + ", INT4" * self.int4

    @property
    def rule(self) -> str:
        return "mxfp4_grouped_gemm"

    def inputs(self, index: int, device: torch.device) -> Inputs:
        def projection(n: int, k: int, seed: int) -> Any:
            if self.int4:
                return int4_weights.projection((self.experts, n, k), 128, seed, device)

            return _mxfp4(self.experts, n, k, seed, device)

        return self.routes(device) | {
            "gate_up": projection(2 * self.inner, self.hidden, 0),
            "down": projection(self.hidden, self.inner, 1),
        }

    def expected(self, inputs: Inputs) -> Tensors:
        x, ids, weights, *both = inputs.values()
        gate_up, down = ((Int4 if self.int4 else Mxfp4)(*p.checkpoint) for p in both)

        return (reference.moe(x, ids, weights, gate_up, down, input_quant=self.cast),)

    def ours(self, inputs: Inputs) -> Run:
        x, ids, weights, gate_up, down = inputs.values()
        packed = gate_up.ours, down.ours

        return Run(lambda: ntops_quant.moe(x, ids, weights, *packed, input_quant=self.cast))

    def rivals(self) -> dict[str, Rival]:
        return {"humming": Rival(humming.LAYER_CALLS, self._humming, ("humming", "vllm"))}

    def _humming(self, inputs: Inputs) -> Run:
        x, ids, weights, *both = inputs.values()
        up, down = (_for_humming(p, self.group).for_routes(ids.numel()) for p in both)

        return Run(lambda: humming.layer(up, down, humming.SILU, x, ids, weights))


class PerToken(PerGroup):
    op = "w4a8_moe_per_token"
    cast, group = "fp8_per_token", 0


# Many narrow experts, as under tensor parallelism, and few wide ones, as under expert parallelism.
_MODELS = (256, 4096, 512, 6), (64, 4096, 2048, 6)
CASES = (
    *(
        kind(tokens, *sizes)
        for kind in (PerGroup, PerToken)
        for sizes in _MODELS
        for tokens in (1, 16, 128, 1024, 8192)
    ),
    *(PerToken(tokens, 128, 2048, 768, 8, int4=True, headline=False) for tokens in (16, 2048)),
)
SMALL = (PerGroup(3, 4, 128, 128, 2), PerToken(3, 4, 128, 128, 2, int4=True))
