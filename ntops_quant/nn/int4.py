"""INT4 layers, stored in the layout of compressed-tensors whichever they were packed from."""

import torch

from ntops_quant import Int4Weight, checks
from ntops_quant.formats.registry import FORMATS
from ntops_quant.nn.base import QuantizedExperts, QuantizedLinear

_SPEC = FORMATS["int4"].default


class Int4Linear(QuantizedLinear):
    """`int4_linear` on weights `[N, K]` from `pack_int4_weight`."""

    format = "int4"

    def __init__(self, weight: Int4Weight, bias: torch.Tensor | None = None) -> None:
        super().__init__(_SPEC, _twin("weight", weight), bias)

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, group_size: int = 128, zero_points: bool = False
    ) -> "Int4Linear":
        """Round a layer's weight, with the scales that lose least. They get its dtype.

        Args:
            group_size: 32, 64, 128 or 256, which divides `in_features`, or -1 for a row.
        """
        group = checks.group_size("group_size", group_size, linear.weight.shape[1])

        return cls._quantized(linear, _SPEC.but(block=(1, group), zero_points=zero_points))


class Int4Experts(QuantizedExperts):
    """`int4_moe`, whose arguments these are."""

    format = "int4"

    def __init__(
        self,
        gate_up: Int4Weight,
        down: Int4Weight,
        *,
        activation: str = "silu",
        limit: float | None = None,
        gate_cap: float = 4.0,
        up_cap: float | None = 25.0,
    ) -> None:
        weights = _twin("gate_up", gate_up), _twin("down", down)
        super().__init__(
            _SPEC, *weights, activation=activation, limit=limit, gate_cap=gate_cap, up_cap=up_cap
        )


def _twin(name: str, weight: Int4Weight) -> Int4Weight:
    """The twin shares the packed tensors, which are the same for every layout."""
    Int4Weight.check(name, weight)

    if weight.shape[-1] % 8:
        checks.fail(name, "have rows of whole words, 8 codes each", weight.shape)

    twin = weight.to(weight.device)
    twin.layout = _SPEC.layout

    return twin
