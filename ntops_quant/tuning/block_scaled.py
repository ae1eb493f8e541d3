"""Tiles of the block-scaled FP8 GEMM."""

from typing import Any, NamedTuple

from ntops_quant.runtime import Loop, Pipeline, Target
from ntops_quant.tuning.routes import SumTiles
from ntops_quant.tuning.sizes import cdiv, ceil_pow2

SPLIT_SUM = SumTiles(512, warps=4)
WIDEN = SumTiles(2048, warps=4)


class Fp8Tiles(NamedTuple):
    block_m: int
    block_n: int
    splits: int
    stages: int
    warps: int = 4
    groups: int = 0  # The Hopper back end's warpgroups. With none, the Triton back end runs.
    steps: int = 1  # In a stage of the Hopper back end.
    band: int = 1
    swap: bool = False
    widened: tuple[bool, bool] = False, False  # Which operands become fp16 ahead of the GEMM.

    def settings(self) -> dict[str, Any]:
        """Return what `runtime.kernel` takes for the pair and for the back ends."""
        return {
            "block_m": self.block_m,
            "block_n": self.block_n,
            "splits": self.splits,
            "warps": self.warps,
            "stages": self.stages,
            "schedule": Loop(self.swap, band=self.band),
            "pipeline": Pipeline(self.groups, self.steps, self.stages, self.band)
            if self.groups
            else None,
        }


def fp8_block_gemm(
    m: int, n: int, k: int, step: int, tma: bool, invariant: bool, target: Target, tall: int = 128
) -> Fp8Tiles:
    """Take the largest tile that still fills the GPU, and split K when even the smallest cannot.

    A row's bits depend on the kernel and the splits, so `invariant` keeps to one and to none.
    """
    if tma and (m > 32 or invariant):
        return Fp8Tiles(128, 128, 1, 5, groups=2, band=8)

    block_m = min(max(ceil_pow2(m), 16), 64)
    tiles = cdiv(m, block_m) * cdiv(n, 64)
    fills = tiles >= 0.8 * target.processors
    splits = 1 if fills or invariant else _splits(tiles, cdiv(k, step), target.processors)

    # The fewer programs share an SM, the further ahead each must load.
    stages = 10 if tiles * splits <= target.processors else 6 if splits > 1 else 4
    room = target.shared_bytes // (2 * (block_m + 64) * 128)

    return Fp8Tiles(block_m, 64, splits, min(stages, room), band=1 if m <= 64 else 16, swap=True)


def casts_inside(m: int, n: int, k: int, target: Target) -> bool:
    """Each column of tiles repeats a cast inside the GEMM. A few cost less than a launch."""
    return m <= 16 and cdiv(n, 64) * cdiv(k, 128) <= 28 * target.processors


def _splits(tiles: int, steps: int, processors: int) -> int:
    """Aim at two programs an SM, and leave no split without work."""
    splits = max(1, min(2 * processors // tiles, steps // 4, 16))

    return cdiv(steps, cdiv(steps, splits))
