"""Tiles of the block-scaled FP8 GEMM by expert."""

from ntops_quant.runtime import Target
from ntops_quant.tuning.block_scaled import Fp8Tiles, pipeline_tiles
from ntops_quant.tuning.sizes import cdiv


def fp8_experts(
    rows: int, experts: int, n: int, k: int, role: str, tma: bool, target: Target
) -> Fp8Tiles:
    """The tile's height follows the mean number of rows for an expert.

    For the `role` "gate_up", a tile has `block_n` of the gate rows and as many of the up rows.
    """
    per_expert = rows / experts
    height = 16 if per_expert <= 10 else 32 if per_expert <= 22 else 64

    if tma and per_expert > 22:
        return pipeline_tiles(
            64 if per_expert <= 48 else 128,
            128,
            1,
            1 if role == "gate_up" else cdiv(k, 128),
            band=1,
        )

    return Fp8Tiles(height, 64, 1, 4 if target.fp8_dot else 1, band=1, swap=True)
