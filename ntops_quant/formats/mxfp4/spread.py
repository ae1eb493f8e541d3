"""The spread of MXFP4 weights' scales, which chooses the kernel that decodes them.

A load in place changes the weights of all that share their buffers, such as an exported module or a
CUDA graph. So what they must agree on is kept with the buffers' storage.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ntops_quant import runtime

# The widest spread of a row's scales that each dtype holds exactly; in bf16, with room left for
# small activations. Weights beyond it are decoded to fp32 instead.
MAX_SPREAD = {torch.bfloat16: 64, torch.float16: 24, torch.float8_e5m2: 24}


def current(row_scales: torch.Tensor, known: int) -> int:
    """Return the spread to go by, for a holder of `row_scales` that last knew it as `known`."""
    if is_dynamo_compiling():  # The op asks again when it runs.
        return known

    loaded = getattr(row_scales.untyped_storage(), "loaded_spread", 0)

    return loaded if loaded > known else known


def note_load(row_scales: torch.Tensor, spread: int) -> None:
    storage: Any = row_scales.untyped_storage()
    storage.loaded_spread = spread


def note_use(weight: Any, x: torch.Tensor, dtype: torch.dtype) -> None:
    """A CUDA graph keeps the kernel that decodes to `dtype`, so later loads must suit it."""
    if runtime.is_captured(x) and weight.spread <= MAX_SPREAD[dtype]:
        storage = weight.row_scales.untyped_storage()
        storage.captured_spread = min(MAX_SPREAD[dtype], most_loadable(weight.row_scales))


def most_loadable(row_scales: torch.Tensor) -> int:
    return getattr(row_scales.untyped_storage(), "captured_spread", 255)
