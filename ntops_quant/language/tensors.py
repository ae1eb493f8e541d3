"""What a `premake` can declare about its pair and its parameters."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ninetoothed import Tensor

from ntops_quant.language.functions import DeviceFunction, call

# The arrangement, the application, and their parameters.
Pair = tuple[Callable[..., Any], Callable[..., Any], tuple[Tensor, ...]]

_Application = TypeVar("_Application")


def named(name: str) -> Callable[[_Application], _Application]:
    """Give an application's kernels the name under which profiles show them."""

    def decorate(application: Any) -> Any:
        application.kernel_name = name

        return application

    return decorate


def constants(**values: Hashable) -> tuple[Tensor, ...]:
    """Declare parameters that are fixed when the kernel is built; device functions, too."""
    return tuple(
        _marked(Tensor(0, constexpr=True, value=value, name=name), is_fixed=True)
        for name, value in values.items()
    )


def optional(tensor: Tensor) -> Tensor:
    """Let a launch pass None. The application then sees None, and its stores there are dropped."""
    return _marked(tensor, is_optional=True)


def is_absent(tensor: Tensor) -> bool:
    """Say, within an arrangement, whether this launch passed None for the tensor."""
    return getattr(tensor.source, "is_absent", False)


def contiguous(tensor: Tensor) -> Tensor:
    """Declare that a tensor of static shape is always contiguous, which fixes its strides too."""
    return _marked(tensor, is_contiguous=True)


def decoded(tensor: Tensor, function: DeviceFunction | None) -> Tensor:
    """Declare that each tile read from `tensor` goes through an elementwise device function."""
    return _marked(tensor, decode=lambda tile: call(function, tile)) if function else tensor


def indexed(tensor: Tensor) -> Tensor:
    """Arrange a tensor that the application reads or writes as `tensor.source[...]`.

    Every such index is masked to the tensor's bounds, so -1 skips an element.
    """
    return tensor.tile((1,) * tensor.ndim)


def _marked(tensor: Tensor, **marks: object) -> Tensor:
    vars(tensor).update(marks)

    return tensor
