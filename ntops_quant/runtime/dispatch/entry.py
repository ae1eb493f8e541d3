"""Makes a wrapper public: a call replays a plan, or goes through `torch.ops` when it is traced."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch.compiler import is_dynamo_compiling

from ntops_quant.runtime import mode
from ntops_quant.runtime.dispatch import gradients, library, recording
from ntops_quant.runtime.dispatch.guard import MISFIT
from ntops_quant.runtime.dispatch.table import Table

_P = ParamSpec("_P")
_R = TypeVar("_R")


@overload
def public(
    function: Callable[_P, _R],
    *,
    writes: Sequence[str] = (),
    backward: gradients.Backward | None = None,
) -> Callable[_P, _R]: ...


@overload
def public(
    *, writes: Sequence[str] = (), backward: gradients.Backward | None = None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...


def public(
    function: Callable[..., Any] | None = None,
    *,
    writes: Sequence[str] = (),
    backward: gradients.Backward | None = None,
) -> Any:
    """Decorate a wrapper. It `writes` some parameters in place, and `out` if it has one."""
    if function is None:
        return functools.partial(public, writes=writes, backward=backward)

    operator = _Operator(function, writes, backward)
    table = operator.table

    def entry(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return operator.through_op(operator.bind(args, kwargs))

        result = table.last(*args, **kwargs)

        return operator.call(args, kwargs) if result is MISFIT else result

    # The compiler counts recompilations for each code object, so each operator gets its own.
    entry.__code__ = entry.__code__.replace(co_name=function.__name__)

    return functools.update_wrapper(entry, function)


class _Operator:
    def __init__(
        self,
        function: Callable[..., Any],
        writes: Sequence[str],
        backward: gradients.Backward | None,
    ) -> None:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        self._function, self._name = function, function.__name__
        self._names = tuple(p.name for p in parameters)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._flags = tuple(p.name for p in parameters if p.annotation is bool)
        self.table = Table(function, (*writes, "out"))
        self._op = self._out_op = library.Op(self._name, function, self._run, writes, backward)

        if "out" in self._names:
            self._out_op = library.Op(f"{self._name}_out", function, self._run, ("out",), None)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments by name, with the defaults. The compiler traces this."""
        arguments = {**self._defaults, **dict(zip(self._names, args)), **kwargs}  # noqa: B905

        for keyword in kwargs:
            if keyword not in self._names:
                raise TypeError(f"{self._name}() got an unexpected keyword argument {keyword!r}")

        for flag in self._flags:
            if isinstance(value := arguments.get(flag), str):
                raise TypeError(f"`{flag}` must be True or False; got the string {value!r}.")

        return arguments

    def through_op(self, arguments: dict[str, Any]) -> Any:
        return (self._op if arguments.get("out") is None else self._out_op)(arguments)

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Serve a call that the last plan does not fit."""
        if (result := self.table.replay(args, kwargs)) is not MISFIT:
            return result

        arguments = self.bind(args, kwargs)

        # Another wrapper is the caller, and this one's launches belong in its plan.
        if recording.current.get() or mode.current.get() is mode.Mode.ALLOCATE:
            return self._function(*args, **kwargs)

        tensors = _tensors(arguments)
        gradients.refuse_tangents(self._name, tensors)

        if _is_traced() or any(map(_needs_dispatcher, tensors)):
            return self.through_op(arguments)

        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return self.table.run(args, kwargs, arguments)

        if arguments.get("out") is not None:
            raise RuntimeError(
                f"`{self._name}` takes no `out` while an argument requires a gradient."
            )

        # The wrapper's errors are clearer than the schema's.
        with mode.only(mode.Mode.ALLOCATE):
            self._function(*args, **kwargs)

        return self._op(arguments)

    def _run(self, **kwargs: Any) -> Any:
        """Serve a call that has come through the dispatcher."""
        if (result := self.table.last(**kwargs)) is MISFIT:
            result = self.table.replay((), kwargs)

        return self.table.run((), kwargs, self._defaults | kwargs) if result is MISFIT else result


def _tensors(arguments: dict[str, Any]) -> list[torch.Tensor]:
    return [
        part
        for value in arguments.values()
        for part in (value.as_tensors()[0] if hasattr(type(value), "as_tensors") else [value])
        if isinstance(part, torch.Tensor)
    ]


def _is_traced() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch.jit.is_tracing()
    )


def _needs_dispatcher(tensor: torch.Tensor) -> bool:
    """Say whether a tensor's memory is not its values, as with a wrapper subclass."""
    return tensor._python_dispatch or tensor.is_neg() or tensor._is_zerotensor()  # type: ignore[attr-defined]
