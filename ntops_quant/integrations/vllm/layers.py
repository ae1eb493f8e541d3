"""What the plugin does for a layer of any kind: it says who serves it, and warms it up."""

from collections.abc import Callable, Hashable, Mapping

from vllm.logger import init_logger

import ntops_quant

# Under vLLM's name, it has vLLM's level and format.
logger = init_logger("vllm.ntops_quant")

_WARM: set[Hashable] = set()


def serves(layer: str, operator: str, obstacles: Mapping[str, object]) -> bool:
    """Say whether none of the `obstacles` holds, and log the outcome once for each kind."""
    if reasons := [reason for reason, holds in obstacles.items() if holds]:
        logger.warning_once("ntops_quant leaves %s to vLLM: %s", layer, "; ".join(reasons))
    else:
        logger.info_once("ntops_quant serves %s with %s", layer, operator)

    return not reasons


def warm_up(key: Hashable, call: Callable[[int], object], max_tokens: int) -> None:
    """Warm up the first layer with this `key`, so that no request waits for the compiler."""
    if key not in _WARM:
        ntops_quant.warm_up(call, max_tokens)
        _WARM.add(key)
