"""Tile rules: sizes and a device in, a frozen configuration out. Nothing is timed at call time."""

from typing import NamedTuple

from ntops_quant.runtime import Target


FEW_ROUTES = (
    16  # Up to here, one tile spans all of an expert layer's routes, which need no sorting.
)


class Mxfp4Tiles(NamedTuple):
    heights: tuple[int, ...]  # An expert's last tile takes the lowest that holds its rows.
    block_n: int
    block_k: int
    warps: int
    stages: int
    tma: bool = False  # Where the rows allow it.
    overlap: bool = True
    splits: int = 1


class SortTiles(NamedTuple):
    group: int
    block: int
    warps: int


class SumTiles(NamedTuple):
    block: int
    warps: int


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
    resident: int  # Programs for each SM; each takes its share of the tiles in turn.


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

    if role == "gate_up":
        return Mxfp4Tiles((128, 64, 32, 16), 128, 64, warps=4, stages=4)

    return Mxfp4Tiles((144, 128, 64, 32), 128, 64, warps=4, stages=4)


def sort_routes(routes: int, experts: int, target: Target) -> SortTiles:
    """Every program reads all the ids, so there is at most one for each SM."""
    group = _ceil_pow2(_cdiv(experts, target.processors))

    return SortTiles(group, 512, warps=4) if routes <= 1024 else SortTiles(group, 4096, warps=16)


def row_sum(elements: int) -> SumTiles:
    return SumTiles(512 if elements < 1 << 20 else 1024, warps=4)


def fp8_block_gemm(
    m: int, n: int, k: int, step: int, tma: bool, target: Target
) -> Fp8PointerTiles | Fp8TmaTiles:
    """Take the largest tile that still fills the GPU, and split K when even the smallest cannot."""
    if tma and m > 32:
        return _fp8_tma(m, n, _cdiv(k, step), target.processors)

    block_m = min(max(_ceil_pow2(m), 16), 64)
    tiles = _cdiv(m, block_m) * _cdiv(n, 64)
    fills = tiles >= 0.8 * target.processors
    splits = 1 if fills else _splits(tiles, _cdiv(k, step), 4, target.processors)

    # The fewer programs share an SM, the further ahead each must load.
    stages = 10 if tiles * splits <= target.processors else 6 if splits > 1 else 4
    room = target.shared_bytes // (2 * (block_m + 64) * 128)

    return Fp8PointerTiles(block_m, 64, splits, warps=4, stages=min(stages, room))


def casts_inside(m: int, n: int, k: int, target: Target) -> bool:
    """Each column of tiles repeats a cast inside the GEMM. For few, that costs less than a launch."""
    return m <= 16 and _cdiv(n, 64) * _cdiv(k, 128) <= 28 * target.processors


def _fp8_tma(m: int, n: int, steps: int, processors: int) -> Fp8TmaTiles:
    down, across = _cdiv(m, 64), _cdiv(n, 128)

    if down * across > 2 * processors:
        return Fp8TmaTiles(64, 128, 2, _band(across), splits=1, warps=4, stages=3, resident=2)

    if down * across >= 0.75 * processors:
        stages = 4 if down * across > processors else 6

        return Fp8TmaTiles(64, 128, 1, _band(across), splits=1, warps=4, stages=stages, resident=2)

    splits = _splits(down * _cdiv(n, 64), steps, 14, processors)

    return Fp8TmaTiles(64, 64, 1, _band(_cdiv(n, 64)), splits, warps=4, stages=6, resident=2)


def _band(across: int) -> int:
    """Return the divisor of `across` that is nearest to 16."""
    divisors = (size for size in range(1, min(across, 64) + 1) if across % size == 0)

    return min(divisors, key=lambda size: max(size / 16, 16 / size))


def _splits(tiles: int, steps: int, least_steps: int, processors: int) -> int:
    """Aim at two programs an SM, and leave no split without work."""
    splits = max(1, min(2 * processors // tiles, steps // least_steps, 16))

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
