"""Device functions that find a row tile's expert when each expert's rows are tiled separately.

Each returns the expert, the tile's first row, and its number of rows: none for a spare tile.
"""

import triton
import triton.language as tl


@triton.jit
def locate(
    tile: tl.tensor, starts: tl.tensor, ends: tl.tensor, rows: tl.tensor, height: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Expert `e` has the rows from `starts[e]` to `ends[e]`, as far as they lie within `rows`."""
    starts = tl.minimum(tl.maximum(starts, 0), rows).to(tl.int32)
    ends = tl.minimum(tl.maximum(ends, starts), rows).to(tl.int32)
    tiles = tl.cdiv(ends - starts, height)
    nth = tile - (tl.cumsum(tiles, 0) - tiles)
    first = starts + nth * height

    # At most one expert owns the tile, so one sum carries all three results.
    found = tl.arange(0, ends.shape[0]).to(tl.int64) << 41
    found |= tl.minimum(ends - first, height).to(tl.int64) << 31 | first
    found = tl.sum(tl.where((nth >= 0) & (nth < tiles), found, 0))

    return (
        (found >> 41).to(tl.int32),
        found.to(tl.int32) & 0x7FFFFFFF,
        (found >> 31).to(tl.int32) & 1023,
    )


@triton.jit
def locate_uniform(tile: tl.tensor, rows: tl.tensor, height: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Every expert has `rows` rows of its own, counted from zero."""
    tiles = tl.cdiv(rows, height)
    first = tile % tiles * height

    return tile // tiles, first, tl.minimum(rows - first, height)
