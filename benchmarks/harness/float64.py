"""The references multiply in float64, which some GPUs lack. There they run on the CPU."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch

_works: dict[tuple[type, torch.device], bool] = {}


def works(like: torch.Tensor) -> bool:
    """Try it where `like` lies. Iluvatar's cast gives zeros, and its matrix product raises."""
    if (place := (type(like), like.device)) not in _works:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                third = like.new_ones((2, 2), dtype=torch.float32).double() / 3
                _works[place] = abs(float((third @ third).cpu()[0, 0]) - 2 / 9) < 1e-15
        except (RuntimeError, TypeError):
            _works[place] = False

    return _works[place]


def on_cpu(function: Callable[..., Any], device: torch.device, /, *given: Any, **named: Any) -> Any:
    """Call `function` on copies of its arguments, and bring the results back to `device`."""
    given, named = _moved((given, named), torch.device("cpu"))

    return _moved(function(*given, **named), device)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        # A float64 result stays behind, since it would arrive as zeros.
        return value.cpu() if value.dtype == torch.float64 else value.to(device)

    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}

    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(_moved(item, device) for item in value)

    # The cases' own holders of weights.
    if type(value).__module__.startswith("benchmarks."):
        vars(twin := copy.copy(value)).update(_moved(vars(value), device))

        return twin

    return value
