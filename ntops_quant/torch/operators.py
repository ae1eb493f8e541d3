"""The public form of each wrapper, with its launch plans and its `torch.library` op."""

from ntops_quant.runtime import public
from ntops_quant.torch import e5m6, fp8_quant, int4, mxfp4
from ntops_quant.torch import fake_quant as fake
from ntops_quant.torch import fp8_block_gemm as block_gemm
from ntops_quant.torch import fp8_dequant as dequant
from ntops_quant.torch import fp8_linear as linear
from ntops_quant.torch import mla_rope_cache as rope
from ntops_quant.torch import mxfp4_grouped_gemm as grouped_gemm
from ntops_quant.torch import mxfp4_moe as moe
from ntops_quant.torch import rms_norm_gated as norm

mxfp4_grouped_gemm = public(grouped_gemm.mxfp4_grouped_gemm)
mxfp4_moe = public(moe.mxfp4_moe)
fp8_block_gemm = public(block_gemm.fp8_block_gemm)
fp8_linear = public(linear.fp8_linear)
rms_norm_gated = public(norm.rms_norm_gated)
rms_norm_gated_fp8 = public(norm.rms_norm_gated_fp8)
mla_rope_cache = public(rope.mla_rope_cache, writes=("q_pe", "k_pe", "kv_cache"))

fp8_quant_per_tensor = public(fp8_quant.fp8_quant_per_tensor)
fp8_quant_per_token = public(fp8_quant.fp8_quant_per_token)
fp8_quant_per_group = public(fp8_quant.fp8_quant_per_group)
fp8_quant_per_block = public(fp8_quant.fp8_quant_per_block)
silu_mul_fp8 = public(fp8_quant.silu_mul_fp8)
fp8_dequant = public(dequant.fp8_dequant)
e5m6_encode = public(e5m6.e5m6_encode)
e5m6_decode = public(e5m6.e5m6_decode)
mxfp4_quant = public(mxfp4.mxfp4_quant)
mxfp4_dequant = public(mxfp4.mxfp4_dequant)
int4_quant = public(int4.int4_quant)
int4_dequant = public(int4.int4_dequant)

_fake_quant_backward = public(fake.fake_quant_backward)
fake_quant = public(fake.fake_quant, backward=_fake_quant_backward)
fake_quant_fp8 = public(fake.fake_quant_fp8, backward=_fake_quant_backward)
