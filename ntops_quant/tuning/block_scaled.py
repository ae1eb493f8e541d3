"""Tiles of the block-scaled FP8 GEMMs."""

from typing import NamedTuple

from ntops_quant.runtime import Target
from ntops_quant.tuning.routes import SumTiles
from ntops_quant.tuning.sizes import cdiv, ceil_pow2

# For the halves and width of an FP8 TMA tile, the microseconds of a K step on an H100: when a
# program has an SM to itself, and when two share one.
_FP8_STEP_US = {(2, 128): (0.61, 0.86), (1, 128): (0.345, 0.52), (1, 64): (0.275, 0.36)}


SPLIT_SUM = SumTiles(512, warps=4)


class Fp8PointerTiles(NamedTuple):
    block_m: int
    block_n: int
    splits: int
    warps: int
    stages: int


class Fp8TmaTiles(NamedTuple):
    block_m: int
    block_n: int
    halves: int
    band: int
    splits: int
    warps: int
    stages: int
    persistent: bool  # Whether two programs on each SM take all the tiles in turn.


def fp8_block_gemm(
    m: int, n: int, k: int, step: int, tma: bool, invariant: bool, target: Target
) -> Fp8PointerTiles | Fp8TmaTiles:
    """Take the largest tile that still fills the GPU, and split K when even the smallest cannot.

    A row's bits depend on the kernel and the splits, so `invariant` keeps to one and to none.
    """
    if tma and (m > 32 or invariant):
        return _fp8_tma(m, n, cdiv(k, step), not invariant, target.processors)

    block_m = min(max(ceil_pow2(m), 16), 64)
    tiles = cdiv(m, block_m) * cdiv(n, 64)
    fills = tiles >= 0.8 * target.processors
    splits = 1 if fills or invariant else _splits(tiles, cdiv(k, step), target.processors)

    # The fewer programs share an SM, the further ahead each must load.
    stages = 10 if tiles * splits <= target.processors else 6 if splits > 1 else 4
    room = target.shared_bytes // (2 * (block_m + 64) * 128)

    return Fp8PointerTiles(block_m, 64, splits, warps=4, stages=min(stages, room))


def casts_inside(m: int, n: int, k: int, target: Target) -> bool:
    """Each column of tiles repeats a cast inside the GEMM. A few cost less than a launch."""
    return m <= 16 and cdiv(n, 64) * cdiv(k, 128) <= 28 * target.processors


def _fp8_tma(m: int, n: int, steps: int, may_split: bool, processors: int) -> Fp8TmaTiles:
    def count(halves: int, block_n: int, splits: int) -> int:
        return cdiv(m, 64 * halves) * cdiv(n, block_n) * splits

    def estimate_us(choice: tuple[int, int, int]) -> float:
        halves, block_n, splits = choice
        alone, paired = _FP8_STEP_US[halves, block_n]
        rounds, lone = divmod(cdiv(count(*choice), processors), 2)
        adding = 1.5 + 2e-6 * splits * m * n if splits > 1 else 0
        reading = n * steps * 128 / 3e6

        return max(cdiv(steps, splits) * (rounds * paired + lone * alone), reading) + adding

    splittings = [s for s in (1, 2, 3, 4, 8) if s == 1 or (may_split and steps >= 4 * s)]
    choices = ((*tile, splits) for tile in _FP8_STEP_US for splits in splittings)
    halves, block_n, splits = min(choices, key=estimate_us)

    # Two programs must fit an SM's shared memory, unless each has an SM to itself.
    alone = count(halves, block_n, splits) <= processors
    stages = 3 if halves == 2 else 6 if alone or block_n == 64 else 4

    # The plain grid is the faster one, until a wave of it spans under four columns of tiles.
    tall = 4 * cdiv(m, 64 * halves) > 2 * processors
    persistent = tall and count(halves, block_n, splits) > 2 * processors

    return Fp8TmaTiles(
        64, block_n, halves, 8, splits, warps=4, stages=stages, persistent=persistent
    )


def _splits(tiles: int, steps: int, processors: int) -> int:
    """Aim at two programs an SM, and leave no split without work."""
    splits = max(1, min(2 * processors // tiles, steps // 4, 16))

    return cdiv(steps, cdiv(steps, splits))
