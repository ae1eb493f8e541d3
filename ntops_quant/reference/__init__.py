"""The operators in plain Torch. They define the results, and share no code with the kernels.

They check no arguments, keep all scales row-major in fp32, and are too slow for serving.
"""

from ntops_quant.reference import weights
from ntops_quant.reference.e5m6 import e5m6_decode, e5m6_encode
from ntops_quant.reference.fake_quant import fake_quant, fake_quant_fp8
from ntops_quant.reference.fp8_quant import (
    fp8_dequant,
    fp8_quant_per_block,
    fp8_quant_per_group,
    fp8_quant_per_tensor,
    fp8_quant_per_token,
    silu_mul_fp8,
)
from ntops_quant.reference.generic import grouped_gemm, linear, moe
from ntops_quant.reference.int4 import int4_dequant, int4_quant
from ntops_quant.reference.mla_rope_cache import mla_rope_cache
from ntops_quant.reference.mxfp4 import mxfp4_dequant, mxfp4_quant
from ntops_quant.reference.named import (
    fp8_block_gemm,
    fp8_grouped_gemm,
    fp8_linear,
    fp8_moe,
    int4_grouped_gemm,
    int4_linear,
    int4_moe,
    mxfp4_grouped_gemm,
    mxfp4_moe,
)
from ntops_quant.reference.nvfp4 import nvfp4_dequant, nvfp4_quant
from ntops_quant.reference.rms_norm_gated import rms_norm_gated, rms_norm_gated_fp8

__all__ = sorted(name for name, value in vars().items() if callable(value))
