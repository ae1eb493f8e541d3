"""Tiles of the GEMMs that decode 4-bit weights. Each limit is a crossover measured on an H100."""

import itertools
from typing import Any, NamedTuple

from ntops_quant.runtime import Loop, Target
from ntops_quant.tuning import stored
from ntops_quant.tuning.routes import QUICK_SEARCH
from ntops_quant.tuning.sizes import cdiv, even_splits, holds

# What an H100 takes for 64 of K, by the height of a tile that is 128 wide.
_STEP_MICROSECONDS = {64: 0.28, 128: 0.41, 192: 0.66, 256: 0.75}

# By the most rows for an expert. With more, last tiles hardly count, and one height runs faster.
_PORTABLE_HEIGHTS = {8: (16,), 24: (32,), 56: (64,), 640: (144, 128, 32)}

# The mean rows for an expert up to which each height is the fastest. Taller tiles leave less room
# for chance: a second tile decodes the weights again, but spare rows cost tensor-core time.
_MOST_ROWS = {16: 6, 32: 20, 48: 40, 80: 80}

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

    @property
    def height(self) -> int:
        """That of an expert's tiles before its last."""
        return self.heights[0] if self.even else 1 << self.heights[0].bit_length() - 1

    def settings(self) -> dict[str, Any]:
        """Return what `runtime.kernel` takes for the pair and for the back end."""
        settings = self._asdict()
        del settings["listed"], settings["even"]

        # The weights are the tensor core's left operand, so that they stay in registers.
        schedule = Loop(swap=True, **{name: settings.pop(name) for name in Loop._fields[1:]})

        return settings | {"schedule": schedule, "dependent_launch": True}


def mxfp4_grouped_gemm(
    rows: int, experts: int, n: int, k: int, role: str, narrow: bool, target: Target
) -> PackedTiles:
    """The tile's height follows the mean number of rows for an expert.

    Weights that are not `narrow` are decoded to fp32.
    """
    per_expert = rows / experts

    if not narrow:
        return _in_fp32(per_expert)

    if not target.fp8_dot:
        tuned = stored.winner(PackedTiles, target, rows, experts, n, k)

        tiles = tuned or _portable(per_expert, target)

        # A tile takes whole slabs of 16 rows, of the gates and of the up values.
        return tiles._replace(block_n=max(tiles.block_n, 32 if role == "gate_up" else 16))

    tiles = _by_rows(rows, per_expert, n, k, role, target)

    # With a short K, a program's start counts. Where tiles of 256 columns still give each SM
    # several, there are fewer starts, and a list makes them quicker.
    if k <= _SHORT_K and (rows > 64 or rows * cdiv(n, 256) >= 4 * target.processors):
        tiles = _short(tiles, per_expert) if role == "down" else tiles

        return tiles._replace(listed=experts > QUICK_SEARCH)

    # A search of more ends than a program has threads, twice over, shows even with a long K.
    if experts > 256 and rows >= 128:
        if holds(16, per_expert):
            tiles = PackedTiles((16,), 128, 128, 4, 3, False)
        elif _MOST_ROWS[48] < per_expert <= _MOST_ROWS[80]:
            tiles = tiles._replace(block_k=128, stages=3)

        return tiles._replace(block_n=128, listed=True)

    return tiles


def _short(tiles: PackedTiles, per_expert: float) -> PackedTiles:
    """Programs that share an SM hide each other's starts, so these tiles save on registers."""
    if holds(16, per_expert):
        return PackedTiles((16,), 256, 64, warps=4, stages=4, overlap=False, registers=96)

    if holds(32, per_expert):
        return PackedTiles((32,), 256, 64, warps=4, stages=3, overlap=False, registers=128)

    if _MOST_ROWS[48] < per_expert <= _MOST_ROWS[80]:
        tiles = tiles._replace(heights=(64, 32, 16), stages=3)

    return tiles._replace(early=per_expert > _MOST_ROWS[80])


def _by_rows(
    rows: int, per_expert: float, n: int, k: int, role: str, target: Target
) -> PackedTiles:
    waves = rows * cdiv(n, 64) / target.processors  # If each row has an expert to itself.

    # With a long K and few programs, it pays to split K and to activate in a kernel of its own.
    if role == "gate_up" and k >= _LONG_K and waves < 2 and per_expert <= _MOST_ROWS[16]:
        return PackedTiles((16,), 64, 128, 4, 4, False, splits=4 if waves < 1 else 2)

    # With fewer programs than SMs, each step's latency counts.
    if rows <= 16 and waves < 1 and k >= _LONG_K:
        return PackedTiles((16,), 64, 256, warps=4, stages=5, overlap=False)

    if per_expert <= _MOST_ROWS[16]:
        # The sum of the routes also adds up splits, which keep every SM loading for few routes.
        split = role == "down" and k > _SHORT_K and waves < 2
        stages = 5 if waves > 8 else 4  # A fifth pays once the SMs are full anyway.

        return PackedTiles((16,), 64, 128, 4, stages, overlap=False, splits=1 + split)

    if per_expert <= _MOST_ROWS[32]:
        return PackedTiles((32,), 128, 64, warps=4, stages=5, overlap=False)

    if per_expert <= _MOST_ROWS[48]:
        return PackedTiles((48, 32, 16), 128, 64, warps=4, stages=4, overlap=False)

    if per_expert <= _MOST_ROWS[80]:
        return PackedTiles((80, 64, 32), 128, 64, warps=4, stages=4, overlap=False)

    # A last tile of 144 spares a second one to the experts that have just over 128 rows. With the
    # activation, the assembler serialises a kernel that has both heights.
    if role == "gate_up":
        heights = (144, 64, 32) if 112 < per_expert <= 144 else (128, 64, 32, 16)

        return PackedTiles(heights, 128, 64, warps=4, stages=4)

    return PackedTiles((144, 128, 64, 32), 128, 64, warps=4, stages=4)


def packed_linear(
    m: int, n: int, k: int, narrow: bool, invariant: bool, target: Target
) -> PackedTiles:
    """Take the height, and the splits of K, for which the busiest SM ends first."""
    if not narrow:
        return _in_fp32(m)

    if not target.fp8_dot:
        tiles = _portable(m, target)
        wanted = 4 * target.processors // (cdiv(m, tiles.height) * cdiv(n, tiles.block_n))

        return tiles._replace(splits=1 if invariant else even_splits(wanted, cdiv(k, 64)))

    # With few rows the memory sets the pace, and two programs on each SM keep it busy.
    if m <= 32:
        block_n = 64 if cdiv(n, 64) >= 2 * target.processors else 128
        wanted = 1 if invariant else 2 * target.processors // cdiv(n, block_n)
        splits = even_splits(wanted, cdiv(k, 128))

        return PackedTiles((16 if m <= 16 else 32,), block_n, 128, 4, 4, False, splits)

    if m <= 64 and cdiv(n, 128) < target.processors:
        splits = even_splits(
            1 if invariant else 2 * target.processors // cdiv(n, 128), cdiv(k, 128)
        )

        return PackedTiles((64,), 128, 128, 4, 3, False, splits)

    rows, steps = m + -m % 64, cdiv(k, 64)

    def microseconds(choice: tuple[int, int]) -> float:
        height, splits = choice
        waves = cdiv(cdiv(rows, height) * cdiv(n, 128) * splits, target.processors)
        summing = (splits > 1) * (1.5 + splits * rows * n / 4e5)

        return waves * cdiv(steps, splits) * _STEP_MICROSECONDS[height] + summing

    options = sorted(
        {even_splits(wanted, steps) for wanted in ((1,) if invariant else (1, 2, 4, 8))}
    )
    height, splits = min(itertools.product(_STEP_MICROSECONDS, options), key=microseconds)
    warps = 4 if height <= 128 else 8

    return PackedTiles((height,), 128, 64, warps, 4, splits=splits, band=8, even=True)


def _in_fp32(rows: float) -> PackedTiles:
    """Small tiles, since the decoded weights take twice the registers."""
    return PackedTiles((16 if holds(16, rows, 1) else 64,), 64, 64, warps=4, stages=2)


def _portable(per_expert: float, target: Target) -> PackedTiles:
    """Each thread decodes one row of weights."""
    heights = next((tall for most, tall in _PORTABLE_HEIGHTS.items() if per_expert <= most), (128,))

    return PackedTiles(heights, 128, 64, 128 // target.warp_size, 3, ahead=True)
