"""Moves a transformers model onto `ntops_quant.nn`: `convert` a loaded one, or load it here.

Importing this registers the quantization method "ntops_quant" with transformers.
"""

from ntops_quant.integrations.transformers.conversion import convert, explain
from ntops_quant.integrations.transformers.loading import from_pretrained

__all__ = ["convert", "explain", "from_pretrained"]
