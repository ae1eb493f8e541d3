"""What is launched for a layer, and in which order. The callers have checked the arguments."""

import math
from typing import Protocol

import torch

from ntops_quant import runtime, tuning
from ntops_quant.formats.operands import Scaled
from ntops_quant.formats.weight import PackedWeight
from ntops_quant.layers.activation import Activation
from ntops_quant.layers.block_scaled import BlockScaled
from ntops_quant.layers.cast import Cast
from ntops_quant.layers.rows import Rows
from ntops_quant.layers.weight_only import WeightOnly


class Projection(Protocol):
    """`cast(x) @ weight.T + bias` in each of its roles. There is one for each form of operand."""

    @property
    def cast(self) -> Cast | None: ...

    def linear(self, y: torch.Tensor, x: torch.Tensor) -> None:
        """Both are matrices."""

    def grouped(self, y: torch.Tensor, x: torch.Tensor, rows: Rows) -> None:
        """Both have a first axis of experts if the rows have no `ends`."""

    def gate_up(
        self, x: torch.Tensor, rows: Rows, activation: Activation, next_cast: Cast | None, /
    ) -> Scaled:
        """Sort the routes if need be, and return their activations, perhaps already cast."""

    def down(self, hidden: Scaled, rows: Rows, dtype: torch.dtype) -> torch.Tensor:
        """Return each route's weighted result."""


def projection(
    weight: PackedWeight,
    bias: torch.Tensor | None,
    x: torch.Tensor,
    rows: float,
    cast: Cast | None,
    invariant: bool,
) -> Projection:
    """`rows` is how many of them each expert can expect."""
    target, outputs = runtime.target_of(x.device), math.prod(weight.shape[:-1])
    fp8 = cast is not None and not invariant and tuning.decodes_to_fp8(rows, outputs, target)
    operand = weight.operand(x, target, fp8)

    if isinstance(operand, Scaled):
        return BlockScaled(operand, bias, cast, invariant)

    cast = cast and cast._replace(interleave=operand.decoder.fp8)

    return WeightOnly(operand, bias, cast, invariant)


def moe(
    y: torch.Tensor,
    x: torch.Tensor,
    rows: Rows,
    gate_up: Projection,
    down: Projection,
    activation: Activation,
) -> None:
    hidden = gate_up.gate_up(x, rows, activation, down.cast)
    rows.combine(y, down.down(hidden, rows, x.dtype))
