"""Moves a transformers model onto `ntops_quant.nn`: `convert` a loaded one, or load it here.

Importing this registers the quantization method "ntops_quant" with transformers, and wraps
`save_pretrained` for the models that have our layers.
"""

from ntops_quant import migrations
from ntops_quant.integrations.transformers import describing, saving
from ntops_quant.integrations.transformers.conversion import convert, explain
from ntops_quant.integrations.transformers.loading import from_pretrained

migrations.keep_config_names(saving, describing.Config)

__all__ = ["convert", "explain", "from_pretrained"]
