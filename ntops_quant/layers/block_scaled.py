"""The layers on weights that the tensor cores take as they are stored."""

from typing import Any, NamedTuple

import torch

from ntops_quant import runtime, tuning
from ntops_quant.formats.operands import Scaled
from ntops_quant.kernels.device.activation import gated, relu2
from ntops_quant.language.functions import DeviceFunction
from ntops_quant.layers import block_scaled_gemm as gemm
from ntops_quant.layers import splits
from ntops_quant.layers.activation import Activation
from ntops_quant.layers.cast import Cast, empty_results
from ntops_quant.layers.rows import Rows


class BlockScaled(NamedTuple):
    """See `Projection`."""

    weight: Scaled
    bias: torch.Tensor | None
    cast: Cast | None
    invariant: bool

    def linear(self, y: torch.Tensor, x: torch.Tensor) -> None:
        b, target = self.weight, runtime.target_of(x.device)
        b = Scaled(b.values[0], b.scale[0], b.block) if b.values.ndim == 3 else b  # type: ignore[index]
        few = not self.invariant and tuning.casts_inside(len(x), y.shape[1], x.shape[1], target)
        a, cast = self._input(x, inside=few and self.cast is not None and self.cast.group == 128)
        gemm.dense(y, a, b, self.bias, self.invariant, cast, after_cast=a.scale is not None)

    def grouped(self, y: torch.Tensor, x: torch.Tensor, rows: Rows) -> None:
        a, _ = self._input(x.flatten(end_dim=-2))
        gemm.grouped(y.view(-1, y.shape[-1]), a, self.weight, self.bias, rows, self.invariant)

    def gate_up(
        self, x: torch.Tensor, rows: Rows, activation: Activation, next_cast: Cast | None
    ) -> Scaled:
        if self.invariant or not rows.few:
            rows.sort(launch_dependents_early=True, prefetched=self.weight.values)

        a, two = self.cast(x, by_column=False) if self.cast else Scaled(x), activation.rows == 2
        weights = self._halves(activation) if two else {"b": (self.weight, self.bias)}
        b, _ = next(iter(weights.values()))
        tiles = gemm.expert_tiles(a, b, rows, "gate_up", self.invariant, bool(self.cast))

        if tiles.splits > 1:
            return splits.activated(x, self._partials(a, rows, tiles), activation, next_cast)

        # A tile as wide as a group casts its results. Narrower ones leave that to the next GEMM.
        casts = two and next_cast and tiles.block_n == next_cast.group
        shape = rows.count, b.values.shape[1]
        hidden, y, cast = empty_results(x, shape, next_cast if casts else None)

        options = {"launch_dependents_early": not rows.few, "activate": relu2, "cast": cast}
        options |= {"name": "", "activate": activation.of(gated)} if two else {}
        arguments = {"scale_y": hidden.scale, **activation.scalars} if two else {}
        gemm.by_expert(a, weights, rows, tiles, "gate_up", options, y=y, **arguments)

        return hidden

    def down(self, hidden: Scaled, rows: Rows, dtype: torch.dtype) -> torch.Tensor:
        # A pipeline cannot cast, and where the rule has one, it is the faster even so.
        piped = gemm.ruled_tiles(self.weight, rows, "down", self.invariant, rows.target.tma).groups
        a, cast = self._input(hidden.values, not piped) if hidden.scale is None else (hidden, None)
        y = runtime.empty(a.values, (rows.count, self.weight.values.shape[1]), dtype)
        tiles = gemm.expert_tiles(a, self.weight, rows, "down", self.invariant, bool(self.cast))

        # A cast in between is too short a wait to fetch weights in.
        tiles = tiles if a is hidden else tiles._replace(prefetch_steps=0)

        # Two programs fill an SM, so the sum's would all wait on the first few that come free.
        options = {"launch_dependents_early": tiles.resident == 1, "cast": cast}
        gemm.by_expert(a, {"b": (self.weight, self.bias)}, rows, tiles, "down", options, y=y)

        return y

    def _partials(self, a: Scaled, rows: Rows, tiles: tuning.Fp8Tiles) -> torch.Tensor:
        """Return the first projection of each split of K, as `[splits, rows, N]`."""
        shape = rows.count, tiles.splits, self.weight.values.shape[1]
        y = runtime.empty(a.values, shape, torch.float32)
        options = {"launch_dependents_early": True}
        gemm.by_expert(a, {"b": (self.weight, self.bias)}, rows, tiles, "gate_up", options, y=y)

        return y.transpose(0, 1)

    def _input(self, x: torch.Tensor, inside: bool = False) -> tuple[Scaled, DeviceFunction | None]:
        """Return the left operand, and any cast that is left for the GEMM to do `inside`."""
        if self.cast is None:
            return Scaled(x), None

        # It can if each of its steps is one group.
        a, k = Scaled(x, None, (1, self.cast.group)), x.shape[1]
        whole = min(self.cast.group, k) == min(gemm.step_of(a, self.weight), k)

        if inside and whole and self.cast.rule != "token":
            return a, self.cast.of_operand(runtime.target_of(x.device))

        return self.cast(x), None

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
