"""The layers on weights that the GEMM decodes to the activations' dtype."""

from typing import Any, NamedTuple

import torch

from ntops_quant import runtime, tuning
from ntops_quant.formats.operands import Encoded, Scaled
from ntops_quant.kernels.device.activation import gated_rows
from ntops_quant.kernels.gemm import weight_only
from ntops_quant.layers import splits
from ntops_quant.layers.activation import Activation
from ntops_quant.layers.cast import Cast, decoded
from ntops_quant.layers.rows import Rows


class WeightOnly(NamedTuple):
    """See `Projection`."""

    weight: Encoded
    bias: torch.Tensor | None
    cast: Cast | None
    invariant: bool

    def linear(self, y: torch.Tensor, x: torch.Tensor) -> None:
        (m, n), target = y.shape, runtime.target_of(y.device)
        tiles = tuning.packed_linear(m, n, x.shape[1], self._narrow, self.invariant, target)
        split = tiles.splits > 1
        partials = runtime.empty(y, (m, tiles.splits, n), torch.float32) if split else y[:, None]
        self._launch(
            partials[None], self._input(x)[None], Rows(m, 1, target), tiles, "plain", split
        )

        if split:
            splits.add_up(y, partials.transpose(0, 1), None)

    def grouped(self, y: torch.Tensor, x: torch.Tensor, rows: Rows) -> None:
        self._launch(
            y.unsqueeze(-2), self._input(x), rows, self._tiles(rows, "plain"), "plain", False
        )

    def gate_up(
        self, x: torch.Tensor, rows: Rows, activation: Activation, _: Cast | None
    ) -> Scaled:
        tiles, n = self._tiles(rows, "gate_up"), self.weight.shape[1]

        if not rows.few:
            rows.sort(launch_dependents_early=tiles.listed)

        x = self._input(x)
        y = runtime.empty(x, (rows.count, n // activation.rows))

        if tiles.splits == 1:
            self._launch(y[:, None], x, rows, tiles, "gate_up", False, activation)
        else:
            partials = runtime.empty(x, (rows.count, tiles.splits, n), torch.float32)
            self._launch(partials, x, rows, tiles, "gate_up", True)
            splits.activate(y, partials.transpose(0, 1), activation)

        return Scaled(y)

    def down(self, hidden: Scaled, rows: Rows, dtype: torch.dtype) -> torch.Tensor:
        tiles = self._tiles(rows, "down")
        x = self._input(hidden.values) if hidden.scale is None else decoded(hidden, dtype)
        shape = rows.count, tiles.splits, self.weight.shape[1]
        results = runtime.empty(x, shape, dtype if tiles.splits == 1 else torch.float32)
        self._launch(results, x, rows, tiles, "down", True)

        return results.flatten(end_dim=1)

    def _input(self, x: torch.Tensor) -> torch.Tensor:
        """The product is in 16 bits, so a cast input is decoded again."""
        return decoded(self.cast(x.flatten(end_dim=-2)), x.dtype).view(x.shape) if self.cast else x

    @property
    def _narrow(self) -> bool:
        return self.weight.decoder.widen is None

    def _tiles(self, rows: Rows, role: str) -> tuning.PackedTiles:
        (experts, n, k), count = self.weight.shape, rows.expected
        tiles = tuning.mxfp4_grouped_gemm(count, experts, n, k, role, self._narrow, rows.target)
        tiles = tiles._replace(heights=(tuning.FEW_ROUTES,)) if rows.few else tiles

        # Only an expert layer has kernels that add up splits.
        return tiles._replace(splits=1) if role == "plain" or self.invariant else tiles

    def _launch(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        rows: Rows,
        tiles: tuning.PackedTiles,
        role: str,
        launch_dependents_early: bool,
        activation: Activation | None = None,
    ) -> None:
        shape, decoder, *tensors = self.weight
        bias = self.bias if self.bias is None or self.bias.ndim == 2 else self.bias[None]
        names = "codes", "scales", "zeros", "row_scales", "bias"
        parts = activation.rows if activation and not activation.interleaved else 1
        options, tables = rows.locate(tiles.height, tiles.heights[0], tiles.listed, role)
        weights: dict[str, Any] = dict(zip(names, (*tensors, bias), strict=True))

        runtime.kernel(
            weight_only.premake,
            rows.target,
            name=f"{decoder.name}_grouped_gemm",
            launch_dependents_early=launch_dependents_early,
            n=shape[-2],
            k=shape[-1],
            outputs=y.shape[-1],
            decoder=decoder,
            activate=activation and activation.of(gated_rows),
            parts=parts,
            **options | tiles.settings(),
        )(
            y=y,
            x=x,
            **{
                name: t if t is None else t.unflatten(-1, (parts, -1))
                for name, t in weights.items()
            },
            **tables,
            **activation.scalars if activation else {"alpha": 0.0, "limit": 0.0},
        )
