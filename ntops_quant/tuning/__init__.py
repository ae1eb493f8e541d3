"""Tile rules: sizes and a device in, a frozen configuration out. Nothing is timed at call time."""

from ntops_quant.tuning.block_scaled import (
    SPLIT_SUM,
    WIDEN,
    Fp8Tiles,
    casts_inside,
    for_16_bits,
    fp8_block_gemm,
)
from ntops_quant.tuning.block_scaled_experts import INVARIANT_ROWS, fp8_experts
from ntops_quant.tuning.casts import (
    FEW_MAXIMA,
    CastTiles,
    block_cast,
    cast,
    search,
    silu_cast,
    tensor_cast,
)
from ntops_quant.tuning.norm import NormTiles, rms_norm_gated
from ntops_quant.tuning.rope import RopeTiles, mla_rope_cache
from ntops_quant.tuning.routes import (
    FEW_ROUTES,
    GATED_SUM,
    ONE_PASS_ROUTES,
    SORT_CHUNK,
    SortTiles,
    SumTiles,
    sort_routes,
    sorts_in_one_pass,
    sum_routes,
)
from ntops_quant.tuning.weight_only import (
    PackedTiles,
    decodes_to_fp8,
    mxfp4_grouped_gemm,
    packed_fp8,
    packed_linear,
)
