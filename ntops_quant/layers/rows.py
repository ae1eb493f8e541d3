"""Which rows of a grouped GEMM are whose. In an expert layer, a row stands for a route.

A route is one of a token's choices of expert.
"""

import dataclasses
import functools
from typing import Any

import torch

from ntops_quant import runtime, tuning
from ntops_quant.kernels.gemm.routing import Routing
from ntops_quant.kernels.moe import list_tiles, sort_chunks, sort_routes, sum_routes
from ntops_quant.language import segments


@dataclasses.dataclass
class Rows:
    """With neither `ends` nor `ids`, each expert has an equal run of the `count` rows."""

    count: int
    experts: int
    target: runtime.Target
    ends: torch.Tensor | None = None  # If the rows are sorted by expert, where each expert's end.
    ids: Any = None  # `[tokens, top_k]`, as are the `weights`.
    weights: Any = None
    expert_map: torch.Tensor | None = None
    weights_on_input: bool = False  # Whether they multiply a route's input, and not its result.
    order: torch.Tensor | None = None  # Each sorted row's route.
    _tables: dict[tuple[int, int], torch.Tensor] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_routes(
        cls,
        ids: torch.Tensor,
        weights: torch.Tensor,
        expert_map: torch.Tensor | None,
        experts: int,
        weights_on_input: bool = False,
    ) -> "Rows":
        ids, weights = (tensor.reshape(-1, ids.shape[-1]) for tensor in (ids, weights))
        target = runtime.target_of(ids.device)

        return cls(ids.numel(), experts, target, None, ids, weights, expert_map, weights_on_input)

    @property
    def top_k(self) -> int:
        return 1 if self.ids is None else self.ids.shape[1]

    @property
    def expected(self) -> int:
        """How many rows to choose tiles for. A map leaves this rank its share of the routes."""
        return -(-self.count * self.experts // (self._map_size or self.experts))

    @property
    def each(self) -> float:
        return self.expected / self.experts

    @property
    def few(self) -> bool:
        """Whether each program of a GEMM can look through the routes, which then need no sort."""
        return self.ids is not None and self.ends is None and self.count <= tuning.FEW_ROUTES

    @property
    def _map_size(self) -> int:
        return 0 if self.expert_map is None else len(self.expert_map)

    def sort(self, launch_dependents_early: bool, prefetched: torch.Tensor | None = None) -> None:
        """Sort the routes by expert. L2 may meanwhile fetch weights of one byte for each value.

        Launch only a small kernel early: a GEMM's programs would crowd onto the SMs that the sort
        leaves free, and take up to half as long again.
        """
        ends, order = (
            runtime.empty(self.ids, (n,), torch.int32) for n in (self.experts, self.count)
        )
        self.ends, self.order = ends, order
        given = {"ids": self.ids, "expert_map": self.expert_map}

        if tuning.sorts_in_one_pass(self.count, self.experts, self.target):
            weights = _as_runs(prefetched) if self.target.tma and self.target.ptx else None
            self._kernel(
                sort_routes.premake,
                launch_dependents_early=launch_dependents_early,
                size=1 if weights is None else weights.shape[1],
                **tuning.sort_routes(self.count, self.experts, self.target)._asdict(),
            )(ends=ends, order=order, weights=weights, **given)
        else:
            # With one kind of pitch, one kernel serves every count.
            chunks = -(-self.count // tuning.SORT_CHUNK)
            counts = runtime.empty(ends, (self.experts, chunks + -chunks % 16))[:, :chunks]
            phase = functools.partial(
                self._kernel, sort_chunks.premake, chunk=tuning.SORT_CHUNK, warps=4
            )
            phase(phase="count", launch_dependents_early=True)(counts=counts, **given)
            phase(phase="scan", launch_dependents_early=True)(counts=counts, ends=ends)
            phase(phase="place")(counts=counts, ends=ends, order=order, **given)

    def is_listed(self, height: int, most: int) -> bool:
        return (height, most) in self._tables

    def locate(
        self, height: int, most: int, listed: bool, role: str
    ) -> tuple[dict[str, Any], dict[str, torch.Tensor | None]]:
        """Return the options and the tensors by which a GEMM in that `role` finds its rows.

        "gate_up" gathers its rows from the tokens, and "down" writes each at its route. `listed`
        tiles come from a table, which later GEMMs share.
        """
        if self.ends is not None and listed and not self.is_listed(height, most):
            self._tables[height, most] = self._table(self.ends, height, most)

        table, unsorted = self._tables.get((height, most)), self.ends is None

        if not unsorted:
            kind = "ends" if table is None else "table"
        else:
            kind = "uniform" if self.ids is None else "alone" if len(self.ids) == 1 else "ids"

        sizes = self.experts, self.top_k, self._map_size * unsorted, height, most
        routing = Routing(kind, *sizes, self.target.warp_size)

        return {"routing": routing, "repeat": self.top_k if role == "gate_up" else 1}, {
            "ends": self.ends if table is None else None,
            "table": table,
            "ids": self.ids if unsorted else None,
            "expert_map": self.expert_map if unsorted else None,
            "x_rows": self.order if role == "gate_up" else None,
            "y_rows": self.order if role == "down" else None,
            "input_weights": self.weights if role == "gate_up" and self.weights_on_input else None,
            "route_weights": self.weights if role == "down" and not self.weights_on_input else None,
        }

    def combine(self, y: torch.Tensor, results: torch.Tensor) -> None:
        """Sum each token's rows of `results` into `y`. A route has several if K was split."""
        n, tiles = y.shape[1], tuning.sum_routes(y.numel())
        self._kernel(sum_routes.premake, n=n, splits=len(results) // self.count, **tiles._asdict())(
            y=y, routes=results.view(len(y), -1, n), ids=self.ids, expert_map=self.expert_map
        )

    def _kernel(self, premake: Any, **options: Any) -> Any:
        sizes = {"experts": self.experts, "top_k": self.top_k, "map_size": self._map_size}

        return runtime.kernel(premake, self.target, dependent_launch=True, **sizes | options)

    def _table(self, ends: torch.Tensor, height: int, most: int) -> torch.Tensor:
        count = segments.most_tiles(self.count, min(self.count, self.experts), height)
        table = runtime.empty(ends, (count, 4), torch.int32)
        runtime.kernel(
            list_tiles.premake,
            self.target,
            warps=1,
            launch_dependents_early=True,
            experts=self.experts,
            height=height,
            most=most,
            warp_size=self.target.warp_size,
        )(table=table, ends=ends, rows=self.count)

        return table


def _as_runs(weights: torch.Tensor | None) -> torch.Tensor | None:
    """Return each expert's bytes as a row, if they lie in one aligned run."""
    if weights is None or not (weights.is_contiguous() and runtime.fits_descriptor(weights)):
        return None

    return weights.view(torch.uint8).flatten(1)
