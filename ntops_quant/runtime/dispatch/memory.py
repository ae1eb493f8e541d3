"""Where a tensor's bytes lie, and which of them a call may write."""

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

# It takes tensors. Autograd then refuses a backward pass that needs their old values.
count_writes: Any = torch._C._increment_version


def extent(tensor: torch.Tensor) -> range:
    """Return the addresses from a tensor's first byte to its last."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in axes) if tensor.numel() else 0

    return range(tensor.data_ptr(), tensor.data_ptr() + span * tensor.itemsize)


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Say whether two tensors share a byte. Interleaved slices of one buffer do not."""
    if first.device != second.device or first.is_meta:
        return False

    try:
        return np.shares_memory(_as_array(first), _as_array(second), max_work=10**6)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def written(arguments: dict[str, Any], writes: Sequence[str]) -> list[torch.Tensor]:
    """Return the tensors that are named in `writes`. Refuse one that overlaps another argument."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    found = {name: tensors[name] for name in writes if name in tensors}

    for name, tensor in found.items():
        for other, value in tensors.items():
            if other != name and overlap(tensor, value):
                raise ValueError(
                    f"`{name}` must not overlap another argument, since it is written in place;"
                    f" got memory that it shares with `{other}`."
                )

    return list(found.values())


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy solves for a common address without reading any, so they may be a GPU's."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or 1, True),
        "typestr": f"V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }

    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
