"""Loads a checkpoint through our quantizer, whatever its configuration calls the format."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import find_adapter_config_file

from ntops_quant.integrations.transformers import conversion, quantizer, saving, stored_int4

_HUB = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)

# The configuration would swallow these, and the model needs them.
_SHARED = (*_HUB, "trust_remote_code", "code_revision")
_MODEL_ONLY = ("dtype", "torch_dtype", "quantization_config")


def from_pretrained(
    name: Any,
    *,
    quantize: str | None = None,
    skip: Sequence[str] = conversion.SKIP,
    group_size: int | None = None,
    dequantize: bool = False,
    model_class: Any = transformers.AutoModelForCausalLM,
    **options: Any,
) -> Any:
    """Load a model and `convert` it, with `quantize`, `skip` and `group_size`.

    FP8, MXFP4 and INT4 weights keep their codes, where transformers alone might dequantize or
    swizzle them. The tensors decide which layers those are, and the configuration need not agree.
    `options` go to transformers.

    Args:
        dequantize: Load them as plain weights, as that option of a `quantization_config` also does.
        model_class: One of transformers' model classes or auto classes.
    """
    conversion.check_format(quantize, group_size)
    asked = saving.as_dict(options.get("quantization_config"))
    dequantize = dequantize or asked.get("dequantize", False)
    loaded = None

    if not (options.get("gguf_file") or options.get("state_dict")):
        options = _with_config(name, options)
        holders = options["config"], options["config"].get_text_config(decoder=True)
        found = (getattr(holder, "quantization_config", None) for holder in holders)
        declared = saving.as_dict(next(filter(None, found), None))

        if _is_ours(declared) and _is_ours(asked) and not _asks_for_a_library(asked):
            for holder in holders:
                vars(holder).pop("quantization_config", None)

            loaded = _load_quantized(name, model_class, options, declared, dequantize)

            if dequantize:
                options.pop("quantization_config", None)
            elif loaded is None and _asks_for_block_fp8(asked):
                del options["quantization_config"]
                spared = asked.get("modules_to_not_convert") or ()
                quantize, skip = quantize or "fp8", [*conversion.patterns(skip), *spared]
        elif dequantize and not asked:
            raise ValueError(
                "`dequantize` needs FP8, MXFP4 or INT4 weights in a layout that is read here; got"
                f" another kind of {declared.get('quant_method')!r}."
            )

    if loaded is None:
        loaded = model_class.from_pretrained(name, **options)

    # With `output_loading_info`, the model is the first of two results.
    conversion.convert(
        loaded[0] if isinstance(loaded, tuple) else loaded,
        quantize=quantize,
        skip=skip,
        group_size=group_size,
    )

    return loaded


def _with_config(name: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with a configuration of our own, in place of those that it has taken."""
    if isinstance(given := options.get("config"), transformers.PreTrainedConfig):
        return options | {"config": copy.deepcopy(given)}

    hub = {key: options[key] for key in _HUB if key in options}

    # An adapter's folder has no configuration, and names the model that has.
    local = given or Path(name, "config.json").exists()

    if not local and (adapter := find_adapter_config_file(name, **hub)):
        given = json.loads(Path(adapter).read_text("utf-8"))["base_model_name_or_path"]

    offered = {key: value for key, value in options.items() if key not in (*_MODEL_ONLY, "config")}
    config, unused = transformers.AutoConfig.from_pretrained(
        given or name, return_unused_kwargs=True, **offered
    )
    kept = (*unused, *_SHARED, *_MODEL_ONLY)

    return {key: value for key, value in options.items() if key in kept} | {"config": config}


def _is_ours(config: dict[str, Any]) -> bool:
    """Say whether a `quantization_config` allows only codes and scales that we can read."""
    written = config.get("quant_method")
    method = written.strip().lower() if isinstance(written, str) else written

    # transformers keeps huge embedding tables in FP8, where we would decode them.
    if config.get("modules_to_convert") or config.get("load_in_4bit") or config.get("load_in_8bit"):
        return False

    if method == "compressed-tensors":
        extras = config.get("transform_config") or config.get("sparsity_config")

        groups = (config.get("config_groups") or {}).values()
        readable = config.get("format") == "float-quantized" or (
            config.get("format") in ("pack-quantized", "mxfp4-pack-quantized")
            and all(map(_has_4_bit_weights_alone, groups))
        )

        return readable and not extras

    if stored_int4.is_declared(config):
        return True

    if method == "modelopt" and str(config.get("quant_algo")).startswith("FP8"):
        return True

    if method in (None, "fp8", "mxfp8", "fbgemm_fp8", "mxfp4", saving.METHOD):
        return True

    # transformers would go on without the quantization, and take the codes for weights.
    if written not in AUTO_QUANTIZER_MAPPING and written != "bitsandbytes":
        raise ValueError(
            f"`quant_method` must be FP8, MXFP4 or one that transformers knows; got {written!r}."
        )

    return False


def _has_4_bit_weights_alone(group: dict[str, Any]) -> bool:
    return (group.get("weights") or {}).get("num_bits") == 4 and not group.get("input_activations")


def _asks_for_a_library(asked: dict[str, Any]) -> bool:
    """A caller's own GPTQ, AWQ or compressed-tensors configuration asks for that library."""
    return stored_int4.is_declared(asked) or "pack-quantized" in str(asked.get("format"))


def _asks_for_block_fp8(asked: dict[str, Any]) -> bool:
    """`convert` does that on any device, and transformers on a GPU alone."""
    scheme = asked.get("activation_scheme"), asked.get("scale_fmt")

    return scheme == ("dynamic", "float") and tuple(asked["weight_block_size"] or ()) == (128, 128)


def _load_quantized(
    name: Any, model_class: Any, options: dict[str, Any], declared: dict[str, Any], dequantize: bool
) -> Any:
    """Return None if no tensor is quantized."""
    config = copy.deepcopy(options["config"])
    config.quantization_config = saving.Config(declared=declared, dequantize=dequantize).to_dict()
    rest = {key: value for key, value in options.items() if key != "quantization_config"}

    try:
        return model_class.from_pretrained(name, **rest | {"config": config})
    except quantizer.NothingQuantized:
        return None
