"""Describes a model's layers in its `quantization_config`, and says who can load the result."""

import re
from typing import Any

import torch
import transformers
from transformers.utils.quantization_config import QuantizationConfigMixin

from ntops_quant import nn
from ntops_quant.integrations.transformers import grouped, keys, layers, saving_int4, stored

METHOD = "ntops_quant"

# vLLM runs each of these sets as one layer, in one format.
_FUSED = (
    {"q_proj", "k_proj", "v_proj"},
    {"gate_proj", "up_proj"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
)


class Config(QuantizationConfigMixin):
    """For a model that none of transformers' formats can hold."""

    def __init__(self, **settings: Any) -> None:
        self.__dict__.update(settings, quant_method=METHOD)


class CompressedConfig(Config):
    """compressed-tensors' configuration. transformers' class for it needs that library."""

    def __init__(self, **settings: Any) -> None:
        self.__dict__.update(settings, quant_method="compressed-tensors")


def as_dict(config: Any) -> dict[str, Any]:
    return dict(config or {})  # Unlike `to_dict`, this keeps the loading options.


def declared_block(declared: dict[str, Any], name: str) -> Any:
    """Return the block that a configuration gives a layer, or None."""
    if own := _own_setting(declared, name):
        return own["block"]

    groups = (declared.get("config_groups") or {}).values()
    blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]

    if not (block := declared.get("weight_block_size") or next(filter(None, blocks), None)):
        return None

    pair = isinstance(block, list | tuple) and len(block) == 2

    if not (pair and all(re.fullmatch(r"(-1|[1-9]\d*)(\.0)?", str(size)) for size in block)):
        raise ValueError(f"`weight_block_size` must be two sizes, as [128, 128]; got {block!r}.")

    return [int(float(size)) for size in block]


def declared_pow2(declared: dict[str, Any], name: str, scale: torch.Tensor) -> bool:
    """Say whether a layer's inputs get power-of-two scales, where its weight has `scale`."""
    if own := _own_setting(declared, name):
        return own["pow2_scale"]

    return _takes_pow2(str(declared.get("scale_fmt")).lower() == "ue8m0", scale)


def _own_setting(declared: dict[str, Any], name: str) -> Any:
    return declared.get("layers", {}).get(name) if declared.get("quant_method") == METHOD else None


def _takes_pow2(ue8m0: bool, scale: torch.Tensor) -> bool:
    """Others' configurations have one `scale_fmt` for inputs and weights, so the tensor decides."""
    return scale.itemsize == 1 or (ue8m0 and (scale.is_meta or stored.are_powers_of_two(scale)))


def describe(model: Any) -> tuple[Any, str | None]:
    """Return the configuration for the layers that a model has now, and any warning about it."""
    ours = {name: m for name, m in model.named_modules() if isinstance(m, layers.QUANTIZED)}
    fp8 = {name: m for name, m in ours.items() if isinstance(m, layers.FP8)}

    if not ours:
        return None, None

    if reason := _unusual(model, ours):
        settings = {
            stored_name: {"block": list(m.block), "pow2_scale": m.pow2_scale}
            for name, m in fp8.items()
            if tuple(m.block) != (128, 128) or m.pow2_scale or _tensors(m)[1].itemsize == 1
            for stored_name in _stored_names(model, name)
        }

        return Config(layers=settings), (
            f"Only `{__package__}.from_pretrained` can load this checkpoint, and neither"
            f" transformers alone nor vLLM: {reason}."
        )

    # A base model shares its configuration with the model that puts a head on it.
    plain = _plain(model) + (["lm_head"] if model.base_model is model else [])
    names = list(dict.fromkeys(plain + keys.saved_names(model, plain)))

    if isinstance(next(iter(ours.values())), layers.INT4):
        compressed = CompressedConfig(**saving_int4.settings(model, ours, names))

        return compressed, _split(ours, plain) or saving_int4.warning(ours)

    if not fp8:
        return transformers.Mxfp4Config(modules_to_not_convert=names), None

    first = next(iter(fp8.values()))
    config = transformers.FineGrainedFP8Config(
        activation_scheme="static" if _is_static(first) else "dynamic",
        weight_block_size=None if first.block == (-1, -1) else first.block,
        modules_to_not_convert=names,
        scale_fmt="ue8m0" if first.pow2_scale else "float",
    )

    return config, _ragged(fp8) or _split(fp8, plain)


def _tensors(module: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return an FP8 layer's codes and scales, of which the down projection's stand for experts."""
    name = "down_proj" if isinstance(module, nn.Fp8Experts) else "weight"

    return getattr(module, name), getattr(module, f"{name}_scale_inv")


def _is_static(module: Any) -> bool:
    return getattr(module, "activation_scale", None) is not None


def _stored_names(model: Any, name: str) -> list[str]:
    path = name.rpartition(".")[0]

    if isinstance(parent := model.get_submodule(path), grouped.GroupedExperts):
        return [f"{path}.{projection}" for projection in parent.projections]

    return [name]


def _unusual(model: Any, ours: dict[str, Any]) -> str | None:
    """Say why none of transformers' formats can describe these layers."""
    forms = {_form(module): name for name, module in reversed(ours.items())}
    experts = {name: m for name, m in model.named_modules() if name.endswith(".experts")}

    if len(forms) > 1:
        return "`{}` and `{}` are quantized in different ways".format(*forms.values())

    if not saving_int4.is_uniform(ours):
        return "its INT4 layers differ in their groups or in having zero points"

    for name, module in ours.items():
        kind = getattr(module, "replaced_class", "Linear")

        if isinstance(module, nn.Mxfp4Linear):
            return f"`{name}` is a linear layer in MXFP4"

        if isinstance(module, nn.Mxfp4Experts) and module.activation != "swigluoai":
            return f"`{name}` has MXFP4 experts that are not gpt-oss's"

        if isinstance(module, torch.nn.Linear) and kind not in ("Linear", "FP8Linear"):
            return f"`{name}` stands for a `{kind}`"

        if isinstance(module, layers.FP8):
            codes, scale = _tensors(module)

            if codes.dtype != torch.float8_e4m3fn:
                return f"`{name}` holds {codes.dtype}"

            if -1 in module.block and module.block != (-1, -1):
                return f"`{name}` has blocks of {module.block}"

            if module.pow2_scale != _takes_pow2(module.pow2_scale, scale):
                return f"`{name}` has power-of-two scales for only one of its weight and its inputs"

    for name, module in experts.items():
        plain = {
            type(part) is torch.nn.Linear for part in module.modules() if hasattr(part, "weight")
        }

        if len(plain) > 1 or (layers.is_gpt_oss_experts(module) and ("experts",) in forms):
            return f"`{name}` has plain experts beside quantized ones"

    return None


def _form(module: Any) -> tuple[Any, ...]:
    if isinstance(module, layers.FP8):
        return tuple(module.block), module.pow2_scale, _is_static(module)

    if isinstance(module, layers.INT4):
        return ("int4",)

    return ("experts",) if isinstance(module, nn.Mxfp4Experts) else ("linear",)


def _plain(model: Any) -> list[str]:
    """Return the modules that a loader might take for quantized."""
    names = []

    for name, module in model.named_modules():
        # A name also excludes all that is below it.
        if name.endswith(".experts") or not module._modules:
            sizes = {tensor.itemsize for tensor in module.parameters() if tensor.ndim > 1}

            if (
                sizes
                and 1 not in sizes
                and not any(isinstance(m, layers.QUANTIZED) for m in module.modules())
            ):
                names.append(name)

    return names


def _ragged(fp8: dict[str, Any]) -> str | None:
    for name, layer in fp8.items():
        shape = tuple(_tensors(layer)[0].shape[-2:])

        if any(length % size for length, size in zip(shape, layer.block, strict=True)):
            return (
                f"transformers alone may misread this checkpoint, and vLLM may refuse it: `{name}`"
                f" has the shape {shape}, which blocks of {layer.block} do not"
                f" divide. `{__package__}.from_pretrained` loads it."
            )

    return None


def _split(ours: dict[str, Any], plain: list[str]) -> str | None:
    for name in plain:
        parent, _, last = name.rpartition(".")
        siblings = (f"{parent}.{part}" for parts in _FUSED if last in parts for part in parts)

        if other := next((sibling for sibling in siblings if sibling in ours), None):
            return f"vLLM cannot load this checkpoint: it fuses the plain `{name}` with `{other}`."

    return None
