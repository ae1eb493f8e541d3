"""Arithmetic on sizes."""


def cdiv(size: int, tile: int) -> int:
    return -(-size // tile)


def ceil_pow2(size: int) -> int:
    return 1 << (size - 1).bit_length()
