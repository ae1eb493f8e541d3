"""Functions of vLLM and Torch, with their names, argument order and defaults, on our kernels."""

from ntops_quant.dropin.torch_ops import scaled_grouped_mm, scaled_mm
from ntops_quant.dropin.vllm_ops import (
    concat_and_cache_mla_rope_fused,
    per_token_group_quant_fp8,
    rmsnorm_fn,
    scaled_fp8_quant,
    w8a8_triton_block_scaled_mm,
)
from ntops_quant.nn import RMSNormGated

__all__ = [
    "RMSNormGated",
    "concat_and_cache_mla_rope_fused",
    "per_token_group_quant_fp8",
    "rmsnorm_fn",
    "scaled_fp8_quant",
    "scaled_grouped_mm",
    "scaled_mm",
    "w8a8_triton_block_scaled_mm",
]
