"""The layers on weights that the tensor cores take as they are stored."""

from typing import Any, NamedTuple

import torch

from ntops_quant import runtime, tuning
from ntops_quant.formats.operands import Scaled
from ntops_quant.kernels.device.activation import gated
from ntops_quant.layers import block_scaled_gemm as gemm
from ntops_quant.layers.activation import Activation
from ntops_quant.layers.cast import Cast
from ntops_quant.layers.rows import Rows


class BlockScaled(NamedTuple):
    """See `Projection`."""

    weight: Scaled
    bias: torch.Tensor | None
    cast: Cast
    invariant: bool

    def linear(self, y: torch.Tensor, x: torch.Tensor) -> None:
        b, target = self.weight, runtime.target_of(x.device)
        b = Scaled(b.values[0], b.scale[0], b.block) if b.values.ndim == 3 else b  # type: ignore[index]
        inside = self.cast.group == 128 and tuning.casts_inside(
            len(x), y.shape[1], x.shape[1], target
        )

        if inside and not self.invariant and (a := self._uncast(x)):
            gemm.dense(y, a, b, self.bias, False, self.cast.of_operand(target))
        else:
            gemm.dense(y, self.cast(x), b, self.bias, self.invariant, after_cast=True)

    def grouped(self, y: torch.Tensor, x: torch.Tensor, rows: Rows) -> None:
        a, y = self.cast(x.flatten(end_dim=-2)), y.view(-1, y.shape[-1])
        gemm.grouped(y, a, self.weight, self.bias, rows, self.invariant)

    def gate_up(
        self, x: torch.Tensor, rows: Rows, activation: Activation, next_cast: Cast | None
    ) -> Scaled:
        if self.invariant or not rows.few:
            rows.sort(launch_dependents_early=True, prefetched=self.weight.values)

        a, halves = self.cast(x, by_column=False), self._halves(activation)
        gate = halves["gate"][0]
        tiles = gemm.expert_tiles(a, gate, rows, "gate_up", self.invariant)
        shape = rows.count, gate.values.shape[1]
        options = {"name": "", "launch_dependents_early": not rows.few}

        # A tile as wide as a group casts its results. Narrower ones leave that to the next GEMM.
        if next_cast and tiles.block_n == next_cast.group:
            hidden = next_cast.empty(x, *shape)
            options["cast"] = next_cast.of_results(x.dtype, rows.target)
            y = hidden.values.view(torch.uint8)
        else:
            hidden = Scaled(y := runtime.empty(x, shape))

        options["activate"] = activation.of(gated)
        arguments = {"y": y, "scale_y": hidden.scale, **activation.scalars}
        gemm.by_expert(a, halves, rows, tiles, "gate_up", options, **arguments)

        return hidden

    def down(self, hidden: Scaled, rows: Rows, dtype: torch.dtype) -> torch.Tensor:
        a = (
            hidden
            if hidden.scale is not None
            else self._uncast(hidden.values) or self.cast(hidden.values)
        )
        y = runtime.empty(a.values, (rows.count, self.weight.values.shape[1]), dtype)
        tiles = gemm.expert_tiles(a, self.weight, rows, "down", self.invariant)
        options = {
            # Two programs fill an SM, so the sum's would all wait on the first few that come free.
            "launch_dependents_early": tiles.resident == 1,
            "cast": self.cast.of_operand(rows.target) if a.scale is None else None,
        }
        weights = {"b": (self.weight, self.bias)}
        gemm.by_expert(a, weights, rows, tiles, "down", options, y=y, route_weights=rows.weights)

        return y

    def _uncast(self, x: torch.Tensor) -> Scaled | None:
        """Return `x` for a GEMM to cast by itself, which it can if a step is one group."""
        a, k = Scaled(x, None, (1, self.cast.group)), x.shape[1]
        whole = min(self.cast.group, k) == min(gemm.step_of(a, self.weight), k)

        return a if whole and self.cast.rule != "token" else None

    def _halves(self, activation: Activation) -> dict[str, tuple[Scaled, Any]]:
        """Return the weights and the bias of the gates, and those of the up values."""
        values, scale, (height, width) = self.weight
        assert scale is not None

        # A block that has rows of both kinds serves both.
        if scale.shape[1] == 1 or (activation.interleaved and height > 1):
            scales, height = (scale, scale), height // 2 if scale.shape[1] > 1 else height
        else:
            scales = activation.split(scale, 1)  # type: ignore[assignment]

        biases = (None, None) if self.bias is None else activation.split(self.bias, 1)
        halves = zip(("gate", "up"), activation.split(values, 1), scales, biases, strict=True)

        return {name: (Scaled(v, s, (height, width)), bias) for name, v, s, bias in halves}
