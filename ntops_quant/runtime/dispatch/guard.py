"""Writes the head of a plan, which turns away each call that the plan was not recorded for."""

import inspect
import numbers
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ntops_quant.runtime import mode
from ntops_quant.runtime.dispatch import recording

MISFIT = object()  # What a plan returns to such a call.


class NoPlanError(Exception):
    """The call has an argument that cannot be compared, or uses memory that is not known."""


class Source:
    """The lines of a function's body, and the objects that they name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = {"_MISFIT": MISFIT}

    def name(self, value: Any) -> str:
        if value is None or type(value) in (bool, int):
            return repr(value)

        self.names[name := f"_c{len(self.names)}"] = value

        return name

    def require(self, *conditions: str) -> None:
        if conditions:
            self.lines.append(f"if not ({' and '.join(conditions)}): return _MISFIT")

    def function(self, name: str, signature: inspect.Signature) -> Any:
        parameters = [
            p.replace(
                annotation=p.empty,
                default=p.empty if p.default is p.empty else _Text(self.name(p.default)),
            )
            for p in signature.parameters.values()
        ]
        head = f"def {name}{inspect.Signature(parameters)}:"
        exec("\n    ".join([head, *self.lines]), self.names)

        return self.names[name]


class _Text(str):
    __repr__ = str.__str__


def write(source: Source, arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Compare all that a wrapper can see, but for addresses. Return the tensors by their names."""
    tensors: dict[str, torch.Tensor] = {}
    options: list[str] = []

    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            tensors[name] = value
        elif hasattr(type(value), "as_tensors"):
            parts, sizes = value.as_tensors()
            tensors |= (named := {f"_{name}_{i}": part for i, part in enumerate(parts)})
            source.require(f"type({name}) is {source.name(type(value))}")
            source.lines.append(f"_parts, _sizes = {name}.as_tensors()")
            source.require(f"_sizes == {source.name(sizes)}", f"len(_parts) == {len(parts)}")
            source.lines.append(f"{', '.join(named)}, = _parts")
        else:
            options.append(_same(source, name, value))

    # Torch's guard takes each tensor once.
    distinct: dict[int, str] = {}

    for name, tensor in tensors.items():
        if (first := distinct.setdefault(id(tensor), name)) != name:
            options.append(f"{name} is {first}")

    tensors = {name: tensors[name] for name in distinct.values()}
    source.require(*options, f"{source.name(_checker(*tensors.values()))}({', '.join(tensors)})")
    source.require(
        f"{source.name(mode.current.get)}() is {source.name(mode.Mode.RUN)}",
        f"{source.name(recording.current.get)}() is None",
        f"{source.name(mode.raw_portable)}() == {source.name(mode.raw_portable())}",
        f"{source.name(forward_ad)}._current_level < 0",
    )

    if any(tensor.requires_grad for tensor in tensors.values()):
        source.require(f"not {source.name(torch.is_grad_enabled)}()")

    return tensors


def _checker(*tensors: torch.Tensor) -> Any:
    """Return the check that `torch.compile` makes of its inputs, in one call into C++.

    It compares class, shape, strides, dtype, device and `requires_grad`. It also compares the
    dispatch keys, which tell of a lazy negation, inference mode, a dispatch mode and a tracer.
    """
    guards: Any = torch._C._dynamo.guards

    return guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    ).check


def _same(source: Source, name: str, value: Any) -> str:
    """Equal is not enough: a wrapper takes 128 and refuses 128.0."""
    if value is None or isinstance(value, bool | torch.dtype):
        return f"{name} is {source.name(value)}"

    kind = f"type({name}) is {source.name(type(value))}"

    if isinstance(value, tuple | list):
        items = [_same(source, f"{name}[{i}]", item) for i, item in enumerate(value)]
        equal = " and ".join([kind, f"len({name}) == {len(value)}", *items])

        if isinstance(value, list) or not all(type(item) is int for item in value):
            return equal
    elif isinstance(value, numbers.Number | str | np.generic):
        equal = f"{kind} and {name} == {source.name(value)}"
    else:
        raise NoPlanError

    # Most calls pass the very same object.
    source.names[held := f"_c{len(source.names)}"] = value

    return f"({name} is {held} or {equal})"
