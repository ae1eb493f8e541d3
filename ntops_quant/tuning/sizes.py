"""Arithmetic on sizes."""


def cdiv(size: int, tile: int) -> int:
    return -(-size // tile)


def ceil_pow2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def even_splits(wanted: int, steps: int) -> int:
    """Give each split at least four steps, and leave none without work."""
    return cdiv(steps, cdiv(steps, max(1, min(wanted, steps // 4, 16))))
