"""What every `premake` uses to declare its pair."""

from collections.abc import Callable, Hashable
from typing import Any

from ninetoothed import Tensor

# The arrangement, the application, and their parameters.
Pair = tuple[Callable[..., Any], Callable[..., Any], tuple[Tensor, ...]]


def constants(**values: Hashable) -> tuple[Tensor, ...]:
    """Declare parameters that are fixed when the kernel is built."""
    return tuple(Tensor(0, constexpr=True, value=v, name=name) for name, v in values.items())


def contiguous(tensor: Tensor) -> Tensor:
    """Declare that a tensor of static shape is always contiguous, which fixes its strides too."""
    tensor.is_contiguous = True

    return tensor


def indexed(tensor: Tensor) -> Tensor:
    """Arrange a tensor that the application reads or writes as `tensor.source[...]`.

    Every such index is masked to the tensor's bounds, so -1 skips an element.
    """
    return tensor.tile((1,) * tensor.ndim)
