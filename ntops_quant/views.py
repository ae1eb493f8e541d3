"""Views that give the kernels the ranks they were built for, without a copy."""

import math
from collections.abc import Sequence

import torch


def merge_leading(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """View tensors of one shape with as few leading axes as all their strides allow."""
    shape = tensors[0].shape

    if len(shape) == 2:
        return list(tensors)

    sizes: list[int] = []
    outer = None

    for axis, size in enumerate(shape[:-1]):
        if size == 1:
            continue

        if outer is not None and all(t.stride(outer) == t.stride(axis) * size for t in tensors):
            sizes[-1] *= size
        else:
            sizes.append(size)

        outer = axis

    return [tensor.view(*(sizes or [1]), shape[-1]) for tensor in tensors]


def rows(tensor: torch.Tensor) -> torch.Tensor:
    """View one tensor with as few leading axes as its strides allow, and at least one."""
    return merge_leading([tensor])[0]


def groups(count: int, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """View tensors whose rows hold `count` whole groups each as one group a row.

    That spares the kernel a division for each group. If a tensor is not contiguous, or `count` is 0
    because the groups are ragged, this is `rows` of each.
    """
    if count and all(tensor.is_contiguous() for tensor in tensors):
        return [tensor.view(-1, tensor.shape[-1] // count) for tensor in tensors]

    return [rows(tensor) for tensor in tensors]


def elements(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as rows of any width, for work that treats all elements alike."""
    if not tensor.is_contiguous():
        return rows(tensor)

    # Rows of 16 allow the widest loads, and let one kernel serve nearly every shape.
    return tensor.view(-1, math.gcd(tensor.numel(), 16))


def leading(*tensors: torch.Tensor) -> tuple[int, ...]:
    return tuple(tensor.ndim - 1 for tensor in tensors)
