"""Once a model has loaded, logs each kind of quantized layer that no operator has looked at."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader import utils as loading

from ntops_quant.integrations.vllm import layers

_STOCK = loading.finalize_model_weights


def install() -> None:
    loading.finalize_model_weights = _finalize


def _finalize(model: torch.nn.Module, *arguments: Any, **options: Any) -> None:
    for layer in model.modules():
        method = vars(layer).get("quant_method")
        name = type(vars(layer).get("scheme") or method).__name__
        plain = "Unquantized" in name or isinstance(method, BaseKVCacheMethod)

        if isinstance(method, QuantizeMethodBase) and not plain and layer not in layers.accounted:
            reason = f"none of the chosen operators takes this form of {name}"
            layers.leaves(f"quantized {type(layer).__name__} layers", reason)

    _STOCK(model, *arguments, **options)
