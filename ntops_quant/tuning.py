"""Tile rules: sizes and a device in, a frozen configuration out. Nothing is timed at call time."""

from typing import NamedTuple

from ntops_quant.runtime import Target

# Up to here, one tile spans all of an expert layer's routes, which then need no sorting.
FEW_ROUTES = 16

# For the halves and width of an FP8 TMA tile, the microseconds of a K step on an H100: when a
# program has an SM to itself, and when two share one.
_FP8_STEP_US = {(2, 128): (0.61, 0.86), (1, 128): (0.345, 0.52), (1, 64): (0.275, 0.36)}


class Mxfp4Tiles(NamedTuple):
    heights: tuple[int, ...]  # An expert's last tile takes the lowest that holds its rows.
    block_n: int
    block_k: int
    warps: int
    stages: int
    overlap: bool = True  # Whether a step's products run while its later weights are decoded.
    splits: int = 1


class SortTiles(NamedTuple):
    group: int
    block: int
    warps: int


class SumTiles(NamedTuple):
    block: int
    warps: int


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


class NormTiles(NamedTuple):
    block_rows: int
    chunk: int
    warps: int


class CastTiles(NamedTuple):
    block: int  # Groups, or rows, in a tile.
    chunk: int  # Values of each.
    warps: int


class RopeTiles(NamedTuple):
    block_heads: int
    warps: int


def mxfp4_grouped_gemm(
    rows: int, experts: int, n: int, k: int, role: str, relative: bool, target: Target
) -> Mxfp4Tiles:
    """The tile's height follows the mean number of rows for an expert."""
    per_expert = rows / experts

    if not (relative and target.native):
        return Mxfp4Tiles((16 if per_expert <= 12 else 64,), 64, 64, warps=4, stages=2)

    if per_expert <= 6:
        # The sum of the routes also adds up splits, which keep every SM loading for few routes.
        split = role == "down" and k > 1024 and rows * _cdiv(n, 64) < 2 * target.processors

        return Mxfp4Tiles((16,), 64, 128, warps=4, stages=4, overlap=False, splits=1 + split)

    if per_expert <= 20:
        return Mxfp4Tiles((32,), 128, 64, warps=4, stages=5, overlap=False)

    if per_expert <= 40:
        return Mxfp4Tiles((48, 32, 16), 128, 64, warps=4, stages=4, overlap=False)

    if per_expert <= 80:
        return Mxfp4Tiles((80, 64, 32), 128, 64, warps=4, stages=4, overlap=False)

    # With the activation, the assembler serialises a kernel that has both 144 and 128.
    if role == "gate_up":
        heights = (144, 64, 32) if 112 < per_expert <= 144 else (128, 64, 32, 16)

        return Mxfp4Tiles(heights, 128, 64, warps=4, stages=4)

    return Mxfp4Tiles((144, 128, 64, 32), 128, 64, warps=4, stages=4)


def sort_routes(routes: int, experts: int, target: Target) -> SortTiles:
    """Every program reads all the ids, so there is at most one for each SM."""
    least = 1 if target.native else 2  # Triton 3.6 cannot sum a single row on AMD's GPUs.
    group = max(_ceil_pow2(_cdiv(experts, target.processors)), least)

    return SortTiles(group, 512, warps=4) if routes <= 1024 else SortTiles(group, 4096, warps=16)


def sum_routes(elements: int) -> SumTiles:
    return SumTiles(512 if elements < 1 << 20 else 1024, warps=4)


def fp8_block_gemm(
    m: int, n: int, k: int, step: int, tma: bool, invariant: bool, target: Target
) -> Fp8PointerTiles | Fp8TmaTiles:
    """Take the largest tile that still fills the GPU, and split K when even the smallest cannot.

    A row's bits depend on the kernel and the splits, so `invariant` keeps to one and to none.
    """
    if tma and (m > 32 or invariant):
        return _fp8_tma(m, n, _cdiv(k, step), not invariant, target.processors)

    block_m = min(max(_ceil_pow2(m), 16), 64)
    tiles = _cdiv(m, block_m) * _cdiv(n, 64)
    fills = tiles >= 0.8 * target.processors
    splits = 1 if fills or invariant else _splits(tiles, _cdiv(k, step), target.processors)

    # The fewer programs share an SM, the further ahead each must load.
    stages = 10 if tiles * splits <= target.processors else 6 if splits > 1 else 4
    room = target.shared_bytes // (2 * (block_m + 64) * 128)

    return Fp8PointerTiles(block_m, 64, splits, warps=4, stages=min(stages, room))


def casts_inside(m: int, n: int, k: int, target: Target) -> bool:
    """Each column of tiles repeats a cast inside the GEMM. A few cost less than a launch."""
    return m <= 16 and _cdiv(n, 64) * _cdiv(k, 128) <= 28 * target.processors


def _fp8_tma(m: int, n: int, steps: int, may_split: bool, processors: int) -> Fp8TmaTiles:
    def count(halves: int, block_n: int, splits: int) -> int:
        return _cdiv(m, 64 * halves) * _cdiv(n, block_n) * splits

    def estimate_us(choice: tuple[int, int, int]) -> float:
        halves, block_n, splits = choice
        alone, paired = _FP8_STEP_US[halves, block_n]
        rounds, lone = divmod(_cdiv(count(*choice), processors), 2)
        adding = 1.5 + 2e-6 * splits * m * n if splits > 1 else 0
        reading = n * steps * 128 / 3e6

        return max(_cdiv(steps, splits) * (rounds * paired + lone * alone), reading) + adding

    splittings = [s for s in (1, 2, 3, 4, 8) if s == 1 or (may_split and steps >= 4 * s)]
    choices = ((*tile, splits) for tile in _FP8_STEP_US for splits in splittings)
    halves, block_n, splits = min(choices, key=estimate_us)

    # Two programs must fit an SM's shared memory, unless each has an SM to itself.
    alone = count(halves, block_n, splits) <= processors
    stages = 3 if halves == 2 else 6 if alone or block_n == 64 else 4

    # The plain grid is the faster one, until a wave of it spans under four columns of tiles.
    tall = 4 * _cdiv(m, 64 * halves) > 2 * processors
    persistent = tall and count(halves, block_n, splits) > 2 * processors

    return Fp8TmaTiles(
        64, block_n, halves, 8, splits, warps=4, stages=stages, persistent=persistent
    )


def _splits(tiles: int, steps: int, processors: int) -> int:
    """Aim at two programs an SM, and leave no split without work."""
    splits = max(1, min(2 * processors // tiles, steps // 4, 16))

    return _cdiv(steps, _cdiv(steps, splits))


def rms_norm_gated(group: int) -> NormTiles:
    """The rule ignores the number of rows, so that a row's sum has one order in every batch."""
    chunk = min(_ceil_pow2(group), 16384)
    warps = 4 if chunk <= 1024 else 8 if chunk <= 8192 else 16

    return NormTiles(max(1, 1024 // chunk), chunk, warps)


def mla_rope_cache(heads: int) -> RopeTiles:
    return RopeTiles(min(_ceil_pow2(heads), 32), warps=4)


def cast(elements: int, group: int, whole: bool, bits: int = 8) -> CastTiles:
    """Tile groups of `group` values; a program that finds their scales needs them `whole`."""
    small = elements < 1 << 20
    chunk = min(_ceil_pow2(group), 32768 if whole else 1024)

    # A wide row is one program's. Fewer threads repeat less work, and more finish sooner.
    if chunk > 2048:
        return CastTiles(1, chunk, min(max(chunk // (1024 if small else 2048), 4), 16))

    if small:
        return CastTiles(max(1, 1024 // chunk), chunk, warps=4)

    # Each thread takes 16 bytes of codes.
    size = 2048 if whole else 4096

    return CastTiles(size // chunk, chunk, size * bits // (32 * 128))


def block_cast(height: int, group: int) -> CastTiles:
    chunk = min(_ceil_pow2(group), 1024)
    block = min(_ceil_pow2(height), 16384 // chunk)

    return CastTiles(block, chunk, warps=min(max(block * chunk // 2048, 1), 8))


def _cdiv(size: int, tile: int) -> int:
    return -(-size // tile)


def _ceil_pow2(size: int) -> int:
    return 1 << (size - 1).bit_length()
