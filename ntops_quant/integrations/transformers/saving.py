"""Describes a model's layers in its `quantization_config`, and says who can load the result."""

from typing import Any

import torch
import transformers
from transformers.utils.quantization_config import QuantizationConfigMixin

from ntops_quant import nn
from ntops_quant.integrations.transformers import keys, layers

METHOD = "ntops_quant"

_USUAL = {"block": [128, 128], "pow2_scale": False}

# vLLM runs each of these sets as one layer, in one format.
_FUSED = (
    {"q_proj", "k_proj", "v_proj"},
    {"gate_proj", "up_proj"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
)


class Config(QuantizationConfigMixin):
    """For a model that neither transformers' FP8 format nor its MXFP4 format can hold."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings, quant_method=METHOD)


def as_dict(config: Any) -> dict[str, Any]:
    return dict(config or {})  # Unlike `to_dict`, this keeps the loading options.


def declared_setting(declared: dict[str, Any], name: str) -> tuple[Any, bool]:
    """Return the block that a configuration gives a layer, and whether it says powers of two."""
    if own := declared.get("layers", {}).get(name):
        return own["block"], own["pow2_scale"]

    groups = (declared.get("config_groups") or {}).values()
    blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
    block = declared.get("weight_block_size") or next(filter(None, blocks), None)

    return block, str(declared.get("scale_fmt")).lower() == "ue8m0"


def describe(model: Any) -> tuple[Any, str | None]:
    """Return the configuration for the layers that a model has now, and any warning about it."""
    ours = {name: m for name, m in model.named_modules() if isinstance(m, layers.QUANTIZED)}
    fp8 = {name: m for name, m in ours.items() if isinstance(m, nn.Fp8Linear)}

    if not ours:
        return None, None

    if reason := _unusual(model, ours):
        settings = {n: {"block": list(m.block), "pow2_scale": m.pow2_scale} for n, m in fp8.items()}

        return Config(layers={n: s for n, s in settings.items() if s != _USUAL}), (
            f"Only `{__package__}.from_pretrained` can load this checkpoint, and neither"
            f" transformers alone nor vLLM: {reason}."
        )

    plain = _plain(model)
    names = list(dict.fromkeys(plain + keys.saved_names(model, plain)))

    if not fp8:
        return transformers.Mxfp4Config(modules_to_not_convert=names), None

    first = next(iter(fp8.values()))
    config = transformers.FineGrainedFP8Config(
        activation_scheme="dynamic" if first.activation_scale is None else "static",
        weight_block_size=None if first.block == (-1, -1) else first.block,  # type: ignore[arg-type]
        modules_to_not_convert=names,
        scale_fmt="ue8m0" if first.pow2_scale else "float",
    )

    return config, _ragged(fp8) or _split(fp8, plain)


def _unusual(model: Any, ours: dict[str, Any]) -> str | None:
    """Say why neither of transformers' formats can describe these layers."""
    forms = {_form(module): name for name, module in reversed(ours.items())}
    experts = {name: m for name, m in model.named_modules() if name.endswith(".experts")}

    if len(forms) > 1:
        return "`{}` and `{}` are quantized in different ways".format(*forms.values())

    for name, module in ours.items():
        kind = getattr(module, "replaced_class", "Linear")

        if isinstance(module, nn.Mxfp4Linear):
            return f"`{name}` is a linear layer in MXFP4"

        if isinstance(module, nn.Fp8Linear):
            if kind not in ("Linear", "FP8Linear"):
                return f"`{name}` stands for a `{kind}`"

            if module.weight.dtype != torch.float8_e4m3fn:
                return f"`{name}` holds {module.weight.dtype}"

            if -1 in module.block and module.block != (-1, -1):
                return f"`{name}` has blocks of {module.block}"

    for name, module in experts.items():
        plain = {
            type(part) is torch.nn.Linear for part in module.modules() if hasattr(part, "weight")
        }

        if len(plain) > 1 or (layers.is_gpt_oss_experts(module) and ("experts",) in forms):
            return f"`{name}` has plain experts beside quantized ones"

    return None


def _form(module: Any) -> tuple[Any, ...]:
    if isinstance(module, nn.Fp8Linear):
        return tuple(module.block), module.pow2_scale, module.activation_scale is None

    return ("experts",) if isinstance(module, nn.Mxfp4Experts) else ("linear",)


def _plain(model: Any) -> list[str]:
    """Return the modules that a loader might take for quantized."""
    names = []

    for name, module in model.named_modules():
        # A name also excludes all that is below it.
        if name.endswith(".experts") or not module._modules:
            sizes = {tensor.itemsize for tensor in module.parameters() if tensor.ndim > 1}

            if sizes and 1 not in sizes and not isinstance(module, layers.QUANTIZED):
                names.append(name)

    return names


def _ragged(fp8: dict[str, nn.Fp8Linear]) -> str | None:
    for name, layer in fp8.items():
        if any(length % size for length, size in zip(layer.weight.shape, layer.block, strict=True)):
            return (
                f"transformers alone may misread this checkpoint, and vLLM may refuse it: `{name}`"
                f" has the shape {tuple(layer.weight.shape)}, which blocks of {layer.block} do not"
                f" divide. `{__package__}.from_pretrained` loads it."
            )

    return None


def _split(fp8: dict[str, nn.Fp8Linear], plain: list[str]) -> str | None:
    for name in plain:
        parent, _, last = name.rpartition(".")
        siblings = (f"{parent}.{part}" for parts in _FUSED if last in parts for part in parts)

        if other := next((sibling for sibling in siblings if sibling in fp8), None):
            return f"vLLM cannot load this checkpoint: it fuses the plain `{name}` with `{other}`."

    return None
