"""Tile rules: sizes and a device in, a frozen configuration out. Nothing is timed at call time."""

from typing import NamedTuple

from ntops_quant.runtime import Target


class Mxfp4Tiles(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    heights: int  # How many of `block_m`, its half, its quarter and so on a last tile may take.
    warps: int
    stages: int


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
    prefetch: int | None
    warps: int
    stages: int


class NormTiles(NamedTuple):
    block_rows: int
    chunk: int
    warps: int


class RopeTiles(NamedTuple):
    block_heads: int
    warps: int


def mxfp4_grouped_gemm(
    rows: int, experts: int, n: int, relative: bool, target: Target
) -> Mxfp4Tiles:
    per_expert = rows / experts
    if not (relative and target.native):
        return Mxfp4Tiles(16 if per_expert <= 12 else 64, 64, 64, 1, 4, 2)
    if per_expert <= 8:
        return Mxfp4Tiles(16, 128, 128, 1, 4, 4)
    if per_expert <= 24:
        return Mxfp4Tiles(32, 128, 128, 1, 4, 4)
    if per_expert <= 160:
        return Mxfp4Tiles(128, 128, 128, 3, 4, 3)
    return Mxfp4Tiles(256, 128, 128, 3, 8, 3)


def fp8_block_gemm(
    m: int, n: int, k: int, step: int, tma: bool, target: Target
) -> Fp8PointerTiles | Fp8TmaTiles:
    if tma and m > 64:
        return Fp8TmaTiles(64, 128, 2 if m > 256 else 1, 8, 1, None, 4, 3)
    steps = -(-k // step)
    splits = max(1, min(4, steps // 4))
    splits = -(-steps // -(-steps // splits))
    return Fp8PointerTiles(min(64, max(16, _ceil_pow2(m))), 64, splits, 4, 6)


def rms_norm_gated(group: int) -> NormTiles:
    chunk = min(_ceil_pow2(group), 16384)
    rows = max(1, 1024 // chunk)
    return NormTiles(rows, chunk, min(16, rows * chunk // 512))


def mla_rope_cache(heads: int) -> RopeTiles:
    return RopeTiles(min(_ceil_pow2(heads), 128), 4)


def _ceil_pow2(size: int) -> int:
    return 1 << (size - 1).bit_length()
