"""Views that give the kernels the ranks they were built for, without a copy."""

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
