"""Tiles of the block-scaled FP8 GEMM. Each limit is a crossover measured on an H100."""

from typing import Any, NamedTuple

from ntops_quant.runtime import Loop, Pipeline, Target
from ntops_quant.tuning import stored
from ntops_quant.tuning.routes import SumTiles
from ntops_quant.tuning.sizes import cdiv, ceil_pow2, even_splits

SPLIT_SUM = SumTiles(512, warps=4)
WIDEN = SumTiles(2048, warps=4)

_LONG_K = 4 * 128  # It fills a pipeline's stages.

# The Hopper back end's tiles: warpgroups, steps in a stage, stages, and an H100's us for a step.
_PIPELINES = {
    (64, 32): (1, 4, 4, 0.12),
    (64, 64): (1, 4, 3, 0.15),
    (64, 128): (1, 2, 4, 0.25),
    (128, 64): (2, 2, 4, 0.21),
    (128, 128): (2, 2, 3, 0.36),
    (192, 128): (3, 1, 4, 0.48),
    (256, 128): (2, 1, 3, 0.64),
}


class Fp8Tiles(NamedTuple):
    block_m: int
    block_n: int
    splits: int
    stages: int
    warps: int = 4
    groups: int = 0  # The Hopper back end's warpgroups. With none, the Triton back end runs.
    steps: int = 1  # In a stage of the Hopper back end.
    band: int = 8
    swap: bool = False
    widened: bool = False  # Whether the operands become fp16 before the GEMM, and not in it.
    resident: int = 1  # The Hopper back end's programs on an SM.
    listed: bool = False  # Whether the tiles of experts' rows are listed before the GEMM.
    ahead: bool = False  # Whether the codes that are widened in the GEMM load a step early.
    evict_first: bool = False  # This and the rest are the `Pipeline`'s.
    run: int = 1
    prefetch_steps: int = 0
    whole_tiles: bool = False

    def settings(self) -> dict[str, Any]:
        """Return what `runtime.kernel` takes for the pair and for the back ends."""
        pipeline = Pipeline(
            self.groups,
            self.steps,
            self.stages,
            self.band,
            self.resident,
            self.evict_first,
            self.run,
            self.prefetch_steps,
            self.whole_tiles,
        )

        return {
            "block_n": self.block_n,
            "warps": self.warps,
            "stages": self.stages,
            "schedule": Loop(self.swap, band=self.band, ahead=self.ahead),
            "pipeline": pipeline if self.groups else None,
            "dependent_launch": True,
        }


def fp8_block_gemm(
    m: int, n: int, k: int, step: int, tall: int, tma: bool, invariant: bool, target: Target,
    after_cast: bool = False,
) -> Fp8Tiles:  # fmt: skip
    """`tall` is the height of a block of weights, and `tma` says whether TMA can load the operands.

    A row's bits depend on the back end and the splits, so `invariant` keeps to one and to none.
    """
    steps = cdiv(k, step)

    # Rows that fill half of a pipeline's lowest tile pay for its set-up, as does a long K.
    if tma and (m > 32 or invariant or k >= _LONG_K):
        tiles = _pipeline(m, n, steps, tall, invariant, target.processors)

        # Right after a cast of few rows, the GEMM starts early enough to fetch four steps of
        # weights while it waits. A K of no more steps than that is slower for it.
        return tiles._replace(prefetch_steps=4 * (after_cast and m <= 128 and steps > 4))

    # From three rows of tiles on, the plain product shares more than the transposed one saves.
    if target.fp8_dot and m > 128 and not invariant:
        return Fp8Tiles(64, 128, 1, 4)

    if target.fp8_dot:
        return _transposed(m, n, steps, invariant, target)

    if invariant:
        return Fp8Tiles(_height(m), 64, 1, 1, swap=True)

    return stored.winner(Fp8Tiles, target, m, n, k, step) or _portable(m, n, steps, target)


def for_16_bits(tiles: Fp8Tiles) -> Fp8Tiles:
    """Such activations take twice the room, and the weights are widened in registers."""
    sizes = min(tiles.block_m, 64), 64, tiles.splits, min(tiles.stages, 3)

    return Fp8Tiles(*sizes, band=tiles.band, swap=True, listed=tiles.listed)


def casts_inside(m: int, n: int, k: int, target: Target) -> bool:
    """Each column of tiles repeats a cast inside the GEMM. 28 on an SM cost as much as a launch.

    A pipeline cannot cast, and is the faster even so.
    """
    few = cdiv(n, 64) * cdiv(k, 128) <= 28 * target.processors

    return m <= 16 and few and target.fp8_dot and not (target.tma and k >= _LONG_K)


def pipeline_tiles(height: int, width: int, splits: int, steps: int, band: int) -> Fp8Tiles:
    """Give a stage as many of the loop's `steps` as suit the tile and divide them."""
    groups, most, stages, _ = _PIPELINES[height, width]
    each = max(size for size in range(1, most + 1) if steps % size == 0)
    warps = 8 if groups > 1 else 4  # For the Triton back end, if it stands in.

    return Fp8Tiles(height, width, splits, stages * most // each, warps, groups, each, band)


def _pipeline(m: int, n: int, steps: int, tall: int, invariant: bool, processors: int) -> Fp8Tiles:
    """Take the tile and the splits for which the busiest SM ends first."""
    rows = m + -m % 64 if m > 64 else m

    def microseconds(choice: tuple[int, int, int]) -> float:
        height, width, splits = choice
        tiles = cdiv(m, height) * cdiv(n, width)
        busiest = cdiv(tiles * splits, processors) * steps / splits * _PIPELINES[height, width][3]
        streaming = n * steps / 2.7e4  # The weights, from memory.
        loading = tiles * steps * (min(height, rows) + width) / 3e5  # From L2, which costs power.
        summing = (splits > 1) * (0.6 + splits * max(rows, 64) * n / 2.5e5)

        return max(busiest, streaming) + 0.1 * busiest + loading + summing

    def suits(height: int, width: int, splits: int) -> bool:
        return (
            steps % splits == 0
            and height <= max(m, 64)  # TMA is slow to fill in rows that do not exist.
            and (width <= 64 or tall % width == 0)  # A scale for each column takes registers.
            and (width <= 64 or m > 16 or steps <= 4)  # Narrow tiles read longer runs of a row.
            and (height < 256 or steps > 4)  # A short K cannot hide two stores in turn.
        )

    choices = ((*tile, s) for tile in _PIPELINES for s in ((1,) if invariant else (1, 2, 4, 7, 8)))
    height, width, splits = min((choice for choice in choices if suits(*choice)), key=microseconds)
    each = 1 if tall % width else steps // splits

    # A band's rows stay in L2, and more of them fit if they are short.
    tiles = pipeline_tiles(height, width, splits, each, band=8 if steps > 8 else 24)

    # Up to the tallest tile, each weight is read once.
    return tiles._replace(evict_first=m <= 256)


def _transposed(m: int, n: int, steps: int, invariant: bool, target: Target) -> Fp8Tiles:
    """The weights are the left operand. K is split when the tiles cannot fill the GPU."""
    block_m = _height(m)
    tiles = cdiv(m, block_m) * cdiv(n, 64)
    fills = tiles >= 0.8 * target.processors  # Then a split gains less than its sum costs.
    splits = 1 if fills or invariant else even_splits(2 * target.processors // tiles, steps)

    # The fewer programs share an SM, the further ahead each must load.
    stages = 10 if tiles * splits <= target.processors else 6 if splits > 1 else 4
    room = target.shared_bytes // (2 * (block_m + 64) * 128)

    return Fp8Tiles(block_m, 64, splits, min(stages, room), band=1 if m <= 64 else 16, swap=True)


def _portable(m: int, n: int, steps: int, target: Target) -> Fp8Tiles:
    """Each tile widens its operands again, so from four rows of tiles on that is done before."""
    if m > 192:
        stages = min(target.shared_bytes // (2 * 256 * 129), 3)
        block_n, warps = (128, 8) if stages > 1 else (64, 4)
        splits = even_splits(target.processors // (cdiv(m, 128) * cdiv(n, block_n)), steps)

        return Fp8Tiles(128, block_n, splits, max(stages, 1), warps, widened=True)

    # Three stages of these tiles, and of their widened copies, take 128 KiB.
    if m > 64 and target.shared_bytes >= 1 << 17:
        splits = even_splits(2 * target.processors // (cdiv(m, 64) * cdiv(n, 128)), steps)

        return Fp8Tiles(64, 128, splits, 3, ahead=True)

    # Without asynchronous copies, it takes many programs to keep the memory busy.
    block_m = _height(m)
    programs = (7 if m <= 16 else 4) * target.processors
    splits = even_splits(programs // (cdiv(m, block_m) * cdiv(n, 64)), steps)

    return Fp8Tiles(block_m, 64, splits, 1, swap=m <= 16)


def _height(m: int) -> int:
    return min(max(ceil_pow2(m), 16), 64)
