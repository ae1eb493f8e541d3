"""Device functions with which `segments` finds a tile's expert and rows.

Each expert's rows are cut into tiles of `height`, but the last one takes up to `most`. A `locate`
returns the expert, the tile's first row, and its number of rows: none for a spare tile.
"""

import triton
import triton.language as tl


@triton.jit
def locate(
    tile: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    height: tl.constexpr,
    most: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Expert `e` has the rows from `starts[e]` to `ends[e]`, as far as they lie within `rows`."""
    starts = tl.minimum(tl.maximum(starts, 0), rows).to(tl.int32)
    ends = tl.minimum(tl.maximum(ends, starts), rows).to(tl.int32)
    tiles = _tiles(ends - starts, height, most)
    nth = tile - (tl.cumsum(tiles, 0) - tiles)
    first = starts + nth * height

    # At most one expert owns the tile, so one sum carries all three results.
    found = tl.arange(0, ends.shape[0]).to(tl.int64) << 41
    found |= tl.where(nth == tiles - 1, ends - first, height).to(tl.int64) << 31 | first
    found = tl.sum(tl.where((nth >= 0) & (nth < tiles), found, 0))

    return (
        (found >> 41).to(tl.int32),
        found.to(tl.int32) & 0x7FFFFFFF,
        (found >> 31).to(tl.int32) & 1023,
    )


@triton.jit
def locate_uniform(
    tile: tl.tensor, rows: tl.tensor, height: tl.constexpr, most: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Every expert has a run of `rows` rows, and `rows / height` tiles."""
    spaced, tiles = tl.cdiv(rows, height), _tiles(rows, height, most)
    expert, nth = tile // spaced, tile % spaced
    count = tl.where(nth == tiles - 1, rows - nth * height, height)

    return expert, expert * rows + nth * height, tl.where(nth < tiles, count, 0)


@triton.jit
def locate_route(
    tile: tl.tensor, chosen: tl.tensor, experts: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Route `r` goes to expert `chosen[r]`, whose tile is that of its first route.

    The tile spans all the routes, so it has no first row to return.
    """
    routes = tl.arange(0, chosen.shape[0])
    chosen = tl.where((chosen >= 0) & (chosen < experts), chosen, -1).to(tl.int32)
    expert = tl.max(tl.where(routes == tile, chosen, -1))
    owns = (expert >= 0) & (tl.min(tl.where(chosen == expert, routes, tile)) == tile)

    return expert, tl.where(owns, chosen.shape[0], 0)


@triton.jit
def locate_alone(
    tile: tl.tensor, chosen: tl.tensor, experts: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The tile has one row, if its `chosen` expert exists."""
    return chosen.to(tl.int32), tile, ((chosen >= 0) & (chosen < experts)).to(tl.int32)


@triton.jit
def row(place: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where(place < count, first + place, -1)


@triton.jit
def routed_row(
    place: tl.tensor, chosen: tl.tensor, expert: tl.tensor, count: tl.tensor
) -> tl.tensor:
    return tl.where((chosen == expert) & (place < count), place, -1)


@triton.jit
def _tiles(rows: tl.tensor, height: tl.constexpr, most: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.cdiv(rows - (most - height), height), tl.minimum(rows, 1))
