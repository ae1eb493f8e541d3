"""All that lets files of earlier releases open: pickles, saved modules and tuned tiles."""

import importlib
import sys
from typing import Any

# A pickle names a class by its module, and `torch.serialization.safe_globals` compares that name.
# So a class that has moved goes on being stored under its first name.
_STORED_AS = {
    "ntops_quant.formats.int4.weight:Int4Weight": "ntops_quant.torch.int4_weight",
    "ntops_quant.formats.mxfp4.weight:Mxfp4Weight": "ntops_quant.torch.mxfp4_weight",
}

_TILE_FIELDS = {"once": "evict_first", "fetched": "prefetch_steps"}


def keep_stored_names() -> None:
    for place, stored in _STORED_AS.items():
        path, _, name = place.partition(":")
        sys.modules[stored] = module = importlib.import_module(path)
        getattr(module, name).__module__ = stored


def tuned_tiles(fields: dict[str, Any]) -> dict[str, Any]:
    return {_TILE_FIELDS.get(name, name): value for name, value in fields.items()}


def packed_weight(state: dict[str, Any]) -> dict[str, Any]:
    """MXFP4 weights had no `shape`, another name for `row_scales`, and at first no buffers."""
    if "shape" in state:
        return state

    experts, n, size, *rest = state["blocks_shape"]
    buffers = {name: state.get("_buffers", state)[name] for name in ("words", "scales", "tops")}

    return state | {"_buffers": buffers, "shape": (experts, n, size * (32 if rest else 2))}


def keep_layer_hooks() -> None:
    """Pickles of 4-bit layers name two hooks, whose work the classes now do."""
    for module in ("nn", "nn.int4", "nn.mxfp4"):
        for name in ("_to_stored_names", "_from_stored_names"):
            setattr(sys.modules[f"ntops_quant.{module}"], name, _retired_hook)


def _retired_hook(*_: Any) -> None:
    pass


def keep_config_names(module: Any, config: type) -> None:
    """Pickles of transformers models name two classes of configuration, which are now one."""
    module.Config = module.CompressedConfig = config


def layer(state: dict[str, Any], format: Any, spec: Any, pack_fp8: Any) -> dict[str, Any]:
    """Layers had no spec, held FP8 tensors as parameters, and kept options that they ignored."""
    parameters = state["_parameters"]

    if format == "fp8":
        cast = "fp8_per_group" if parameters.get("activation_scale") is None else "fp8_static"
        spec = spec(format, tuple(state.pop("block")), input_quant=cast)
        state["spec"] = spec.but(pow2_scale=state.pop("pow2_scale"))

        for name in [name for name in parameters if f"{name}_scale_inv" in parameters]:
            tensors = (parameters.pop(key).detach() for key in (name, f"{name}_scale_inv"))
            state["_modules"][name] = pack_fp8(*tensors, block=spec.block)
    else:
        state["spec"] = spec(format, (1, 32) if format == "mxfp4" else None)

    if "activation" in state:
        used = {"swigluoai": "alpha limit", "clamped_silu": "limit", "situ": "gate_cap up_cap"}
        defaults = {"alpha": 1.702, "limit": None, "gate_cap": 4.0, "up_cap": 25.0}
        own = used.get(state["activation"], "").split()
        state |= defaults | {name: state[name] for name in own}

        for name in ("gate_up_proj_bias", "down_proj_bias"):
            state.update({} if name in parameters else {name: None})

    return state


def layer_spec(fields: dict[str, Any]) -> dict[str, Any]:
    """The method "ntops_quant" listed FP8 layers only, with their blocks and `pow2_scale`."""
    return {"format": "fp8", "input_quant": "fp8_per_group"} | fields
