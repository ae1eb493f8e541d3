"""Tiles of the gated norm."""

from typing import NamedTuple

from ntops_quant.tuning.sizes import ceil_pow2


class NormTiles(NamedTuple):
    block_rows: int
    chunk: int
    warps: int


def rms_norm_gated(group: int) -> NormTiles:
    """The rule ignores the number of rows, so that a row's sum has one order in every batch."""
    chunk = min(ceil_pow2(group), 16384)

    # A thread loads at least 8 values, 16 bytes, and keeps at most 32 of each tensor in registers.
    warps = 4 if chunk <= 1024 else 8 if chunk <= 8192 else 16

    return NormTiles(max(1, 1024 // chunk), chunk, warps)
