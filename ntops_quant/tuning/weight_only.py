"""Tiles of the GEMMs that decode 4-bit weights. Each limit is a crossover measured on Hopper."""

import itertools
import math
from typing import Any, NamedTuple

from ntops_quant.runtime import Loop, Pipeline, Target
from ntops_quant.tuning import stored
from ntops_quant.tuning.routes import FEW_ROUTES
from ntops_quant.tuning.sizes import cdiv, ceil_pow2, even_splits, holds

# The microseconds that an H200 takes for 64 of K, by a dense tile's height and width.
_STEP_TIMES = {
    (256, 128): 0.79,
    (192, 128): 0.60,
    (128, 256): 0.80,
    (128, 128): 0.42,
    (128, 64): 0.23,
    (96, 64): 0.20,
    (64, 128): 0.26,
}

# By the most rows for an expert. With more, last tiles hardly count, and one height runs faster.
_PORTABLE_HEIGHTS = {8: (16,), 24: (32,), 56: (64,), 640: (144, 128, 32)}

# The heights, by the most rows that an expert can expect. A second tile decodes the weights again,
# and spare rows cost tensor-core time. A height of two powers of two takes two `wgmma`.
_HEIGHTS = {
    10: (16, 8),
    22: (32, 16),
    38: (64, 32),
    52: (64, 48),
    68: (80, 64),
    84: (96, 80, 64),
    112: (128, 96),
    140: (144, 128),
    180: (192, 160),
    400: (144, 128, 32),
}

_SHORT_K = 16 * 64  # So few steps do not hide a program's start.
_LONG_K = 32 * 128  # So many steps in turn take longer than the launch that adds up splits.


class PackedTiles(NamedTuple):
    heights: tuple[int, ...]  # An expert's last tile takes the lowest that holds its rows.
    block_n: int
    block_k: int
    warps: int
    stages: int
    overlap: bool = True  # Whether a step's products run while its later weights are decoded.
    splits: int = 1
    ahead: bool = False
    band: int = 1
    listed: bool = False  # Whether the tiles of the experts' rows are listed before the GEMM.
    even: bool = False  # Whether every tile has the greatest height.
    early: bool = True  # This and `registers` are the `Loop`'s.
    registers: int | None = None

    # With a number of programs for each SM, the Hopper back end runs. The rest is the `Pipeline`'s.
    resident: int | None = None
    evict_first: bool = False
    part: int = 128
    persistent: bool = True
    run: int = 1

    @property
    def height(self) -> int:
        """That of an expert's tiles before its last."""
        return self.heights[0] if self.even else 1 << self.heights[0].bit_length() - 1

    def settings(self) -> dict[str, Any]:
        """Return what `runtime.kernel` takes for the pair and for the back end."""
        # The weights are the tensor core's left operand, so that they stay in registers.
        schedule = Loop(swap=True, **{name: getattr(self, name) for name in Loop._fields[1:]})
        names = "block_n", "block_k", "warps", "stages", "splits"
        settings = {name: getattr(self, name) for name in names}

        # The back end takes as many stages as fit.
        if self.resident:
            sizes = self.warps // 4, 1, 12, self.band, self.resident, self.evict_first, self.run
            settings["pipeline"] = Pipeline(
                *sizes, heights=self.heights, part=self.part, persistent=self.persistent
            )

        return settings | {"schedule": schedule, "dependent_launch": True}


def decodes_to_fp8(rows: float, outputs: int, target: Target) -> bool:
    """That takes twice the logic instructions of 16 bits, so it pays only for full, tall tiles.

    Each of the `outputs`, which are those of all experts, can expect so many `rows`.
    """
    return target.fp8_dot and rows >= 80 and rows * outputs >= 96 * 128 * target.processors


def packed_fp8(rows: float, group: int, step: int) -> PackedTiles:
    """`group` columns of the input share a scale, and a `step` of them share all their scales.

    A step's product takes registers besides the total's, and so do the scales of a `group`.
    """
    tiles = PackedTiles((128, 96), 128, 128, 8, 3, listed=True, resident=1)

    # The gates and up values of a whole group in one tile let it cast its results.
    if rows <= 112 and group == 128:
        return tiles._replace(block_n=256, part=32)

    if rows <= 112:
        return tiles._replace(block_k=min(step, 256))

    if rows <= 140:
        return tiles._replace(heights=(144, 128))

    if step > 128:
        return tiles._replace(heights=(256, 192, 64), even=True)

    # The greater height only just fits the registers, and pays where it spares a second tile.
    heights = (208, 192, 32) if holds(208, rows, 1) and not holds(192, rows, 1) else (192, 32)

    return tiles._replace(heights=heights, even=True, part=64)


def mxfp4_grouped_gemm(
    rows: int, experts: int, n: int, k: int, role: str, narrow: bool, target: Target,
    blocked: bool = False,
) -> PackedTiles:  # fmt: skip
    """The tile's height follows the mean number of rows for an expert.

    Weights that are not `narrow` are decoded to fp32. A `blocked` decoder has a `view`.
    """
    per_expert = rows / experts

    if not narrow:
        return _in_fp32(per_expert)

    if not target.fp8_dot:
        tuned = stored.winner(PackedTiles, target, rows, experts, n, k)
        tiles = _portable(per_expert, target)
        tiles = tuned or (_for_blocked(tiles, rows * cdiv(n, 128), target) if blocked else tiles)

        # A tile takes whole slabs of 16 rows, of the gates and of the up values.
        return tiles._replace(block_n=max(tiles.block_n, 32 if role == "gate_up" else 16))

    waves = rows * cdiv(n, 64) / target.processors  # If each row has an expert to itself.

    if (waves < 4 or (rows <= FEW_ROUTES and role != "plain")) and holds(16, per_expert):
        return _for_latency(rows, waves, k, role)

    heights = next((tall for most, tall in _HEIGHTS.items() if per_expert <= most), (128, 32))

    # A lower tile leaves room for long steps, which pay in large matrices that they divide.
    if heights == (32, 16) and holds(24, per_expert, 3) and k % 256 == 0 and min(n, k) >= 2048:
        heights = 24, 16

    tiles = _pipelined(heights, k)

    if role == "down" and k <= _SHORT_K // 2:
        busy = max(min(rows, experts), rows / tiles.heights[0])

        return _in_runs(tiles, busy, cdiv(n, tiles.block_n), target)

    return tiles


def _in_runs(tiles: PackedTiles, busy: float, across: int, target: Target) -> PackedTiles:
    """There are `busy` rows of tiles. A run of tiles in one of them loads its input once.

    Each program needs several runs, or the last ones would leave most SMs idle.
    """
    each = busy * across / (target.processors * (tiles.resident or 1))

    return tiles._replace(run=math.gcd(across, 8 if each >= 128 else 4 if each >= 8 else 1))


def _pipelined(heights: tuple[int, ...], k: int) -> PackedTiles:
    tiles, most = PackedTiles(heights, 256, 64, 8, 3, listed=True, resident=1), heights[0]

    if most > 96:
        return tiles if most <= 144 else tiles._replace(block_n=128, even=True)

    # With few rows the memory sets the pace. Two programs hide each other's starts and ends.
    tiles = tiles._replace(resident=2, evict_first=True)

    if most > 64:
        return tiles._replace(block_n=128, warps=4)

    if k <= _SHORT_K:
        return (
            tiles if k <= _SHORT_K // 2 and most <= 32 else tiles._replace(block_n=128, block_k=128)
        )

    # Where the heights differ much in cost, the GPU shares the tiles out best.
    return tiles._replace(block_n=128, block_k=256 if most <= 24 else 128, persistent=most <= 24)


def _for_latency(rows: int, waves: float, k: int, role: str) -> PackedTiles:
    """With so few programs, a list of tiles and a pipeline take too long to start."""
    # With a long K, it pays to split it and to activate in a kernel of its own.
    if role == "gate_up" and k >= _LONG_K and waves < 2:
        return PackedTiles((16,), 64, 128, 4, 4, False, splits=4 if waves < 1 else 2)

    # With fewer programs than SMs, each step's latency counts.
    if rows <= 16 and waves < 1 and k >= _LONG_K:
        return PackedTiles((16,), 64, 256, warps=4, stages=5, overlap=False)

    # With a short K, a program's start counts, and these tiles still give each SM several.
    if role == "down" and k <= _SHORT_K and waves >= 16:
        return PackedTiles((16,), 256, 64, warps=4, stages=4, overlap=False, registers=96)

    # Up to four programs leave an SM room for long steps, which halve the waits.
    if 2 <= waves < 4 and k >= 2 * _SHORT_K and k % 256 == 0:
        return PackedTiles((16,), 64, 256, warps=4, stages=4, overlap=False)

    # The sum of the routes also adds up splits, which keep every SM loading for few routes.
    split = role == "down" and k > _SHORT_K and waves < 2
    stages = 5 if waves > 8 else 4  # A fifth pays once the SMs are full anyway.

    return PackedTiles((16,), 64, 128, 4, stages, overlap=False, splits=1 + split)


def packed_linear(
    m: int, n: int, k: int, narrow: bool, invariant: bool, target: Target
) -> PackedTiles:
    """Take the tile, and the splits of K, for which the busiest SM ends first."""
    if not narrow:
        return _in_fp32(m)

    if not target.fp8_dot:
        tiles = _portable(m, target)
        wanted = 4 * target.processors // (cdiv(m, tiles.height) * cdiv(n, tiles.block_n))

        return tiles._replace(splits=1 if invariant else even_splits(wanted, cdiv(k, 64)))

    # With few rows the memory sets the pace, and two programs on each SM keep it busy.
    if m <= 64:
        height = max(ceil_pow2(m), 8)

        if cdiv(n, 128) >= target.processors:
            depth = 256 if height <= 16 else 128

            return PackedTiles((height,), 128, depth, 8, 3, resident=2, evict_first=True)

        wanted = 1 if invariant else 2 * target.processors // cdiv(n, 128)
        splits, stages = even_splits(wanted, cdiv(k, 128)), 4 if height <= 32 else 3

        return PackedTiles((max(height, 16),), 128, 128, 4, stages, False, splits)

    rows, steps = m + -m % 32, cdiv(k, 64)

    def microseconds(choice: tuple[tuple[int, int], int]) -> float:
        (height, width), splits = choice
        waves = cdiv(cdiv(rows, height) * cdiv(n, width) * splits, target.processors)
        summing = (splits > 1) * (1.5 + splits * rows * n / 4e5)

        return waves * cdiv(steps, splits) * _STEP_TIMES[height, width] + summing

    options = sorted({even_splits(wanted, steps) for wanted in ((1,) if invariant else (1, 2, 4))})
    (height, width), splits = min(itertools.product(_STEP_TIMES, options), key=microseconds)
    depth, warps = 128 if height * width <= 128 * 128 else 64, 4 if width == 64 else 8
    schedule: Any = {"splits": splits, "band": 2048 // height, "even": True, "resident": 1}

    return PackedTiles((height,), width, depth, warps, 3, **schedule)


def _in_fp32(rows: float) -> PackedTiles:
    """Small tiles, since the decoded weights take twice the registers."""
    return PackedTiles((16 if holds(16, rows, 1) else 64,), 64, 64, warps=4, stages=2)


def _portable(per_expert: float, target: Target) -> PackedTiles:
    """Each thread decodes as many weights as one row has."""
    heights = next((tall for most, tall in _PORTABLE_HEIGHTS.items() if per_expert <= most), (128,))

    return PackedTiles(heights, 128, 64, 128 // target.warp_size, 3, ahead=True)


def _for_blocked(tiles: PackedTiles, most_programs: int, target: Target) -> PackedTiles:
    """Such a decoder has few barriers, so it gains from tiles that give a thread half the work."""
    # With a program or two on an SM, each step's latency counts.
    if tiles.heights == (16,) and most_programs < 2 * target.processors:
        return tiles._replace(block_n=64)

    # Twice the rows share each decoded tile. On Hopper that takes up to 144 KiB.
    if tiles.heights == (128,) and target.shared_bytes >= 144 << 10:
        return tiles._replace(heights=(256, 64), warps=2 * tiles.warps)

    return tiles
