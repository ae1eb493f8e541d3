"""Moves a transformers model onto `ntops_quant.nn`: `convert` a loaded one, or load it here."""

import fnmatch
import logging
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.quantizers import HfQuantizer, auto
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import ntops_quant
from ntops_quant import nn

__all__ = ["convert", "from_pretrained"]

_LOGGER = logging.getLogger("ntops_quant")
_PROJECTIONS = ("gate_up_proj", "down_proj")

# For each gated norm, whether it normalises before it gates.
_NORMS = {"Qwen3NextRMSNormGated": True, "Mamba2RMSNormGated": False, "MambaRMSNormGated": False}


def from_pretrained(name: Any, *, quantize: str | None = None, **options: Any) -> Any:
    """Load a causal language model and `convert` it. `options` go to transformers.

    FP8 and MXFP4 checkpoints stay as they are stored, where transformers alone might dequantize
    or swizzle them. Another thread must not load a model meanwhile.
    """
    _check_format(quantize)

    with mock.patch.dict(auto.AUTO_QUANTIZER_MAPPING, fp8=_Fp8Loader, mxfp4=_Mxfp4Loader):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)

    return convert(model, quantize=quantize)


@torch.no_grad()
def convert(model: Any, *, quantize: str | None = None, skip: Sequence[str] = ("lm_head",)) -> Any:
    """Replace the gated norms and FP8 linear layers of `model` in place, and return it.

    Args:
        quantize: "fp8" or "mxfp4" also quantizes each plain `nn.Linear`, and "mxfp4" gpt-oss's
            plain experts. A layer that the format does not fit is left, with a warning.
        skip: Shell patterns for modules not to quantize. Each matches a name's last parts.
    """
    _check_format(quantize)
    patterns, found = [skip] if isinstance(skip, str) else skip, {}

    # The model changes only once every layer is ready.
    for name, module in model.named_modules():
        skipped = any(fnmatch.fnmatchcase(f".{name}", f"*.{pattern}") for pattern in patterns)

        if name and (new := _replacement(name, module, None if skipped else quantize)) is not None:
            found[name] = new.train(module.training)

    for name, module in found.items():
        model.set_submodule(name, module)

    if quantize == "fp8" and found and isinstance(model, transformers.PreTrainedModel):
        _declare_fp8(model)

    _LOGGER.info("ntops_quant serves %d modules: %s", len(found), ", ".join(found))

    return model


def _check_format(quantize: str | None) -> None:
    if quantize not in (None, "fp8", "mxfp4"):
        raise ValueError(f"`quantize` must be None, 'fp8' or 'mxfp4'; got {quantize!r}.")


def _replacement(name: str, module: Any, quantize: str | None) -> torch.nn.Module | None:
    kind = type(module).__name__

    if kind in _NORMS:
        return _norm(module, _NORMS[kind])

    if kind == "FP8Linear" and module.weight.itemsize == 1:
        return _fp8_linear(_resident(name, module))

    if kind == "Mxfp4GptOssExperts":
        raise ValueError(
            f"`{name}` must hold the checkpoint's blocks; got weights that transformers has"
            f" swizzled. Load the model with `{__name__}.from_pretrained`."
        )

    if kind == "GptOssExperts" and quantize == "mxfp4":
        weights = (getattr(_quantizable(name, module), part).mT for part in _PROJECTIONS)

        return _experts(module, [ntops_quant.mxfp4_quant(w, scale_mode="even") for w in weights])

    if type(module) is not torch.nn.Linear or quantize is None:
        return None

    if quantize == "mxfp4" and module.in_features % 32:
        _LOGGER.warning(
            "%s stays as it is: its width %d is no multiple of 32", name, module.in_features
        )

        return None

    layer = nn.Fp8Linear if quantize == "fp8" else nn.Mxfp4Linear

    return layer.from_linear(_quantizable(name, module))


def _resident(name: str, module: Any) -> Any:
    if any(parameter.is_meta for parameter in module.parameters()):
        raise ValueError(f"`{name}` must have its weights in memory; got an offloaded layer.")

    return module


def _quantizable(name: str, module: Any) -> Any:
    if (dtype := next(module.parameters()).dtype) not in (torch.bfloat16, torch.float16):
        raise TypeError(f"`{name}` must be in bf16 or fp16, as its inputs will be; got {dtype}.")

    return _resident(name, module)


def _norm(module: Any, before_gate: bool) -> nn.RMSNormGated:
    size, group = len(module.weight), getattr(module, "group_size", None)
    activation = getattr(module, "activation", "silu")
    norm = nn.RMSNormGated(size, module.variance_epsilon, group, before_gate, activation=activation)
    norm.weight = module.weight

    return norm


def _fp8_linear(module: Any) -> nn.Fp8Linear:
    static = getattr(module, "activation_scale", None)
    height, width = module.block_size or (-1, -1)

    return nn.Fp8Linear(
        module.weight,
        module.weight_scale_inv,
        module.bias,
        block=(height, width),
        pow2_scale=module.weight_scale_inv.itemsize == 1,
        activation_scale=None if static is None else static.float(),
    )


def _experts(module: Any, checkpoints: list[tuple[torch.Tensor, torch.Tensor]]) -> nn.Mxfp4Experts:
    gate_up, down = (
        ntops_quant.pack_mxfp4_weight(blocks.view(*scales.shape, 16), scales)
        for blocks, scales in checkpoints
    )
    biases = module.gate_up_proj_bias, module.down_proj_bias

    return nn.Mxfp4Experts(gate_up, down, *biases, alpha=module.alpha, limit=module.limit)


def _declare_fp8(model: Any) -> None:
    """Make `save_pretrained` write an FP8 checkpoint, whose codes are not taken for weights."""
    if getattr(model.config, "quantization_config", None) is None:
        plain = [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) or name.endswith(".experts")
        ]
        config = transformers.FineGrainedFP8Config(modules_to_not_convert=plain)
        model.config.quantization_config = config


class _Fp8Loader(FineGrainedFP8HfQuantizer):
    def validate_environment(self, *arguments: Any, **options: Any) -> None:
        """Our layers need no FP8 hardware, so nothing is dequantized for the lack of it."""


class _Mxfp4Loader(HfQuantizer):
    """Gives gpt-oss's experts the checkpoint's tensors while they load, and then packs them."""

    is_trainable = False

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if not (self.pre_quantized and _plain_experts(model)):
            raise ValueError("An MXFP4 model must be a gpt-oss checkpoint; got another kind.")

        for module in _plain_experts(model).values():
            for part in _PROJECTIONS:
                experts, k, n = getattr(module, part).shape

                # The plain one stays without elements, since transformers initialises it by name.
                delattr(module, part)
                setattr(module, part, torch.empty(0))

                for suffix, last in (("blocks", (16,)), ("scales", ())):
                    data = torch.empty(experts, n, k // 32, *last, dtype=torch.uint8, device="meta")
                    setattr(module, f"{part}_{suffix}", torch.nn.Parameter(data, False))

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        # One layer at a time, so that only one is ever held twice.
        for name in list(_plain_experts(model)):
            module = _resident(name, model.get_submodule(name))
            stored = [
                (getattr(module, f"{part}_blocks").data, getattr(module, f"{part}_scales").data)
                for part in _PROJECTIONS
            ]
            model.set_submodule(name, _experts(module, stored))

        return model


def _plain_experts(model: Any) -> dict[str, Any]:
    modules = model.named_modules()

    return {name: module for name, module in modules if type(module).__name__ == "GptOssExperts"}
