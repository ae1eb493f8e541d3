"""Tiles of RoPE with the cache write."""

from typing import NamedTuple

from ntops_quant.tuning.sizes import ceil_pow2


class RopeTiles(NamedTuple):
    block_heads: int
    warps: int


def mla_rope_cache(heads: int) -> RopeTiles:
    """With 32 heads of 64, each thread rotates 16 values: two loads of 16 bytes."""
    return RopeTiles(min(ceil_pow2(heads), 32), warps=4)
