"""Loads a checkpoint through our quantizer, whatever its configuration calls the format."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import cached_file, find_adapter_config_file

from ntops_quant import checks
from ntops_quant.formats.config import Declared
from ntops_quant.formats.registry import FORMATS
from ntops_quant.formats.settings import Foreign
from ntops_quant.integrations.transformers import conversion, describing, quantizer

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

# Some tools write their settings beside `config.json`, and not all name their method.
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_LENIENT = {f"_raise_exceptions_for_{k}": False for k in ("missing_entries", "connection_errors")}


def from_pretrained(
    name: Any,
    *,
    quantize: str | None = None,
    skip: Sequence[str] = conversion.SKIP,
    group_size: int | None = None,
    zero_points: bool | None = None,
    dequantize: bool = False,
    model_class: Any = transformers.AutoModelForCausalLM,
    **options: Any,
) -> Any:
    """Load a model and `convert` it, with `quantize`, `skip`, `group_size` and `zero_points`.

    Quantized weights keep their codes, where transformers alone might dequantize or swizzle them.
    The tensors decide which layers those are. `options` go to transformers.

    Args:
        dequantize: Load them as plain weights, as that option of a `quantization_config` also does.
        model_class: One of transformers' model classes or auto classes.
    """
    choices: Any = {"group_size": group_size, "zero_points": zero_points}
    conversion.check_arguments(quantize, skip, choices)
    asked = describing.as_dict(options.get("quantization_config"))
    loaded, reason = None, "its weights are not read from a checkpoint's files"

    if not (options.get("gguf_file") or options.get("state_dict")):
        options, declared = _with_config(name, options)
        wanted = dequantize or asked.get("dequantize", False)

        if not (reason := _foreign(declared) or (None if wanted else _for_a_library(asked))):  # type: ignore[assignment]
            loaded = _load_quantized(name, model_class, options, declared, wanted)
            method = asked.get("quant_method")

            if wanted:
                options.pop("quantization_config", None)
            elif loaded is None and _asks_for_blocks(asked):
                del options["quantization_config"]
                spared = asked.get("modules_to_not_convert") or ()
                quantize = quantize or getattr(method, "value", method)
                skip = [*conversion.patterns(skip), *spared]
            elif loaded is not None and method not in (None, declared.get("quant_method")):
                checks.fail("quantization_config", "be None for a quantized checkpoint", method)

    if dequantize and reason:
        checks.fail("dequantize", "be False for this checkpoint", f"True, but {reason}")

    if loaded is None:
        loaded = model_class.from_pretrained(name, **options)

    # With `output_loading_info`, the model is the first of two results.
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    conversion.apply(model, quantize, skip, choices, may_do_nothing=bool(dequantize or asked))

    return loaded


def _with_config(name: Any, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options with copies of the configurations, and the checkpoint's quantization."""
    hub, given = {key: options[key] for key in _HUB if key in options}, options.get("config")

    if isinstance(given, transformers.PreTrainedConfig):
        config, source = copy.deepcopy(given), name
    else:
        # An adapter's folder has no configuration, and names the model that has.
        local = given or Path(name, "config.json").exists()

        if not local and (adapter := find_adapter_config_file(name, **hub)):
            given = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"]

        offered = {k: value for k, value in options.items() if k not in (*_MODEL_ONLY, "config")}
        config, unused = transformers.AutoConfig.from_pretrained(
            given or name, return_unused_kwargs=True, **offered
        )
        options = {k: v for k, v in options.items() if k in (*unused, *_SHARED, *_MODEL_ONLY)}
        source = name if local or not given else given

    options |= {k: copy.deepcopy(options[k]) for k in options.keys() & {"quantization_config"}}
    found = (vars(holder).get(key) for holder, key in _holders(config))
    declared = describing.as_dict(next(filter(None, found), None)) or _beside(source, hub)

    return options | {"config": describing.unguarded(config)}, declared


def _holders(config: Any) -> list[tuple[Any, str]]:
    configs = config, config.get_text_config(decoder=True)

    return [(c, key) for key in ("quantization_config", "compression_config") for c in configs]


def _beside(name: Any, hub: dict[str, Any]) -> dict[str, Any]:
    for file, method in _SIDE_FILES.items():
        if path := cached_file(name, file, **hub, **_LENIENT):
            try:
                return {"quant_method": method} | json.loads(Path(path).read_bytes())
            except (ValueError, TypeError) as error:
                checks.fail(path, "hold a JSON object", error)

    return {}


def _foreign(config: dict[str, Any]) -> str | None:
    """Say why a checkpoint is left to transformers and another library."""
    try:
        Declared(config)
    except Foreign as reason:
        method = config.get("quant_method")

        # transformers would go on without the quantization, and take the codes for weights.
        if method not in (*AUTO_QUANTIZER_MAPPING, None, "bitsandbytes"):
            raise ValueError(
                f"Neither we nor transformers can read this checkpoint: {reason}."
            ) from None

        return str(reason)

    return None


def _for_a_library(asked: dict[str, Any]) -> str | None:
    """A caller's own GPTQ, AWQ or bitsandbytes configuration asks for that library."""
    return None if asked.get("quant_method") in (None, *FORMATS) else "another library is asked for"


def _asks_for_blocks(asked: dict[str, Any]) -> bool:
    """`convert` does what `FineGrainedFP8Config()` asks on any device, and transformers on GPUs."""
    scheme = asked.get("activation_scheme"), asked.get("scale_fmt")

    return scheme == ("dynamic", "float") and tuple(asked["weight_block_size"] or ()) == (128, 128)


def _load_quantized(
    name: Any, model_class: Any, options: dict[str, Any], declared: dict[str, Any], dequantize: bool
) -> Any:
    """Return None if no tensor is quantized."""
    for holder, key in _holders(options["config"]):
        vars(holder).pop(key, None)

    config = copy.deepcopy(options["config"])
    wrapper = describing.Config(declared=declared, dequantize=dequantize)
    config.quantization_config = wrapper.to_dict()
    rest = {key: value for key, value in options.items() if key != "quantization_config"}

    try:
        return model_class.from_pretrained(name, **rest | {"config": config})
    except quantizer.NothingQuantized:
        return None
