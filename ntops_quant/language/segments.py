"""Device functions that find a row tile's expert and rows.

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
    """Every expert has `rows` rows of its own, counted from zero, and `rows / height` tiles."""
    spaced, tiles = tl.cdiv(rows, height), _tiles(rows, height, most)
    nth = tile % spaced
    count = tl.where(nth == tiles - 1, rows - nth * height, height)

    return tile // spaced, nth * height, tl.where(nth < tiles, count, 0)


@triton.jit
def locate_route(
    tile: tl.tensor, chosen: tl.tensor, experts: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Route `r` goes to expert `chosen[r]`, whose tile is that of its first route.

    The tile spans all the routes. In place of a first row, return which of them are the expert's.
    """
    routes = tl.arange(0, chosen.shape[0])
    chosen = tl.where((chosen >= 0) & (chosen < experts), chosen, -1).to(tl.int32)
    expert = tl.max(tl.where(routes == tile, chosen, -1))
    leads = (expert >= 0) & (tl.min(tl.where(chosen == expert, routes, tile)) == tile)

    return expert, chosen == expert, tl.where(leads, chosen.shape[0], 0)


@triton.jit
def rows(first: tl.tensor, count: tl.tensor, skip: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    """Return `size` of a tile's rows, from its `skip`th on, with -1 for those that it lacks."""
    if len(first.shape) == 1:
        found = tl.where(first, tl.arange(0, size), -1)
    else:
        found = tl.where(skip + tl.arange(0, size) < count, first + skip + tl.arange(0, size), -1)

    return found


@triton.jit
def warp_uniform(value: tl.tensor, ptx: tl.constexpr) -> tl.tensor:
    """Show the assembler that all lanes hold one `value`, so that it uses uniform registers."""
    if ptx:
        value = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], tl.int32, is_pure=False, pack=1
        )

    return value


@triton.jit
def _tiles(rows: tl.tensor, height: tl.constexpr, most: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.cdiv(rows - (most - height), height), tl.minimum(rows, 1))
