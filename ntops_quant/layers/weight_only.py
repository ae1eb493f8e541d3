"""The layers on weights that the GEMM decodes to the activations' dtype, or to FP8."""

from typing import Any, NamedTuple

import torch

from ntops_quant import runtime, tuning
from ntops_quant.formats.operands import WHOLE_AXIS, Encoded, Scaled
from ntops_quant.kernels.device.activation import gated_rows
from ntops_quant.kernels.gemm import weight_only
from ntops_quant.language.functions import DeviceFunction
from ntops_quant.layers import splits
from ntops_quant.layers.activation import Activation
from ntops_quant.layers.cast import Cast, decoded, empty_results
from ntops_quant.layers.rows import Rows


class WeightOnly(NamedTuple):
    """See `Projection`."""

    weight: Encoded
    bias: torch.Tensor | None
    cast: Cast | None
    invariant: bool

    def linear(self, y: torch.Tensor, x: torch.Tensor) -> None:
        (m, n), target = y.shape, runtime.target_of(y.device)

        if self.weight.decoder.fp8:
            tiles = self._fp8_tiles(m)._replace(even=True, band=8)
        else:
            tiles = tuning.packed_linear(m, n, x.shape[1], self._narrow, self.invariant, target)

        split = tiles.splits > 1
        partials = runtime.empty(y, (m, tiles.splits, n), torch.float32) if split else y[:, None]
        rows = Rows(m, 1, target)
        self._launch(Scaled(partials[None]), self._input(x[None]), rows, tiles, "plain", split)

        if split:
            splits.add_up(y, partials.transpose(0, 1), None)

    def grouped(self, y: torch.Tensor, x: torch.Tensor, rows: Rows) -> None:
        tiles = self._tiles(rows, "plain")
        self._launch(Scaled(y.unsqueeze(-2)), self._input(x), rows, tiles, "plain", False)

    def gate_up(
        self, x: torch.Tensor, rows: Rows, activation: Activation, next_cast: Cast | None
    ) -> Scaled:
        tiles, n = self._tiles(rows, "gate_up"), self.weight.shape[1]

        if not rows.few:
            rows.sort(launch_dependents_early=tiles.listed)

        a, shape = self._input(x, by_column=False), (rows.count, n // activation.rows)

        if tiles.splits > 1:
            partials = runtime.empty(x, (rows.count, tiles.splits, n), torch.float32)
            self._launch(Scaled(partials), a, rows, tiles, "gate_up", True)

            return splits.activated(x, partials.transpose(0, 1), activation, None)

        # A tile whose results are one whole group casts them, if the next product is in FP8.
        whole = 0 if n % tiles.block_n else tiles.block_n // activation.rows
        casts = next_cast and next_cast.interleave and whole == next_cast.group
        hidden, y, cast = empty_results(x, shape, next_cast if casts else None)
        results = Scaled(y[:, None], hidden.scale)
        self._launch(results, a, rows, tiles, "gate_up", False, activation, cast)

        return hidden

    def down(self, hidden: Scaled, rows: Rows, dtype: torch.dtype) -> torch.Tensor:
        tiles = self._tiles(rows, "down")

        if hidden.scale is None:
            a = self._input(hidden.values)
        else:
            a = hidden if self.weight.decoder.fp8 else Scaled(decoded(hidden, dtype))

        shape = rows.count, tiles.splits, self.weight.shape[1]
        results = runtime.empty(a.values, shape, dtype if tiles.splits == 1 else torch.float32)
        self._launch(Scaled(results), a, rows, tiles, "down", True)

        return results.flatten(end_dim=1)

    def _input(self, x: torch.Tensor, by_column: bool = True) -> Scaled:
        if self.cast is None:
            return Scaled(x)

        if not self.weight.decoder.fp8:
            return Scaled(self.cast.rounded(x.flatten(end_dim=-2)).view(x.shape))

        values, scale, block = self.cast(x.flatten(end_dim=-2), by_column)
        assert scale is not None

        return Scaled(values.view(x.shape), scale.unflatten(0, x.shape[:-1]), block)

    @property
    def _narrow(self) -> bool:
        return self.weight.decoder.widen is None

    def _fp8_tiles(self, rows: float) -> tuning.PackedTiles:
        assert self.cast
        group = self.weight.decoder.group if self.weight.decoder.step_scales else WHOLE_AXIS

        return tuning.packed_fp8(rows, self.cast.group, min(self.cast.group, group))

    def _tiles(self, rows: Rows, role: str) -> tuning.PackedTiles:
        if self.weight.decoder.fp8:
            return self._fp8_tiles(rows.each)

        (experts, n, k), count = self.weight.shape, rows.expected
        options = role, self._narrow, rows.target, self.weight.decoder.view is not None
        tiles = tuning.mxfp4_grouped_gemm(count, experts, n, k, *options)

        if rows.few:
            tiles = tiles._replace(heights=(tuning.FEW_ROUTES,), resident=None)

        # Only an expert layer has kernels that add up splits.
        return tiles._replace(splits=1) if role == "plain" or self.invariant else tiles

    def _launch(
        self,
        y: Scaled,
        x: Scaled,
        rows: Rows,
        tiles: tuning.PackedTiles,
        role: str,
        launch_dependents_early: bool,
        activation: Activation | None = None,
        cast: DeviceFunction | None = None,
    ) -> None:
        shape, decoder, *tensors = self.weight
        bias = self.bias if self.bias is None or self.bias.ndim == 2 else self.bias[None]
        names = "codes", "scales", "zeros", "row_scales", "bias"
        parts = activation.rows if activation and not activation.interleaved else 1
        options, tables = rows.locate(tiles.height, tiles.heights[0], tiles.listed, role)
        weights: dict[str, Any] = dict(zip(names, (*tensors, bias), strict=True))
        by_token = x.block[1] == WHOLE_AXIS

        runtime.kernel(
            weight_only.premake,
            rows.target,
            name=f"{decoder.name}_grouped_gemm",
            launch_dependents_early=launch_dependents_early,
            n=shape[-2],
            k=shape[-1],
            outputs=y.values.shape[-1],
            decoder=decoder,
            activate=activation and activation.of(gated_rows),
            cast=cast,
            parts=parts,
            **options | tiles.settings(),
        )(
            y=y.values,
            y_scales=y.scale,
            x=x.values,
            x_scales=None if by_token else x.scale,
            token_scales=x.scale if by_token else None,
            **{
                name: t if t is None else t.unflatten(-1, (parts, -1))
                for name, t in weights.items()
            },
            **tables,
            **activation.scalars if activation else {"alpha": 0.0, "limit": 0.0},
        )
