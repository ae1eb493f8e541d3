"""Operators for quantized LLM inference, written in NineToothed."""

from ntops_quant.torch.fp8_block_gemm import fp8_block_gemm
from ntops_quant.torch.mla_rope_cache import mla_rope_cache
from ntops_quant.torch.mxfp4_grouped_gemm import mxfp4_grouped_gemm
from ntops_quant.torch.mxfp4_weight import Mxfp4Weight, pack_mxfp4_weight, unpack_mxfp4_weight
from ntops_quant.torch.rms_norm_gated import rms_norm_gated

__all__ = [
    "Mxfp4Weight",
    "fp8_block_gemm",
    "mla_rope_cache",
    "mxfp4_grouped_gemm",
    "pack_mxfp4_weight",
    "rms_norm_gated",
    "unpack_mxfp4_weight",
]
