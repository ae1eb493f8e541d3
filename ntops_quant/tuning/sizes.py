"""Arithmetic on sizes."""

# Elements that give each of some 128 SMs eight programs of 1024. Below, latency sets the pace.
FILLS_THE_GPU = 1 << 20


def cdiv(size: int, tile: int) -> int:
    return -(-size // tile)


def ceil_pow2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def even_splits(wanted: int, steps: int) -> int:
    """Give each split the four steps that fill its stages, and leave none without work."""
    return cdiv(steps, cdiv(steps, max(1, min(wanted, steps // 4, 16))))


def holds(height: int, mean: float, deviations: float = 2) -> bool:
    """Say whether one tile mostly holds an expert's rows, whose count varies by `sqrt(mean)`."""
    return int(mean + deviations * mean**0.5) <= height
