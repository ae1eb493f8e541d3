"""The layers as modules, for inference. Each `state_dict` has a checkpoint's names and layout."""

from ntops_quant.nn.fp8 import Fp8Experts, Fp8Linear
from ntops_quant.nn.int4 import Int4Experts, Int4Linear
from ntops_quant.nn.mxfp4 import Mxfp4Experts, Mxfp4Linear

# Pickles name these two hooks by this module.
from ntops_quant.nn.mxfp4 import _from_stored_names as _from_stored_names
from ntops_quant.nn.mxfp4 import _to_stored_names as _to_stored_names
from ntops_quant.nn.norm import RMSNormGated

__all__ = [
    "Fp8Experts",
    "Fp8Linear",
    "Int4Experts",
    "Int4Linear",
    "Mxfp4Experts",
    "Mxfp4Linear",
    "RMSNormGated",
]
