"""What the expert layers have in common: their routes and activations, the sort and the sum.

A route is one of a token's choices of expert.
"""

import functools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from ntops_quant import checks, runtime, tuning
from ntops_quant.kernels.moe import list_tiles, sort_chunks, sort_routes, sum_routes
from ntops_quant.language import segments
from ntops_quant.language.functions import bound

ACTIVATIONS = ("silu", "clamped_silu", "situ")


class Routes(NamedTuple):
    ids: torch.Tensor
    weights: torch.Tensor
    expert_map: torch.Tensor | None

    # If the rows are sorted by expert: each expert's end, and each row's route.
    ends: torch.Tensor | None = None
    order: torch.Tensor | None = None

    @property
    def map_size(self) -> int:
        return 0 if self.expert_map is None else len(self.expert_map)

    def share(self, experts: int) -> int:
        """Return how many routes to expect. A map leaves this rank its share of them."""
        return -(-self.ids.numel() * experts // (self.map_size or experts))


class Activation(NamedTuple):
    name: str
    first: float
    second: float

    @property
    def interleaved(self) -> bool:
        """Whether the gate and up rows alternate, as gpt-oss's do. Others lie in two halves."""
        return self.name == "swigluoai"

    def of(self, function: Any) -> Any:
        """Return a device function of `kernels/device/activation.py` for this activation."""
        return bound(function, name=self.name)


def activation(
    name: str,
    limit: float | None,
    gate_cap: float,
    up_cap: float | None,
    names: Collection[str] = ACTIVATIONS,
) -> Activation:
    """Check an expert layer's activation. Only "clamped_silu" takes a `limit`."""
    checks.choice("activation", name, names)

    if name == "clamped_silu":
        checks.number("limit", limit, positive=True)  # type: ignore[arg-type]

        return Activation(name, 0.0, float(limit))  # type: ignore[arg-type]

    if limit is not None:
        checks.fail("limit", 'be None unless `activation` is "clamped_silu"', limit)

    caps = gate_cap, math.inf if up_cap is None else up_cap

    for option, cap in zip(("gate_cap", "up_cap"), caps, strict=True):
        checks.number(option, cap, positive=True)

    return Activation(name, *map(float, caps))


def check(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None,
    hidden: int,
    device: torch.device,
) -> None:
    checks.rows("x", x, checks.HALVES)
    checks.tensor("x", x, checks.HALVES, (*x.shape[:-1], hidden), device, " for these weights")
    checks.rows("topk_ids", topk_ids, checks.INDICES)
    checks.tensor("topk_ids", topk_ids, checks.INDICES, (*x.shape[:-1], "top"), device)
    checks.tensor("topk_weights", topk_weights, checks.PARAMETERS, topk_ids.shape, device)

    if expert_map is not None:
        checks.tensor("expert_map", expert_map, checks.INDICES, ("global experts",), device)
        checks.rows("expert_map", expert_map, checks.INDICES)


def route(
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None,
    experts: int,
    upcoming: torch.Tensor | None = None,
    launch_dependents_early: bool = False,
) -> Routes:
    """Sort the routes, unless they are so few that each program of a GEMM can look through them.

    The sort may start to read the `upcoming` GEMM's weights, which have one byte for each value.
    Launch only a small kernel early: a GEMM's programs would crowd onto the SMs that the
    sort leaves free, and take up to half as long again.
    """
    top, count, target = topk_ids.shape[-1], topk_ids.numel(), runtime.target_of(topk_ids.device)
    routes = Routes(topk_ids.reshape(-1, top), topk_weights.reshape(-1, top), expert_map)

    if count <= tuning.FEW_ROUTES:
        return routes

    ends, order = (runtime.empty(topk_ids, (size,), torch.int32) for size in (experts, count))
    sizes = {"experts": experts, "top": top, "map_size": routes.map_size}
    given = {"ids": routes.ids, "expert_map": expert_map}

    if count <= tuning.ONE_PASS_ROUTES:
        tiles = tuning.sort_routes(count, experts, target)._asdict()
        weights = _fetchable(upcoming, target)
        sizes["size"] = 1 if weights is None else weights.shape[1]
        runtime.kernel(
            sort_routes.premake,
            target,
            dependent_launch=True,
            launch_dependents_early=launch_dependents_early,
            **sizes,
            **tiles,
        )(ends=ends, order=order, weights=weights, **given)
    else:
        # With one kind of pitch, one kernel serves every count.
        chunks = -(-count // tuning.SORT_CHUNK)
        counts = runtime.empty(ends, (experts, chunks + -chunks % 16))[:, :chunks]
        settings = {**sizes, "chunk": tuning.SORT_CHUNK, "warps": 4, "dependent_launch": True}
        phase = functools.partial(runtime.kernel, sort_chunks.premake, target, **settings)
        phase(phase="count", launch_dependents_early=True)(counts=counts, **given)
        phase(phase="scan", launch_dependents_early=True)(counts=counts, ends=ends)
        phase(phase="place")(counts=counts, ends=ends, order=order, **given)

    return routes._replace(ends=ends, order=order)


def _fetchable(weights: torch.Tensor | None, target: runtime.Target) -> torch.Tensor | None:
    """Return each expert's bytes as a row, if the device can prefetch them."""
    if weights is None or not (target.tma and target.ptx):
        return None

    fits = weights.is_contiguous() and runtime.fits_descriptor(weights)

    return weights.view(torch.uint8).flatten(1) if fits else None


class Locator:
    """Tells the GEMMs over one set of `rows` where each expert's lie, if the rows are sorted."""

    def __init__(self, ends: torch.Tensor | None, rows: int) -> None:
        self.ends, self.rows = ends, rows
        self._tables: dict[tuple[int, int], torch.Tensor] = {}

    def has_table(self, height: int, most: int) -> bool:
        return (height, most) in self._tables

    def arguments(self, listed: bool, height: int, most: int) -> dict[str, torch.Tensor | None]:
        """Return a GEMM's `ends` or, for `listed` tiles, a `table` that later GEMMs share."""
        if self.ends is not None and listed and not self.has_table(height, most):
            self._tables[height, most] = _table(self.ends, self.rows, height, most)

        table = self._tables.get((height, most))

        return {"ends": self.ends if table is None else None, "table": table}


def _table(ends: torch.Tensor, rows: int, height: int, most: int) -> torch.Tensor:
    """List the tiles of sorted `rows` for `segments.by_table`."""
    count = segments.most_tiles(rows, min(rows, len(ends)), height)
    tiles, target = runtime.empty(ends, (count, 4), torch.int32), runtime.target_of(ends.device)
    sizes = {"experts": len(ends), "height": height, "most": most, "warp_size": target.warp_size}
    runtime.kernel(list_tiles.premake, target, warps=1, launch_dependents_early=True, **sizes)(
        table=tiles, ends=ends, rows=rows
    )

    return tiles


def add_up(y: torch.Tensor, results: torch.Tensor, routes: Routes, experts: int) -> None:
    """Sum each token's rows of `results` into `y`. A route may have several, for splits of K."""
    (tokens, top), n = routes.ids.shape, y.shape[-1]
    sizes = {"experts": experts, "n": n, "top": top, "splits": len(results) // (tokens * top)}
    sizes |= {"map_size": routes.map_size, **tuning.sum_routes(y.numel())._asdict()}
    runtime.kernel(sum_routes.premake, runtime.target_of(y.device), dependent_launch=True, **sizes)(
        y=y.view(-1, n),
        routes=results.view(tokens, -1, n),
        ids=routes.ids,
        expert_map=routes.expert_map,
    )
