"""Tiles of the block-scaled FP8 GEMM by expert. The limits were measured on Hopper GPUs."""

import math

from ntops_quant.runtime import Target
from ntops_quant.tuning.block_scaled import Fp8Tiles, pipeline_tiles
from ntops_quant.tuning.routes import FEW_ROUTES, QUICK_SEARCH
from ntops_quant.tuning.sizes import cdiv, holds

# For `batch_invariant`, every batch takes the tiles of this many rows for an expert: a pipeline of
# the least height, which reads weights at the memory's pace and still fills the tensor cores.
INVARIANT_ROWS = 32

# Up to this many rows, an expert mostly has one tile of 128, so each weight is read once and the
# memory sets the pace.
_STREAMING_ROWS = 80

_SPLIT_STEPS = 8  # The fewest that each split of K needs to pay for its start.

_TWO_ON_AN_SM = Fp8Tiles(64, 128, 1, 2, groups=1, steps=2, band=1, resident=2, listed=True)


def fp8_experts(
    rows: int, experts: int, n: int, k: int, role: str, tma: bool, target: Target
) -> Fp8Tiles:
    """The tile's height follows the mean number of rows for an expert.

    For the `role` "gate_up", a tile has `block_n` of the gate rows and as many of the up rows. With
    `splits`, it has `block_n` rows of either kind, and a kernel of its own activates their sums.
    """
    per_expert = rows / experts
    wide = min(rows, experts) * cdiv(n, 128)  # The tiles, if each busy expert has one row of them.
    scattered = 96 <= rows <= experts
    waves = wide / target.processors
    tiles = _for_latency(waves, k, role, tma) if rows <= FEW_ROUTES and target.fp8_dot else None

    if tma and not tiles:
        tiles = _pipeline(per_expert, waves, scattered, n, k, role)

    if tiles and per_expert > 128:
        tiles = _for_many_rows(tiles, rows, experts, n, k, role, target.processors)

    tiles = tiles or _transposed(per_expert, waves < 1, experts, role, target)

    streams = per_expert <= _STREAMING_ROWS

    # The rows past an expert's last cost more than the fence where the tiles are half empty, or
    # where few tiles share them. The gate and up rows are gathered, so TMA cannot load those.
    whole = bool(tiles.groups) and not streams and n > 4 * 128 and role != "gate_up"

    return tiles._replace(evict_first=streams, whole_tiles=whole)


def _for_latency(waves: float, k: int, role: str, tma: bool) -> Fp8Tiles | None:
    """A token or two give too few wide tiles to fill the GPU, so take narrow ones and split K."""
    steps = cdiv(k, 128)

    if role == "down" and waves < 3.5:
        return Fp8Tiles(16, 64, 1, 3 if steps <= 4 else 4, band=1, swap=True)

    options = [count for count in (2, 4) if steps >= count * _SPLIT_STEPS]

    if role != "gate_up" or waves >= (1 / 2 if tma else 1) or not options:
        return None

    if not tma:
        return Fp8Tiles(16, 64, options[-1], 3, band=1, swap=True)

    # A wide tile makes four of these. Take the splits for which the busiest SM ends first.
    even = (count for count in options if steps % count == 0)
    splits = min(even, key=lambda count: math.ceil(4 * waves * count) / count, default=None)

    if splits is None:
        return None

    return pipeline_tiles(64, 64, splits, steps // splits, band=1)._replace(listed=True)


def _pipeline(
    per_expert: float, waves: float, scattered: bool, n: int, k: int, role: str
) -> Fp8Tiles | None:
    """If the rows are `scattered`, many experts have about one each."""
    steps, height, low = cdiv(k, 128), 64 if holds(64, per_expert) else 128, holds(32, per_expert)

    # Wide tiles would leave half of the SMs, or three quarters, without work.
    if role == "gate_up" and (full := waves * math.ceil(per_expert / 64)) < 1 / 2:
        width = 32 if full <= 1 / 4 else 64

        return pipeline_tiles(64, width, 1, math.gcd(steps, 2), band=1)._replace(listed=True)

    # More steps to a stage read longer runs of each row, which the memory serves faster.
    if role == "plain" and low and steps % 4 == 0 and waves > 1:
        return Fp8Tiles(64, 64, 1, 3, groups=1, steps=4, band=1, listed=True)

    # With few rows, a down projection's pipeline takes two steps to a stage, and needs a few tiles
    # for each SM to pay for its set-up. With a short K and many tiles, it takes them in runs.
    if role == "down" and low:
        run = 1 if steps >= 6 or waves < 16 else math.gcd(cdiv(n, 128), 2 if waves < 32 else 4)
        tiles = _TWO_ON_AN_SM._replace(run=run, prefetch_steps=6)

        return tiles if k % 256 == 0 and waves >= 3.5 else None

    # Narrow tiles share out more evenly, but leave their results to a cast of its own. Wide ones
    # win where there are many, if the experts are wide too or their rows are scattered.
    wide = (n >= 3 * 256 or scattered) and n % 256 == 0 and waves >= 4
    narrow = per_expert <= 8 and k <= 16 * 128 and not wide

    if role == "gate_up" and steps % 2 == 0 and narrow:
        return Fp8Tiles(64, 64, 1, 3, groups=1, steps=2, band=1, listed=True)

    if role == "gate_up" and steps % 2 == 0 and per_expert <= _STREAMING_ROWS:
        return Fp8Tiles(height, 128, 1, 2, 8, height // 64, steps=2, band=1, listed=True)

    if role == "plain" and low:
        return None

    # Two programs on an SM hide each other's epilogues, which are most of a short K's work.
    if role == "down" and steps == 2 and height == 64:
        return _TWO_ON_AN_SM

    if role == "down" and steps <= 2:
        return Fp8Tiles(height, 128, 1, 4, groups=1, band=1, resident=2, listed=True)

    tiles = pipeline_tiles(height, 128, 1, 1 if role == "gate_up" else steps, band=1)

    return tiles._replace(listed=True)


def _for_many_rows(
    tiles: Fp8Tiles, rows: int, experts: int, n: int, k: int, role: str, processors: int
) -> Fp8Tiles:
    """Where an expert has several rows of tiles, it is L2's traffic that is worth saving."""
    steps, across = cdiv(k, 128), cdiv(n, 128)
    run = max(size for size in range(1, 16) if across % size == 0)

    # The stages hold all of a short K, so a run of tiles loads its rows once. Each SM needs several
    # runs, or the last ones would leave most SMs idle.
    if role == "down" and steps <= 6 and run >= 4 and rows / 128 * across / run >= 4 * processors:
        # A third warpgroup hides more of the others' epilogues, but leaves room for four steps.
        groups, room, each = (3, 4, 1) if steps <= 4 else (2, 6, math.gcd(steps, 2))
        stages = room // steps * steps // each

        return Fp8Tiles(64 * groups, 128, 1, stages, 8, groups, each, band=1, listed=True, run=run)

    # L2 keeps a smaller matrix from one row of tiles to the next.
    if n * k < 8 << 20:
        return tiles

    if role == "down" and rows >= 4 * 192 * experts:
        return pipeline_tiles(192, 128, 1, steps, band=4)._replace(listed=True)

    return tiles._replace(band=16 if role == "gate_up" else 8)


def _transposed(per_expert: float, idle: bool, experts: int, role: str, target: Target) -> Fp8Tiles:
    """For the Triton back end. `idle` says that tiles of 128 columns would not fill the GPU."""
    # A second tile of 16 rows costs little, so some experts may need one.
    height = 16 if holds(16, per_expert, 1) else 32 if holds(32, per_expert) else 64

    if not target.fp8_dot:
        return Fp8Tiles(height, 64, 1, 1, band=1, swap=True)

    # With one program on an SM, only a deep prefetch hides the memory's latency.
    if role == "gate_up" and idle:
        return Fp8Tiles(height, 64, 1, 8, band=1, swap=True)

    if role == "plain" and height < 64:
        return Fp8Tiles(height, 64, 1, 4, band=1, swap=True)

    listed = role == "down" and experts > QUICK_SEARCH and height > 16

    return Fp8Tiles(height, 128, 1, 3, band=1, swap=height < 64, listed=listed)
