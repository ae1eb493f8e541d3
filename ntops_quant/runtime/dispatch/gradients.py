"""What autograd sees of an operator: its gradient, or a refusal in the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

# It gets the result's gradient and the arguments by name, and returns the first one's gradient.
Backward = Callable[..., torch.Tensor]

_LIBRARY = torch.library.Library("ntops_quant", "FRAGMENT")


class Stub:
    """What a gradient of a tensor would look like, without holding on to the tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype, self.wanted = tensor.shape, tensor.dtype, tensor.requires_grad


def stubs(value: Any) -> Any:
    """Return a `Stub` for a tensor, a list for a list of them, and `None` for anything else."""
    if isinstance(value, list) and any(isinstance(item, torch.Tensor) for item in value):
        return list(map(stubs, value))

    return Stub(value) if isinstance(value, torch.Tensor) else None


def refusal(name: str, gradients: list[torch.Tensor], stub: Any) -> Any:
    """Raise by way of an op, so that a compiler, which traces this ahead, does not meet it."""
    if isinstance(stub, list):
        return [refusal(name, gradients, item) for item in stub]

    if stub is None or not stub.wanted:
        return None

    return torch.ops.ntops_quant.no_backward(gradients, stub.shape, stub.dtype, name)


def refuse_tangents(name: str, tensors: Sequence[torch.Tensor]) -> None:
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise NotImplementedError(
            f"`ntops_quant.{name}` has no forward-mode derivative. Detach its arguments."
        )


@contextlib.contextmanager
def overwriting(
    name: str, written: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]
) -> Iterator[None]:
    """Enter in the graph that `written` now depend on `sources`, which require gradients."""
    with contextlib.ExitStack() as stack:
        # Autograd would refuse every later use of the other parts of a `split`.
        for tensor in filter(_is_fixed_view, written):
            if tensor.requires_grad:
                stack.enter_context(torch.autograd._unsafe_preserve_version_counter(tensor))

        yield

    for tensor in written:
        base = tensor if tensor._base is None else tensor._base

        # Autograd lets no one rewrite the history of these, so a hook stands in.
        if _is_fixed_view(tensor) or (base.is_leaf and base.requires_grad):
            if base.requires_grad:
                base.register_hook(functools.partial(_refusing_hook, name))
        elif tensor.is_floating_point() and not tensor.is_inference():
            _Overwritten.apply(tensor, name, *(t for t in sources if t is not tensor))


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, name: str, *sources: torch.Tensor) -> torch.Tensor:
        ctx.operator, ctx.stubs = name, stubs([tensor, None, *sources])
        ctx.mark_dirty(tensor)

        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        return tuple(refusal(ctx.operator, list(gradients), ctx.stubs))


def _is_fixed_view(tensor: torch.Tensor) -> bool:
    autograd: Any = torch._C._autograd

    return (
        tensor._is_view() and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT
    )


def _refusing_hook(name: str, gradient: torch.Tensor) -> torch.Tensor:
    return torch.ops.ntops_quant.no_backward([gradient], gradient.shape, gradient.dtype, name)


def _no_backward(gradients: Any, shape: Any, dtype: Any, name: str) -> NoReturn:
    raise RuntimeError(
        f"`ntops_quant.{name}` has no backward pass. Detach its arguments, or call it under"
        " `torch.no_grad()`."
    )


_LIBRARY.define(
    "no_backward(Tensor[] gradients, SymInt[] shape, ScalarType dtype, str name) -> Tensor"
)
_LIBRARY.impl("no_backward", _no_backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    "ntops_quant::no_backward",
    lambda gradients, shape, dtype, _: gradients[0].new_empty(shape, dtype=dtype),
    lib=_LIBRARY,
)
