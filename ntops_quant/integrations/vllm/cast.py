"""The casts in front of vLLM's own block-FP8 experts. They have no hook, so we rebind a name."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers.fused_moe import utils
from vllm.platforms import current_platform

from ntops_quant import dropin
from ntops_quant.integrations.vllm import layers

_KIND = "FP8 experts' casts"
_STOCK = utils.per_token_group_quant_fp8


def install() -> None:
    utils.per_token_group_quant_fp8 = lambda *arguments, **options: _cast()(*arguments, **options)


@functools.cache
def _cast() -> Callable[..., Any]:
    """Choose at the first call, so that a model without such experts logs nothing."""
    obstacles = {"the codes are fnuz": current_platform.is_fp8_fnuz()}

    if not layers.serves(_KIND, "fp8_quant_per_group", obstacles):
        return _STOCK

    layers.runs(_KIND, "fp8_quant_per_group")

    return dropin.per_token_group_quant_fp8
