"""Describes a model's layers in a `quantization_config` that others read rightly or refuse."""

import copy
import dataclasses
from typing import Any, NamedTuple

import torch
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from ntops_quant.formats.config import METHOD
from ntops_quant.formats.registry import FORMATS
from ntops_quant.integrations.transformers import experts, grouped, keys, layers, rules

# transformers skips a method that it does not know, and takes codes for weights or leaves them
# random. But it stops at a `transformers_weights` that names no file, and shows the value.
GUARD = {"transformers_weights": f"load this checkpoint with {__package__}.from_pretrained"}


class Config(QuantizationConfigMixin):
    """Any method's settings. transformers' own classes drop keys, or need other libraries."""

    def __init__(self, **settings: Any) -> None:
        self.__dict__.update({"quant_method": METHOD} | settings)


class Saved(NamedTuple):
    config: dict[str, Any]
    warning: str | None = None
    guarded: bool = False  # Whether transformers alone must be kept from loading it.
    as_loaded: bool = False  # Whether the layers' tensors get their first checkpoint's keys.


def as_dict(config: Any) -> dict[str, Any]:
    return dict(config or {})  # Unlike `to_dict`, this keeps the loading options.


def unguarded(config: Any) -> Any:
    if vars(config).get("transformers_weights") == GUARD["transformers_weights"]:
        del config.transformers_weights

    return config


def foreign_method(model: Any) -> str | None:
    """Return the method of a model whose quantized layers `convert` does not take over."""
    config = getattr(model.config, "quantization_config", None)
    method = as_dict(config).get("quant_method")

    if isinstance(config, Config) or method in (None, METHOD, *FORMATS):
        return None

    return getattr(method, "value", method)


def origin_of(model: Any) -> Any:
    """Return the `accounting.Origin` of a model that was loaded with our layers, or None."""
    return getattr(getattr(model, "hf_quantizer", None), "origin", None)


def specs(model: Any) -> dict[str, Any]:
    return {name: _layer(module).spec for name, module in layers.ours(model).items()}


def declare(model: Any, saved: Saved) -> Config:
    """Put a description in the model's configuration: in a copy, since models may share one."""
    shared, own = model.config, copy.copy(model.config)
    own.quantization_config = Config(**saved.config)

    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own

    return own.quantization_config


def describe(model: Any, renames: bool = True) -> Saved:
    """Describe the layers that a model has now: as they were loaded, or as their format does."""
    modules, origin = layers.ours(model), origin_of(model)
    ours = {name: _layer(module) for name, module in modules.items()}
    now = {name: layer.spec for name, layer in ours.items()}
    method = str(origin.config.get("quant_method") or METHOD).strip().lower() if origin else METHOD

    if origin and renames and origin.specs == now and method != METHOD:
        saved = Saved(origin.config | {"quant_method": method}, as_loaded=True)
    elif isinstance(described := _by_format(model, modules, ours, origin), str):
        settings = {name: dataclasses.asdict(spec) for name, spec in now.items()}
        warning = f"Only `{__package__}` can load this checkpoint: {described}."

        return Saved({"quant_method": METHOD, "layers": settings}, warning, guarded=True)
    else:
        saved = described

    pairs = ((FORMATS[m.spec.format], weight) for m in ours.values() for weight in m.children())
    known = saved.config["quant_method"] in AUTO_QUANTIZER_MAPPING

    return saved._replace(guarded=not known or any(fmt.misleads(weight) for fmt, weight in pairs))


def _layer(module: Any) -> Any:
    """Return a module's `QuantizedLayer`, on the meta device if it is offloaded."""
    module = module.packed() if isinstance(module, layers.Unpacked) else module

    return module.layer if isinstance(module, grouped.GroupedExperts) else module


def _by_format(model: Any, modules: dict[str, Any], ours: dict[str, Any], origin: Any) -> Any:
    """Return a description that other engines know, or why there is none."""
    forms = {m.spec.but(block=None, zero_points=False): name for name, m in reversed(ours.items())}
    spec, kept = next(iter(ours.values())).spec, origin.kept if origin else {}
    fmt, stored_name, weights = FORMATS[spec.format], keys.saved_name(model), dict[str, Any]()

    if len(forms) > 1:
        return "`{}` and `{}` are quantized in different ways".format(*forms.values())

    if key := next((key for key, tensor in kept.items() if _is_codes(tensor)), None):
        return f"`{key}` is kept in the layout that it was loaded in"

    for name, layer in ours.items():
        kind = getattr(modules[name], "replaced_class", "Linear")
        parts = getattr(getattr(modules[name], "recipe", modules[name]), "parts", None)

        if isinstance(layer, torch.nn.Linear) and kind not in ("Linear", "FP8Linear"):
            return f"`{name}` stands for a `{kind}`"

        as_gpt_oss = fmt.stacks_experts and getattr(layer, "activation", None) == "swigluoai"

        if not (isinstance(layer, torch.nn.Linear) or parts or as_gpt_oss):
            return f"`{name}` has stacked experts"

        ends = [f".0.{part}" for part in parts[-2:]] if parts else ["", ""]
        weights |= {
            stored_name(name) + end: w for end, w in zip(ends, layer.children(), strict=False)
        }

    plain = _plain(model)

    for name, module in model.named_modules():
        looped = isinstance(module, experts.LoopedExperts) and name not in plain
        stacked = experts.is_gpt_oss(module) and fmt.stacks_experts

        if stacked or (looped and any(other.startswith(f"{name}.") for other in plain)):
            return f"`{name}` has plain experts beside quantized ones"

    # A base model may get a head, and the kept weights are plain.
    more = [key.rpartition(".")[0] for key, tensor in kept.items() if tensor.ndim > 1]
    more += ["lm_head"] * (model.base_model is model)
    names = list(dict.fromkeys([*plain, *map(stored_name, plain), *more]))

    if not (described := fmt.describe(spec, weights, names)):
        return f"no other method has its {spec.format.upper()} layers"

    earlier = as_dict(getattr(model.config, "quantization_config", None))
    offloaded = any(isinstance(module, layers.Unpacked) for module in modules.values())
    theirs = not offloaded and any(map(_is_codes, model.parameters()))

    if theirs and earlier.get("quant_method") != described.config["quant_method"]:
        return "it also has quantized layers of transformers'"

    refusal = _split(ours, plain) or described.warning
    settings = earlier | (origin.config if origin else {})
    cache = {key: value for key, value in settings.items() if key.startswith("kv_cache")}

    return Saved(
        described.config | cache, refusal and f"vLLM may refuse this checkpoint: {refusal}."
    )


def _is_codes(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and (tensor.itemsize == 1 or tensor.dtype == torch.int32)


def _plain(model: Any) -> list[str]:
    """Return the modules that a loader might take for quantized."""
    names = []

    for name, module in model.named_modules():
        # A name also excludes all that is below it.
        if name.endswith(".experts") or not module._modules:
            matrices = [tensor for tensor in module.parameters() if tensor.ndim > 1]

            if matrices and not any(map(_is_codes, matrices)) and not layers.ours(module):
                names.append(name)

    return names


def _split(ours: dict[str, Any], plain: list[str]) -> str | None:
    for name in plain:
        if other := next((other for other in rules.fused_with(name) if other in ours), None):
            return f"it fuses the plain `{name}` with `{other}`"

    return None
