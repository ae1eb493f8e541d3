"""Device functions as values: a `triton.jit` function, or a `functools.partial` of one."""

import functools
from typing import Any

from ninetoothed import Symbol

DeviceFunction = Any

ROWWISE: set[str] = set()

# Fixes keywords of a device function. Kernels are cached by their options, so equal ones must be
# the same object.
bound = functools.cache(functools.partial)


def rowwise(function: DeviceFunction) -> DeviceFunction:
    """Declare that each row of a function's results depends on that row of its arguments alone.

    A back end may then apply it to a part of a tile at a time.
    """
    ROWWISE.add(_path(function))

    return function


def call(function: DeviceFunction, *arguments: object) -> Symbol:
    """Spell a call. The keywords of a `functools.partial` are constants of the kernel."""
    texts = list(map(str, arguments))

    if isinstance(function, functools.partial):
        texts += (f"{name}={value!r}" for name, value in function.keywords.items())
        function = function.func

    return Symbol(f"{_path(function)}({', '.join(texts)})")


def _path(function: DeviceFunction) -> str:
    return f"{function.fn.__module__}.{function.fn.__name__}"
