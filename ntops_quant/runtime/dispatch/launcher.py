"""Launches a compiled kernel, and gives the plan a way to repeat the launch.

The arguments of Triton's C launcher differ between releases, back ends and vendors' forks. So they
are not rebuilt here: Triton makes the first launch, and the plan gets what it passed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton

from ntops_quant.runtime import compat
from ntops_quant.runtime.compiler import storage
from ntops_quant.runtime.dispatch import device, recording

_ENCODERS = ("fill_tma_descriptor", "fill_tma_descriptor_tiled")


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


def launch(
    function: Any,
    compiled: Any,
    grid: tuple[int],
    arguments: Sequence[Any],
    options: dict[str, Any],
) -> None:
    """Launch on the current device. `compiled` is what `function` gave for these arguments."""
    device.bind()
    described = [value.base for value in arguments if hasattr(value, "block_shape")]
    launches: list[_Call] = []
    encodings: list[_Call] = []

    with storage.LOCK, contextlib.ExitStack() as patches:
        patches.enter_context(_watching(*_innermost(compiled), launches))

        for name in _ENCODERS if described else ():
            if hasattr(utilities := triton.runtime.driver.active.utils, name):
                patches.enter_context(_watching(utilities, name, encodings))

        function.run(*arguments, grid=grid, warmup=False, **options)

    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    recording.note(_repeatable(compiled, launches, encodings, tensors, described))


def _innermost(compiled: Any) -> tuple[Any, str]:
    """Return the object and the attribute that hold the last function on the way to the driver."""
    launcher = compiled.run

    if not hasattr(launcher, "launch"):
        return compiled, "_run" if "_run" in vars(compiled) else "run"

    # A closure expands the descriptors, if there are any.
    names = getattr(getattr(launcher.launch, "__code__", None), "co_freevars", ())

    if "launcher" in names:
        return launcher.launch.__closure__[names.index("launcher")], "cell_contents"

    return launcher, "launch"


@contextlib.contextmanager
def _watching(owner: Any, name: str, calls: list[_Call]) -> Iterator[None]:
    function = getattr(owner, name)

    def watched(*args: Any, **kwargs: Any) -> Any:
        calls.append(_Call(function, args, kwargs, result := function(*args, **kwargs)))

        return result

    setattr(owner, name, watched)

    try:
        yield
    finally:
        setattr(owner, name, function)


def _repeatable(
    compiled: Any,
    launches: Sequence[_Call],
    encodings: Sequence[_Call],
    tensors: Sequence[torch.Tensor],
    described: Sequence[torch.Tensor],
) -> recording.Launch | None:
    """Return `None` unless the stream and every address can be found among the arguments."""
    if len(launches) != 1 or launches[0].kwargs:
        return None

    hooks, seen = compat.launch_hooks(), set()
    maps = {
        id(call.result): recording.TensorMap(base, _encoder(call.function, call.args[1:]))
        for call in encodings
        for base in described
        if call.args[:1] == (base.data_ptr(),) and not call.kwargs
    }

    def noted(value: Any) -> Any:
        if any(value is hook for hook in hooks) or type(value).__name__ == "LazyDict":
            return None

        value = maps.get(id(value), value)

        if isinstance(value, torch.Tensor):
            seen.add(id(value))
        elif isinstance(value, recording.TensorMap):
            seen.update(id(base) for base in described if base.data_ptr() == value.base.data_ptr())

        return value

    arguments = _mapped(noted, list(launches[0].args))

    # Every launcher takes the stream just before the kernel's handle.
    handles = [place for place, value in enumerate(arguments) if value is compiled.function]
    stream = device.functions().stream([*tensors, *described][0].device.index)

    if not (handles and handles[0] and arguments[handles[0] - 1] == stream):
        return None

    if not seen.issuperset(map(id, [*tensors, *described])):
        return None

    arguments[handles[0] - 1] = recording.STREAM

    return recording.Launch(launches[0].function, arguments, compiled)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A closure that called itself would keep the call's tensors until the next collection."""
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, item) for item in value)

    return function(value)


def _encoder(fill: Callable[..., Any], rest: Sequence[Any]) -> Callable[[int], Any]:
    return functools.partial(_encoded, lambda address: fill(address, *rest))


@functools.lru_cache(4096)
def _encoded(fill: Callable[[int], Any], address: int) -> Any:
    """A tensor map depends on nothing but these, and Torch's allocator reuses its addresses."""
    return fill(address)
