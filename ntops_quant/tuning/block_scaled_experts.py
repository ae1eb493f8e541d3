"""Tiles of the block-scaled FP8 GEMM by expert."""

import math

from ntops_quant.runtime import Target
from ntops_quant.tuning.block_scaled import Fp8Tiles, pipeline_tiles
from ntops_quant.tuning.sizes import cdiv

_TWO_ON_AN_SM = Fp8Tiles(64, 128, 1, 2, groups=1, steps=2, band=1, resident=2, listed=True)


def fp8_experts(
    rows: int, experts: int, n: int, k: int, role: str, tma: bool, target: Target
) -> Fp8Tiles:
    """The tile's height follows the mean number of rows for an expert.

    For the `role` "gate_up", a tile has `block_n` of the gate rows and as many of the up rows.
    """
    tiles = _by_rows(rows, experts, n, k, role, tma, target)

    return tiles._replace(evict_first=rows <= 80 * experts)


def _by_rows(
    rows: int, experts: int, n: int, k: int, role: str, tma: bool, target: Target
) -> Fp8Tiles:
    per_expert, steps = rows / experts, cdiv(k, 128)
    wide = min(rows, experts) * cdiv(n, 128)  # The tiles, if each busy expert has one row of them.

    if tma and role == "gate_up" and wide < target.processors // 2:
        width = 32 if 4 * wide <= target.processors else 64

        return pipeline_tiles(64, width, 1, math.gcd(steps, 2), band=1)._replace(listed=True)

    # More steps to a stage read longer runs of each row, which the memory serves faster.
    if tma and role == "plain" and per_expert <= 24 and steps % 4 == 0 and wide > target.processors:
        return Fp8Tiles(64, 64, 1, 3, groups=1, steps=4, band=1, listed=True)

    # A pipeline suits a long down projection with few rows too, if wide tiles have cast its rows.
    inner = n if role == "gate_up" else k
    streams = inner >= 768 and inner % 256 == 0 and wide >= 4 * target.processors

    if tma and role == "down" and per_expert <= 22 and streams:
        return _TWO_ON_AN_SM._replace(prefetch_steps=6)

    # Narrow tiles share out more evenly. Each tile of the down projection must then cast its rows,
    # and with a small hidden size there are few of those.
    narrow = k <= 2048 and not streams

    if tma and role == "gate_up" and per_expert <= 8 and steps % 2 == 0 and narrow:
        return Fp8Tiles(64, 64, 1, 3, groups=1, steps=2, band=1, listed=True)

    if tma and role == "gate_up" and per_expert <= 80 and steps % 2 == 0:
        height = 64 if per_expert <= 48 else 128

        return Fp8Tiles(height, 128, 1, 2, 8, height // 64, steps=2, band=1, listed=True)

    if tma and (per_expert > 22 or role == "gate_up"):
        height = 64 if per_expert <= 48 else 128

        # Two programs on an SM hide each other's epilogues, which are most of a short K's work.
        if role == "down" and steps == 2 and height == 64:
            return _TWO_ON_AN_SM

        if role == "down" and steps <= 2:
            return Fp8Tiles(height, 128, 1, 4, groups=1, band=1, resident=2, listed=True)

        tiles = pipeline_tiles(height, 128, 1, 1 if role == "gate_up" else steps, band=1)

        return tiles._replace(listed=True)

    height = 16 if per_expert <= 12 else 32 if per_expert <= 22 else 64

    if not target.fp8_dot:
        return Fp8Tiles(height, 64, 1, 1, band=1, swap=True)

    if role == "gate_up" and wide < target.processors:
        return Fp8Tiles(height, 64, 1, 8, band=1, swap=True)

    if role == "plain" and height < 64:
        return Fp8Tiles(height, 64, 1, 4, band=1, swap=True)

    listed = role == "down" and experts > 64 and height > 16

    return Fp8Tiles(height, 128, 1, 3, band=1, swap=height < 64, listed=listed)
