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
