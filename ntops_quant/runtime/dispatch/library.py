"""Registers a wrapper as `torch.ops.ntops_quant.<name>`, with a schema made from its signature."""

import contextlib
import inspect
import math
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ntops_quant.runtime import mode
from ntops_quant.runtime.dispatch import gradients

_LIBRARY = torch.library.Library("ntops_quant", "FRAGMENT")
_TYPES: dict[Any, str] = {
    torch.Tensor: "Tensor",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    tuple[int, int]: "int[2]",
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

    @property
    def defaults(self) -> tuple[Any, ...]:
        return (None, self.default)[-len(self.types) :]


class Op:
    """One overload. It returns nothing if it has `written` parameters."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        run: Callable[..., Any],
        written: Sequence[str],
        backward: gradients.Backward | None,
    ) -> None:
        signature = inspect.signature(function, eval_str=True)
        self._name, self._function, self._run, self._written = name, function, run, written
        self._parameters = [
            _parameter(parameter)
            for parameter in signature.parameters.values()
            if parameter.name != "out" or "out" in written
        ]
        self._names = [slot for p in self._parameters for slot in p.names]
        self._defaults = [value for p in self._parameters for value in p.defaults]
        self._doubled = [p for p in self._parameters if len(p.types) == 2]
        single = signature.return_annotation is torch.Tensor
        self._returns = "()" if written else "Tensor" if single else "Tensor[]"
        _LIBRARY.define(f"{name}({_declare(self._parameters, written)}) -> {self._returns}")
        _LIBRARY.impl(name, self._real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"ntops_quant::{name}", self._fake, lib=_LIBRARY)
        self._op = getattr(torch.ops.ntops_quant, name).default

        if written:
            _LIBRARY.impl(name, self._track, "Autograd", with_keyset=True)
        else:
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
        # The dispatcher leaves out the last arguments where they equal their defaults.
        arguments = dict(zip(self._names, (*flat, *self._defaults[len(flat) :]), strict=True))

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

    def _track(self, keys: Any, *flat: Any) -> None:
        """The autograd kernel of an op that writes."""
        tensors = [value for value in flat if isinstance(value, torch.Tensor)]
        gradients.refuse_tangents(self._name, tensors)
        sources = [t for t in tensors if t.requires_grad] if torch.is_grad_enabled() else []
        tracking: Any = contextlib.nullcontext()

        if sources:
            named = zip(self._names, flat, strict=False)
            written = [
                value for name, value in named if name in self._written and value is not None
            ]
            tracking = gradients.overwriting(self._name, written, sources)

        with tracking, torch._C._AutoDispatchBelowAutograd():
            self._op.redispatch(keys & torch._C._after_autograd_keyset, *flat)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        if self._backward is None:
            ctx.inputs = list(map(gradients.stubs, inputs))
        else:
            ctx.inputs = [None if isinstance(v, torch.Tensor) else v for v in inputs]
            ctx.save_for_backward(*(v if isinstance(v, torch.Tensor) else None for v in inputs))

    def _gradients(self, ctx: Any, gradient: Any) -> tuple[Any, ...]:
        if self._backward is not None:
            flat = [
                v if t is None else t for t, v in zip(ctx.saved_tensors, ctx.inputs, strict=True)
            ]

            return self._backward(gradient, **self._unflatten(flat)), *[None] * (len(flat) - 1)

        given = gradient if isinstance(gradient, list) else [gradient]

        return tuple(gradients.refusal(self._name, given, ctx.inputs[: len(ctx.needs_input_grad)]))


def _parameter(parameter: inspect.Parameter) -> Parameter:
    name, default, annotation = parameter.name, parameter.default, parameter.annotation

    if hasattr(annotation, "as_tensors"):
        return Parameter(name, default, ("Tensor[]", "int[]"), annotation)

    options = (annotation,) if annotation in _TYPES else typing.get_args(annotation)
    types = [_TYPES[option] for option in options if option is not type(None)]

    return Parameter(name, default, tuple(kind + "?" * (len(options) > 1) for kind in types))


def _declare(parameters: Sequence[Parameter], written: Sequence[str]) -> str:
    declared: list[str] = []
    optional = True

    for place, p in reversed(list(enumerate(parameters))):
        # A schema cannot spell infinity, nor have a required parameter after an optional one.
        optional &= p.default not in (inspect.Parameter.empty, math.inf, -math.inf)

        for name, kind, default in reversed(list(zip(p.names, p.types, p.defaults, strict=True))):
            if p.name in written:
                kind = kind.replace("Tensor", f"Tensor(a{place}!)")
            elif p.types == ("Tensor?",) and default is inspect.Parameter.empty:
                kind = "Tensor"  # Exported programs have it so, and Torch takes None for it too.

            declared.append(f"{kind} {name}" + (f"={_literal(default)}" if optional else ""))

    return ", ".join(reversed(declared))


def _literal(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")

    return repr(list(value) if isinstance(value, tuple) else value)
