"""Operators for quantized LLM inference, written in NineToothed."""

from ntops_quant import migrations
from ntops_quant.formats.fp8.weight import Fp8Weight, pack_fp8_weight
from ntops_quant.formats.int4.weight import Int4Weight, pack_int4_weight, unpack_int4_weight
from ntops_quant.formats.mxfp4.weight import Mxfp4Weight, pack_mxfp4_weight, unpack_mxfp4_weight
from ntops_quant.formats.nvfp4.weight import Nvfp4Weight, pack_nvfp4_weight, unpack_nvfp4_weight
from ntops_quant.formats.weight import PackedWeight
from ntops_quant.runtime import warm_up
from ntops_quant.torch.e5m6 import e5m6_decode, e5m6_encode
from ntops_quant.torch.fake_quant import fake_quant, fake_quant_fp8
from ntops_quant.torch.fp8_dequant import fp8_dequant
from ntops_quant.torch.fp8_gemm import fp8_block_gemm, fp8_grouped_gemm, fp8_linear, fp8_moe
from ntops_quant.torch.fp8_quant import (
    fp8_quant_per_block,
    fp8_quant_per_group,
    fp8_quant_per_tensor,
    fp8_quant_per_token,
    silu_mul_fp8,
)
from ntops_quant.torch.generic import grouped_gemm, linear, moe
from ntops_quant.torch.int4 import int4_dequant, int4_quant
from ntops_quant.torch.int4_gemm import int4_grouped_gemm, int4_linear, int4_moe
from ntops_quant.torch.mla_rope_cache import mla_rope_cache
from ntops_quant.torch.mxfp4 import mxfp4_dequant, mxfp4_quant
from ntops_quant.torch.mxfp4_gemm import mxfp4_grouped_gemm, mxfp4_moe
from ntops_quant.torch.nvfp4 import nvfp4_dequant, nvfp4_quant
from ntops_quant.torch.rms_norm_gated import rms_norm_gated, rms_norm_gated_fp8

migrations.keep_stored_names()

__all__ = [
    "Fp8Weight",
    "Int4Weight",
    "Mxfp4Weight",
    "Nvfp4Weight",
    "PackedWeight",
    "e5m6_decode",
    "e5m6_encode",
    "fake_quant",
    "fake_quant_fp8",
    "fp8_block_gemm",
    "fp8_dequant",
    "fp8_grouped_gemm",
    "fp8_linear",
    "fp8_moe",
    "fp8_quant_per_block",
    "fp8_quant_per_group",
    "fp8_quant_per_tensor",
    "fp8_quant_per_token",
    "grouped_gemm",
    "int4_dequant",
    "int4_grouped_gemm",
    "int4_linear",
    "int4_moe",
    "int4_quant",
    "linear",
    "mla_rope_cache",
    "moe",
    "mxfp4_dequant",
    "mxfp4_grouped_gemm",
    "mxfp4_moe",
    "mxfp4_quant",
    "nvfp4_dequant",
    "nvfp4_quant",
    "pack_fp8_weight",
    "pack_int4_weight",
    "pack_mxfp4_weight",
    "pack_nvfp4_weight",
    "rms_norm_gated",
    "rms_norm_gated_fp8",
    "silu_mul_fp8",
    "unpack_int4_weight",
    "unpack_mxfp4_weight",
    "unpack_nvfp4_weight",
    "warm_up",
]
