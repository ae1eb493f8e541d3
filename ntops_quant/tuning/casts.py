"""Tiles of the casts."""

from typing import NamedTuple

from ntops_quant.tuning.sizes import FILLS_THE_GPU, ceil_pow2

FEW_MAXIMA = 32
_TINY = FEW_MAXIMA * 4096


class CastTiles(NamedTuple):
    block: int  # Groups, or rows, in a tile.
    chunk: int  # Values of each.
    warps: int


def cast(elements: int, group: int, whole: bool, bits: int = 8) -> CastTiles:
    """Tile groups of `group` values; a program that finds their scales needs them `whole`."""
    small = elements < FILLS_THE_GPU

    # The registers of 16 warps hold a group of 32768, which is then read once.
    chunk = min(ceil_pow2(group), 32768 if whole else 1024)

    # A wide row is one program's. Fewer threads repeat less work, and more finish sooner.
    if chunk > 2048:
        return CastTiles(1, chunk, min(max(chunk // (1024 if small else 2048), 4), 16))

    if small:
        return CastTiles(max(1, 1024 // chunk), chunk, warps=4)

    # Each thread takes 16 bytes of codes, and a program that finds scales has fewer threads.
    size = max((256 if whole else 512) * bits, chunk)

    return CastTiles(size // chunk, chunk, size * bits // (32 * 128))


def search(elements: int, width: int) -> CastTiles:
    """Tile the search for a tensor's maximum. A tiny one leaves a maximum for each of 32 lanes."""
    return cast(FILLS_THE_GPU if elements <= _TINY else elements, width, False)


def tensor_cast(elements: int, width: int, dynamic: bool, native: bool) -> CastTiles:
    block, chunk, warps = tiles = cast(elements, width, False)

    # Each program reduces the maxima again, so larger ones repeat less. Without FP8 types, the
    # encoder needs the registers.
    if dynamic and native and elements >= FILLS_THE_GPU:
        return CastTiles(2 * block, chunk, warps // 2)

    return tiles._replace(block=max(1, block // 2)) if elements <= _TINY and not dynamic else tiles


def silu_cast(elements: int, group: int) -> CastTiles:
    """Each value takes an exponential and a division, so a small call uses twice the threads."""
    tiles = cast(elements, group, True)

    return (
        tiles._replace(block=max(1, tiles.block // 2)) if elements < FILLS_THE_GPU // 2 else tiles
    )


def block_cast(elements: int, height: int, group: int, native: bool) -> CastTiles:
    """A tile holds a block of 128 x 128 whole.

    With 128 values for each thread, three programs fit an SM's registers and hide each other's
    reductions. A small call ends sooner with half as many values, and the encoder for chips without
    `native` FP8 needs the registers.
    """
    chunk = min(ceil_pow2(group), 1024)
    block = min(ceil_pow2(height), 16384 // chunk)
    each = 128 if native and elements >= FILLS_THE_GPU else 64

    return CastTiles(block, chunk, warps=max(block * chunk // (32 * each), 1))
