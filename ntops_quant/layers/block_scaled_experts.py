"""Launches the block-scaled FP8 GEMM by expert, alone or as the projections of an expert layer."""

from typing import Any

import torch
import triton.language as tl

from ntops_quant import runtime, tuning
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.kernels.device.activation import gated
from ntops_quant.kernels.gemm import block_scaled_experts
from ntops_quant.language.functions import bound
from ntops_quant.layers import rows as routing
from ntops_quant.layers.block_scaled import Operand, cast, empty_operand, for_dot, step_of
from ntops_quant.layers.rows import Activation, Routes


class _Launcher:
    """The GEMMs over one set of `count` rows."""

    def __init__(self, count: int, ends: torch.Tensor | None, routes: Routes | None) -> None:
        self._locator, self._routes = routing.Locator(ends, count), routes
        self._alone = routes is not None and ends is None and len(routes.ids) == 1

    def tiles(self, a: Operand, b: Operand, role: str) -> tuning.Fp8Tiles:
        (experts, n, k), target = b.values.shape, runtime.target_of(b.values.device)
        fits = a.scale is not None and all(runtime.fits_descriptor(x.values) for x in (a, b))
        fits &= step_of(k, a.block[1], b.block[1]) == 128 and b.block[0] % 128 == 0
        searches = self._locator.ends is None and not self._alone
        rows = self._routes.share(experts) if self._routes else self._locator.rows
        tiles = tuning.fp8_experts(
            rows, experts, n, k, role, target.tma and fits and not searches, target
        )

        return tiles._replace(block_m=tuning.FEW_ROUTES) if searches else tiles

    def launch(
        self,
        tiles: tuning.Fp8Tiles,
        a: Operand,
        weights: dict[str, Operand],
        options: dict[str, Any],
        **arguments: Any,
    ) -> None:
        b, routes, target = (
            next(iter(weights.values())),
            self._routes,
            runtime.target_of(a.values.device),
        )
        by_ids = routes if self._locator.ends is None else None

        # A table that is listed only now is not complete until the GEMM has waited for it.
        if not self._locator.has_table(tiles.block_m, tiles.block_m):
            tiles = tiles._replace(prefetch_steps=0)

        arguments |= self._locator.arguments(tiles.listed, tiles.block_m, tiles.block_m)
        left, left_decoder = for_dot(a.values, False, target)

        for name, operand in weights.items():
            arguments[name], right_decoder = for_dot(operand.values, False, target)
            arguments[f"scale_{name}"] = operand.scale

        settings = tiles.settings() | options
        del settings["splits"]

        runtime.kernel(
            block_scaled_experts.premake,
            target,
            shape=tuple(b.values.shape),
            blocks=(a.block, b.block),
            decoders=(left_decoder, right_decoder),
            step=step_of(b.values.shape[2], a.block[1], b.block[1]),
            top=routes.ids.shape[1] if routes else 1,
            map_size=by_ids.map_size if by_ids else 0,
            alone=self._alone,
            warp_size=target.warp_size,
            **settings,
        )(
            a=left,
            scale_a=a.scale,
            ids=by_ids and by_ids.ids,
            expert_map=by_ids and by_ids.expert_map,
            order=routes and routes.order,
            **arguments,
        )


def grouped(
    y: torch.Tensor, a: Operand, b: Operand, ends: torch.Tensor, bias: torch.Tensor | None
) -> None:
    launcher, options = (
        _Launcher(len(y), ends, None),
        {"name": "fp8_grouped_gemm", "activate": None, "cast": None},
    )
    launcher.launch(
        launcher.tiles(a, b, "plain"), a, {"b": b}, options, y=y, bias=bias, route_weights=None
    )


def layer(
    y: torch.Tensor,
    x: torch.Tensor,
    chosen: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
    gate_up: Operand,
    down: Operand,
    activation: Activation,
    pow2: bool,
) -> None:
    """`x` is a matrix, and `chosen` is the ids, their weights and the map."""
    (experts, hidden, inner), group = down.values.shape, down.block[1]
    routes = routing.route(*chosen, experts, upcoming=gate_up.values, launch_dependents_early=True)
    native, a = runtime.target_of(x.device).fp8_dot, cast(x, group, pow2, by_column=False)
    assert gate_up.scale is not None
    count = routes.ids.numel()
    launcher = _Launcher(count, routes.ends, routes)
    halves = zip(gate_up.values.chunk(2, 1), gate_up.scale.chunk(2, 1), strict=True)
    gate, up = (Operand(values, scale, gate_up.block) for values, scale in halves)
    tiles = launcher.tiles(a, gate, "gate_up")

    casts: tuple[Any, Any]

    # A tile as wide as a group casts its results. Narrower ones leave that to the second GEMM.
    if fused := tiles.block_n == group:
        inside = empty_operand(x, count, inner, group, by_column=True)
        dtype = getattr(tl, str(x.dtype).removeprefix("torch."))
        casts = bound(fp8.cast_rows, dtype=dtype, pow2=pow2, native=native), None
    else:
        inside = Operand(runtime.empty(x, (count, inner)), None, (1, group))
        casts = None, bound(fp8.cast_operand, pow2=pow2, native=native)

    launcher.launch(
        tiles,
        a,
        {"gate": gate, "up": up},
        {
            "launch_dependents_early": routes.ends is not None,
            "activate": activation.of(gated),
            "cast": casts[0],
        },
        y=inside.values.view(torch.uint8) if fused else inside.values,
        scale_y=inside.scale,
        first=activation.first,
        second=activation.second,
    )
    results, tiles = runtime.empty(x, (count, hidden)), launcher.tiles(inside, down, "down")

    # Two programs fill an SM, so the sum's would all wait on the first few SMs that come free.
    launch_dependents_early = tiles.resident == 1
    launcher.launch(
        tiles,
        inside,
        {"b": down},
        {
            "name": "fp8_grouped_gemm",
            "launch_dependents_early": launch_dependents_early,
            "activate": None,
            "cast": casts[1],
        },
        y=results,
        bias=None,
        route_weights=routes.weights,
    )
    routing.add_up(y, results, routes, experts)
