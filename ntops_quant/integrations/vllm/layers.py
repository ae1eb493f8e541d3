"""What the plugin does for any kind of layer: choose who serves it, say so, and warm it up."""

import functools
import os
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.custom_op import op_registry_oot
from vllm.platforms import current_platform

import ntops_quant
from ntops_quant import runtime
from ntops_quant.integrations.vllm import BY_DEFAULT, SWITCH, WARM_UP, hooked, words

# Under vLLM's name, it has vLLM's level and format.
logger = init_logger("vllm.ntops_quant")

# The quantized layers that an operator has served, or left with a reason.
accounted: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

_WARM: set[Hashable] = set()


def serves(layer: str, operator: str, obstacles: Mapping[str, object], *traits: str) -> bool:
    """Say whether `operator` is wanted on this device and none of the `obstacles` holds."""
    reasons = [reason for reason, holds in obstacles.items() if holds]

    if operator not in words(os.environ.get(SWITCH, "")):
        remedy = f"name {operator} in {SWITCH} to serve here"

        if unmeasured := [name for name in (layer, *traits) if not BY_DEFAULT.get(name, True)]:
            reasons.append(f"with {unmeasured[0]} we are not measured ahead of vLLM; {remedy}")
        elif not _on_hopper():
            reasons.append(f"'all' needs the Hopper kernels; {remedy}")

    if reasons:
        leaves(layer, "; ".join(reasons))

    return not reasons


def wanted(option: str) -> bool:
    """Say whether an option of the switch is on. Being off is no news for the log."""
    return option in hooked and (BY_DEFAULT[option] or option in words(os.environ.get(SWITCH, "")))


def _on_hopper() -> bool:
    # This starts CUDA, so only a worker may ask.
    if not current_platform.is_cuda():
        return False

    return runtime.target_of(torch.empty(0, device=current_platform.device_type).device).ptx


def leaves(layer: str, reason: str) -> None:
    logger.warning_once("ntops_quant leaves %s to vLLM: %s", layer, reason)


@functools.cache
def runs(layer: str, operator: str) -> None:
    """Log a kind of layer once. Call it at a launch: a model may build a layer and bypass it."""
    logger.info_once("ntops_quant serves %s with %s", layer, operator)


def substitute(stock: Any, ours: type) -> None:
    """Build `ours` in place of `stock`, unless another plugin has a class for it by then.

    vLLM's `register_oot` raises for a second class, and plugins load in no fixed order.
    """
    inherited = stock.__new__

    def new(cls: type, *arguments: Any, **options: Any) -> object:
        if cls is stock:
            if (other := op_registry_oot.get(stock.__name__)) is None:
                return object.__new__(ours)

            leaves(stock.__name__, f"another plugin has registered {other.__name__}")

        return inherited(cls, *arguments, **options)

    stock.__new__ = staticmethod(new)


def warm_up(key: Hashable, call: Callable[[int], object], max_tokens: int) -> None:
    """Warm up the first layer with this `key`, so that no request waits for the compiler."""
    if (asked := os.environ.get(WARM_UP, "").strip().lower()) not in ("", "skip"):
        raise ValueError(f"`{WARM_UP}` must be 'skip' or empty; got {os.environ[WARM_UP]!r}.")

    if not asked and key not in _WARM:
        ntops_quant.warm_up(call, max_tokens)
        _WARM.add(key)
