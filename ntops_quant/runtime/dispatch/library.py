"""Registers a wrapper as `torch.ops.ntops_quant.<name>`, with a schema made from its signature."""

import contextlib
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ntops_quant.runtime import mode

# It gets the result's gradient and the arguments by name, and returns the first one's gradient.
Backward = Callable[..., torch.Tensor]

_LIBRARY = torch.library.Library("ntops_quant", "DEF")
_TYPES: dict[Any, str] = {
    torch.Tensor: "Tensor",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    tuple[int, int]: "int[]",
}


class Parameter(typing.NamedTuple):
    name: str
    default: Any
    types: tuple[str, ...]  # A tensor-or-number has two in the schema, and so has a `packed` class.
    packed: Any = None  # A class with `as_tensors` and `from_tensors`.

    @property
    def names(self) -> tuple[str, ...]:
        """One for each of its `types`."""
        return (self.name, f"{self.name}_numbers")[: len(self.types)]


class Op:
    """One overload. It returns nothing if it has `written` parameters."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        run: Callable[..., Any],
        written: Sequence[str],
        backward: Backward | None,
    ) -> None:
        signature = inspect.signature(function, eval_str=True)
        self._name, self._function, self._run, self._written = name, function, run, written
        self._parameters = [
            _parameter(parameter)
            for parameter in signature.parameters.values()
            if parameter.name != "out" or "out" in written
        ]
        self._names = [slot for p in self._parameters for slot in p.names]
        self._doubled = [p for p in self._parameters if len(p.types) == 2]
        single = signature.return_annotation is torch.Tensor
        self._returns = "()" if written else "Tensor" if single else "Tensor[]"
        declared = [
            f"{kind.replace('Tensor', f'Tensor(a{place}!)') if p.name in written else kind} {slot}"
            for place, p in enumerate(self._parameters)
            for slot, kind in zip(p.names, p.types, strict=True)
        ]
        _LIBRARY.define(f"{name}({', '.join(declared)}) -> {self._returns}")
        _LIBRARY.impl(name, self._real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"ntops_quant::{name}", self._fake, lib=_LIBRARY)
        self._op = getattr(torch.ops.ntops_quant, name).default

        if not written:
            self._backward = backward
            torch.library.register_autograd(
                self._op, self._gradients, setup_context=self._save, lib=_LIBRARY
            )

    def __call__(self, arguments: dict[str, Any]) -> Any:
        """Call the op with the wrapper's arguments, and return what the wrapper would."""
        result = self._op(*self._flatten(arguments))

        if self._returns == "Tensor[]":
            return result[0] if len(result) == 1 else tuple(result)

        return arguments.get("out") if self._written else result

    def _flatten(self, arguments: dict[str, Any]) -> list[Any]:
        flat: list[Any] = []

        for parameter in self._parameters:
            value = arguments.get(parameter.name, parameter.default)

            if parameter.packed is not None:
                flat += value.as_tensors()
            elif len(parameter.types) == 2:
                flat += (value, None) if isinstance(value, torch.Tensor) else (None, value)
            else:
                flat.append(bool(value) if parameter.types == ("bool",) else value)

        return flat

    def _unflatten(self, flat: Sequence[Any]) -> dict[str, Any]:
        arguments = dict(zip(self._names, flat, strict=True))

        for parameter in self._doubled:
            first, second = map(arguments.pop, parameter.names)

            if parameter.packed is not None:
                first = parameter.packed.from_tensors(first, second)

            arguments[parameter.name] = second if first is None else first

        return arguments

    def _real(self, *flat: Any) -> Any:
        # Autograd has been dealt with by now. `no_grad` would take a tenth of an inference call.
        with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
            return self._results(self._run(**self._unflatten(flat)), flat)

    def _fake(self, *flat: Any) -> Any:
        with mode.only(mode.Mode.ALLOCATE):
            return self._results(self._function(**self._unflatten(flat)), flat)

    def _results(self, result: Any, flat: Sequence[Any]) -> Any:
        if self._returns != "Tensor[]":
            return None if self._written else result

        # An op may not return one of its arguments.
        tensors = result if isinstance(result, tuple) else (result,)

        return [t.clone() if any(t is value for value in flat) else t for t in tensors]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        if self._backward is None:
            ctx.inputs = torch.utils._pytree.tree_map(_Stub.of, list(inputs))
        else:
            ctx.inputs = [None if isinstance(v, torch.Tensor) else v for v in inputs]
            ctx.save_for_backward(*(v if isinstance(v, torch.Tensor) else None for v in inputs))

    def _gradients(self, ctx: Any, gradient: Any) -> tuple[Any, ...]:
        if self._backward is not None:
            flat = [
                v if t is None else t for t, v in zip(ctx.saved_tensors, ctx.inputs, strict=True)
            ]

            return self._backward(gradient, **self._unflatten(flat)), *[None] * (len(flat) - 1)

        # The refusal is an op too, so that a compiler, which traces this ahead, does not meet it.
        gradients = gradient if isinstance(gradient, list) else [gradient]

        def refused(value: Any) -> Any:
            if isinstance(value, list) and any(isinstance(item, _Stub) for item in value):
                return list(map(refused, value))

            if isinstance(value, _Stub) and value.wanted:
                return torch.ops.ntops_quant.no_backward(
                    gradients, value.shape, value.dtype, self._name
                )

            return None

        return tuple(map(refused, ctx.inputs))


class _Stub:
    """What a gradient of a tensor would look like, without holding on to the tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype, self.wanted = tensor.shape, tensor.dtype, tensor.requires_grad

    @staticmethod
    def of(value: Any) -> Any:
        return _Stub(value) if isinstance(value, torch.Tensor) else None


def refuse_backward(name: str, *_: Any) -> typing.NoReturn:
    raise RuntimeError(
        f"`ntops_quant.{name}` has no backward pass. Detach its arguments, or call it under"
        " `torch.no_grad()`."
    )


def _parameter(parameter: inspect.Parameter) -> Parameter:
    name, default, annotation = parameter.name, parameter.default, parameter.annotation

    if hasattr(annotation, "as_tensors"):
        return Parameter(name, default, ("Tensor[]", "int[]"), annotation)

    options = (annotation,) if annotation in _TYPES else typing.get_args(annotation)
    types = [_TYPES[option] for option in options if option is not type(None)]

    return Parameter(name, default, tuple(kind + "?" * (len(options) > 1) for kind in types))


_LIBRARY.define(
    "no_backward(Tensor[] gradients, SymInt[] shape, ScalarType dtype, str name) -> Tensor"
)
_LIBRARY.impl("no_backward", lambda *flat: refuse_backward(flat[-1]), "CompositeExplicitAutograd")
torch.library.register_fake(
    "ntops_quant::no_backward",
    lambda gradients, shape, dtype, _: gradients[0].new_empty(shape, dtype=dtype),
    lib=_LIBRARY,
)
