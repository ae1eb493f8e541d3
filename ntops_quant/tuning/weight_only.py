"""Tiles of the GEMMs that decode 4-bit weights."""

import itertools
from typing import Any, NamedTuple

from ntops_quant.runtime import Loop, Target
from ntops_quant.tuning import stored
from ntops_quant.tuning.sizes import cdiv, even_splits

# What an H100 takes for 64 of K, by the height of a tile that is 128 wide.
_STEP_MICROSECONDS = {64: 0.28, 128: 0.41, 192: 0.66, 256: 0.75}

# By the most rows for an expert. With more, last tiles hardly count, and one height runs faster.
_PORTABLE_HEIGHTS = {8: (16,), 24: (32,), 56: (64,), 640: (144, 128, 32)}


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
        settings: dict[str, Any] = self._asdict() | {"height": self.height}
        del settings["listed"], settings["even"]

        # The weights are the tensor core's left operand, so that they stay in registers.
        schedule = Loop(swap=True, **{name: settings.pop(name) for name in Loop._fields[1:]})

        return settings | {"most": self.heights[0], "schedule": schedule, "dependent_launch": True}


def mxfp4_grouped_gemm(
    rows: int, experts: int, n: int, k: int, role: str, narrow: bool, target: Target
) -> PackedTiles:
    """The tile's height follows the mean number of rows for an expert.

    Weights that are not `narrow` are decoded to fp32.
    """
    per_expert = rows / experts

    if not narrow:
        return PackedTiles((16 if per_expert <= 12 else 64,), 64, 64, warps=4, stages=2)

    if not target.fp8_dot:
        tuned = stored.winner(PackedTiles, target, rows, experts, n, k)

        return tuned or _portable(per_expert, target)

    tiles = _by_rows(rows, per_expert, n, k, role, target)

    # With a short K, a program's start counts. There are fewer wide tiles, and a list is quicker.
    if k <= 1024 and (rows > 64 or rows * cdiv(n, 256) >= 4 * target.processors):
        tiles = _short(tiles, per_expert) if role == "down" else tiles

        return tiles._replace(listed=experts > 64)

    # The more experts, the longer each program searches their ends.
    if experts > 256 and rows >= 128:
        if per_expert <= 10:
            tiles = PackedTiles((16,), 128, 128, 4, 3, False)
        elif 40 < per_expert <= 80:
            tiles = tiles._replace(block_k=128, stages=3)

        return tiles._replace(block_n=128, listed=True)

    return tiles


def _short(tiles: PackedTiles, per_expert: float) -> PackedTiles:
    """Programs that share an SM hide each other's starts, so these tiles save on registers."""
    if per_expert <= 10:
        return PackedTiles((16,), 256, 64, warps=4, stages=4, overlap=False, registers=96)

    if per_expert <= 24:
        return PackedTiles((32,), 256, 64, warps=4, stages=3, overlap=False, registers=128)

    if 40 < per_expert <= 80:
        tiles = tiles._replace(heights=(64, 32, 16), stages=3)

    return tiles._replace(early=per_expert > 80)


def _by_rows(
    rows: int, per_expert: float, n: int, k: int, role: str, target: Target
) -> PackedTiles:
    waves = rows * cdiv(n, 64) / target.processors  # If each row has an expert to itself.

    # With a long K and few programs, it pays to split K and to activate in a kernel of its own.
    if role == "gate_up" and k >= 4096 and waves < 2 and per_expert <= 6:
        return PackedTiles((16,), 64, 128, 4, 4, False, splits=4 if waves < 1 else 2)

    # With fewer programs than SMs, each step's latency counts.
    if rows <= 16 and waves < 1 and k >= 4096:
        return PackedTiles((16,), 64, 256, warps=4, stages=5, overlap=False)

    if per_expert <= 6:
        # The sum of the routes also adds up splits, which keep every SM loading for few routes.
        split = role == "down" and k > 1024 and waves < 2
        stages = 5 if waves > 8 else 4

        return PackedTiles((16,), 64, 128, 4, stages, overlap=False, splits=1 + split)

    if per_expert <= 20:
        return PackedTiles((32,), 128, 64, warps=4, stages=5, overlap=False)

    if per_expert <= 40:
        return PackedTiles((48, 32, 16), 128, 64, warps=4, stages=4, overlap=False)

    if per_expert <= 80:
        return PackedTiles((80, 64, 32), 128, 64, warps=4, stages=4, overlap=False)

    # With the activation, the assembler serialises a kernel that has both 144 and 128.
    if role == "gate_up":
        heights = (144, 64, 32) if 112 < per_expert <= 144 else (128, 64, 32, 16)

        return PackedTiles(heights, 128, 64, warps=4, stages=4)

    return PackedTiles((144, 128, 64, 32), 128, 64, warps=4, stages=4)


def packed_linear(m: int, n: int, k: int, invariant: bool, target: Target) -> PackedTiles:
    """Take the height, and the splits of K, for which the busiest SM ends first."""
    if not target.fp8_dot:
        tiles = _portable(m, target)
        wanted = 4 * target.processors // (cdiv(m, tiles.height) * cdiv(n, tiles.block_n))

        return tiles._replace(splits=1 if invariant else even_splits(wanted, cdiv(k, 64)))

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


def _portable(per_expert: float, target: Target) -> PackedTiles:
    """Each thread decodes one row of weights."""
    heights = next((tall for most, tall in _PORTABLE_HEIGHTS.items() if per_expert <= most), (128,))

    return PackedTiles(heights, 128, 64, 128 // target.warp_size, 3, ahead=True)
