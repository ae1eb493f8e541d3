"""The operators in plain Torch. They define the results, and share no code with the kernels.

They check no arguments, and are far too slow for serving.
"""

from ntops_quant.reference.fp8_block_gemm import fp8_block_gemm
from ntops_quant.reference.mla_rope_cache import mla_rope_cache
from ntops_quant.reference.mxfp4_grouped_gemm import mxfp4_grouped_gemm
from ntops_quant.reference.rms_norm_gated import rms_norm_gated

__all__ = ["fp8_block_gemm", "mla_rope_cache", "mxfp4_grouped_gemm", "rms_norm_gated"]
