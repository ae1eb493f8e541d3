"""Rows that belong to experts, cut into tiles so that no tile has rows of two experts.

Only the device knows how many rows each expert has. So the number of tiles is a bound, and a spare
tile has no rows. An expert's last tile holds up to `most` rows and its others `height`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ninetoothed import Symbol, Tensor

from ntops_quant.language import locating
from ntops_quant.language.functions import call
from ntops_quant.language.indices import Index, filled, lookup, once, remap, results
from ntops_quant.language.tensors import is_absent


class Segments(NamedTuple):
    tiles: Index
    most: int
    expert: Callable[[Index], Index]  # Of a tile.
    row: Callable[[Index, Index], Index]  # At a place in a tile, or -1.

    def rows(self, tensor: Tensor) -> Tensor:
        """View `[rows, ...]` as `[tiles, most, ...]`, masked where a tile has no row."""
        shape = self.tiles, self.most, *tensor.shape[1:]

        return remap(tensor, shape, lambda tile, i, *rest: (self.row(tile, i), *rest))

    def experts(self, tensor: Tensor) -> Tensor:
        """View `[experts, ...]` as `[tiles, ...]`."""
        shape = self.tiles, *tensor.shape[1:]

        return remap(tensor, shape, lambda tile, *rest: (self.expert(tile), *rest))


def by_ends(ends: Tensor, rows: Index, height: int, most: int, warp_size: int) -> Segments:
    """The `rows` are sorted by expert, and each expert's end at `ends`, which has `other=0`."""
    (experts,) = ends.shape
    every = Symbol(f"ninetoothed.language.arange(0, {span(experts, warp_size)})")
    bounds = lookup(ends, every - 1), lookup(ends, every)

    return _runs(
        most_tiles(rows, Symbol(f"min({rows}, {experts})"), height),
        most,
        lambda tile: results(call(locating.locate, tile, *bounds, rows, height, most), 3),
    )


def most_tiles(rows: Index, busy: Index, height: int) -> Index:
    """Count a tile for the first row of each expert that may be `busy`, then full ones."""
    return busy + (rows - busy) // height


def span(experts: int, warp_size: int) -> int:
    """Return how many experts' ends `locating.locate` takes.

    Before Triton 3.2, a `cumsum` over fewer values than a warp has lanes is wrong in spare lanes.
    """
    return max(1 << (experts - 1).bit_length(), warp_size)


def by_table(table: Tensor, most: int) -> Segments:
    """Each row of `table`, which has `other=0`, is a tile's expert, first row and row count."""
    return _runs(table.shape[0], most, lambda tile: [lookup(table, tile, i) for i in range(3)])


def uniform(experts: int, rows: Index, height: int, most: int) -> Segments:
    """Each expert has a run of as many `rows`."""
    tiles = experts * ((rows + (height - 1)) // height)

    return _runs(
        tiles,
        most,
        lambda tile: results(call(locating.locate_uniform, tile, rows, height, most), 3),
    )


def by_routes(ids: Tensor, expert_map: Tensor, experts: int, most: int) -> Segments:
    """Row `r` belongs to expert `expert_map[ids.flatten()[r]]`; both have `other=-1`.

    There are at most `most` rows. They stay in place, so they need no sorting.
    """
    chosen = functools.partial(_chosen, ids, expert_map)

    def found(tile: Index) -> list[Symbol]:
        every = Symbol(f"ninetoothed.language.arange(0, {most})")

        return results(call(locating.locate_route, tile, chosen(every), experts), 2)

    def row(tile: Index, i: Index) -> Symbol:
        expert, count = found(tile)[0], filled(found(tile)[1])

        return once(call(locating.routed_row, i, chosen(i), expert, count))

    return Segments(ids.shape[0] * ids.shape[1], most, lambda tile: found(tile)[0], row)


def one_each(ids: Tensor, expert_map: Tensor, experts: int, most: int) -> Segments:
    """This is `by_routes` with a tile for each route, which suits routes that share no expert."""

    def locate(tile: Index) -> list[Symbol]:
        return results(
            call(locating.locate_alone, tile, _chosen(ids, expert_map, tile), experts), 3
        )

    return _runs(ids.shape[0] * ids.shape[1], most, locate)


def _chosen(ids: Tensor, expert_map: Tensor, route: Index) -> Symbol:
    choice = lookup(ids, route // ids.shape[1], route % ids.shape[1])

    return choice if is_absent(expert_map) else lookup(expert_map, choice)


def _runs(tiles: Index, most: int, locate: Callable[[Index], Sequence[Symbol]]) -> Segments:
    def row(tile: Index, i: Index) -> Symbol:
        _, first, count = locate(tile)

        return once(call(locating.row, i, first, filled(count)))

    return Segments(tiles, most, lambda tile: locate(tile)[0], row)
