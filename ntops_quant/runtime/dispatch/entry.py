"""Makes a wrapper public: a call replays a plan, or goes through `torch.ops` when it is traced."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from ntops_quant.runtime import mode
from ntops_quant.runtime.dispatch import library, memory, plan

_P = ParamSpec("_P")
_R = TypeVar("_R")

_MOST_PLANS = 4096  # For each operator. A serving engine meets ever new token counts.
_PLAIN = frozenset((bool, int, float, str, type(None)))  # These skip a slow `hasattr`.
_TABLES: list[dict[Any, plan.Plan]] = []

# `os.environ.get` would take a tenth of a call's time.
_ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]


def forget_plans() -> None:
    """Call this after changing a tile rule."""
    for table in _TABLES:
        table.clear()


def public(
    function: Callable[_P, _R],
    *,
    writes: Sequence[str] = (),
    backward: library.Backward | None = None,
) -> Callable[_P, _R]:
    """`function` `writes` some parameters in place, and also one named `out`, if it has it."""
    name, names = function.__name__, tuple(inspect.signature(function).parameters)
    plans: dict[Any, plan.Plan] = {}
    _TABLES.append(plans)

    def entry(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return through_op(dict(zip(names, args)) | kwargs)  # noqa: B905

        return eager(*args, **kwargs)

    def through_op(arguments: dict[str, Any]) -> Any:
        for keyword in arguments:
            if keyword not in names:
                raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}")

        return (op if arguments.get("out") is None else out_op)(arguments)

    def eager(*args: Any, **kwargs: Any) -> Any:
        # The key has all that a wrapper can see, apart from where each tensor starts.
        key: list[Any] = [mode.current.get(), _ENVIRONMENT.get(b"NTOPS_QUANT_PORTABLE"), *kwargs]
        tensors, addresses, tracking = [], [], torch.is_grad_enabled()
        values = [*args, *kwargs.values()]

        for value in values:
            if isinstance(value, torch.Tensor):
                if tracking and value.requires_grad:
                    return tracked(args, kwargs)

                tensors.append(value)
                addresses.append(address := value.data_ptr())
                key += value.shape, value.stride(), value.dtype, value.device, address & 15
            elif type(value) is list:
                key += list, tuple(value)
            elif type(value) not in _PLAIN and hasattr(type(value), "as_tensors"):
                parts, numbers = value.as_tensors()
                key += len(values), *numbers
                values += parts
            else:
                key += type(value), value

        try:
            found = plans.get(frozen := tuple(key))
        except TypeError:
            return function(*args, **kwargs)

        if found is not None and (result := found(addresses, tensors)) is not plan.MISFIT:
            return result

        arguments = dict(zip(names, args, strict=False)) | kwargs
        written = _check_overlap(arguments, (*writes, "out"))
        places = [place for place, tensor in enumerate(tensors) if id(tensor) in written]
        result, found = plan.record(lambda: function(*args, **kwargs), tensors, places)

        if found is not None:
            if len(plans) >= _MOST_PLANS:
                plans.clear()

            plans[frozen] = found

        return result

    def tracked(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Leave a trace for autograd, which is either the gradient or a refusal."""
        arguments = dict(zip(names, args, strict=False)) | kwargs

        if not writes and arguments.get("out") is None:
            # The wrapper's errors are clearer than the schema's.
            with mode.only(mode.Mode.ALLOCATE):
                function(*args, **kwargs)

            return op(arguments)

        if "out" in arguments:
            raise RuntimeError(f"`{name}` takes no `out` while an argument requires a gradient.")

        with torch.no_grad():
            result = eager(*args, **kwargs)

        for tensor in (arguments.get(parameter) for parameter in writes):
            if tensor is not None and tensor.requires_grad:
                tensor.register_hook(functools.partial(library.refuse_backward, name))

        return result

    op = out_op = library.Op(name, function, eager, writes, backward)

    if "out" in names:
        out_op = library.Op(f"{name}_out", function, eager, ("out",), None)

    # The compiler counts recompilations for each code object, so each operator gets its own.
    entry.__code__ = entry.__code__.replace(co_name=name)
    functools.update_wrapper(entry, function).__module__ = "ntops_quant"

    return entry


def _check_overlap(arguments: dict[str, Any], writes: Sequence[str]) -> set[int]:
    """Refuse a written tensor that overlaps another argument. Return each written one's `id`."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    written = {name: tensors[name] for name in writes if name in tensors}

    for name, tensor in written.items():
        for other, value in tensors.items():
            if other != name and memory.overlap(tensor, value):
                raise ValueError(
                    f"`{name}` must not overlap another argument, since it is written in place;"
                    f" got memory that it shares with `{other}`."
                )

    return set(map(id, written.values()))
