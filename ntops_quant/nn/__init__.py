"""The layers as modules, for inference. Each `state_dict` has a checkpoint's names and layout."""

from ntops_quant import migrations
from ntops_quant.nn.base import QuantizedExperts, QuantizedLinear
from ntops_quant.nn.fp8 import Fp8Experts, Fp8Linear
from ntops_quant.nn.int4 import Int4Experts, Int4Linear
from ntops_quant.nn.mxfp4 import Mxfp4Experts, Mxfp4Linear
from ntops_quant.nn.norm import RMSNormGated
from ntops_quant.nn.nvfp4 import Nvfp4Experts, Nvfp4Linear

migrations.keep_layer_hooks()

__all__ = [
    "Fp8Experts",
    "Fp8Linear",
    "Int4Experts",
    "Int4Linear",
    "Mxfp4Experts",
    "Mxfp4Linear",
    "Nvfp4Experts",
    "Nvfp4Linear",
    "QuantizedExperts",
    "QuantizedLinear",
    "RMSNormGated",
]
