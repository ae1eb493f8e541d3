"""One cached kernel for each variant, and its launch on a GPU, on the CPU, or offline."""

import functools
import hashlib
import linecache
import math
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton

from ntops_quant.runtime import mode
from ntops_quant.runtime.compiler import interpreter, offline, storage
from ntops_quant.runtime.compiler.generate import generate
from ntops_quant.runtime.dispatch.launcher import launch
from ntops_quant.runtime.target import Target

# Generating, compiling and interpreting each patch shared state while they run.
_LOCK = threading.Lock()

# Offsets are 64-bit, but indices 32-bit, and those of a last tile run past the end.
_MOST_INDICES = 2**31 - 2**16


@functools.cache
def kernel(
    premake: Callable[..., Any], target: Target, *, warps: int, stages: int = 1, **options: Hashable
) -> Callable[..., None]:
    """Build `premake(**options)`.

    The result takes the pair's parameters by name, less its constants, and runs on their device.
    It checks nothing: that is the wrapper's job.
    """
    with _LOCK:
        arrangement, application, tensors = premake(**options)
        suffix = application.__name__.removeprefix("application")
        name = premake.__module__.rpartition(".")[2] + suffix
        module = _execute(
            generate(name, arrangement, application, tensors, warps, stages, target.ptx)
        )
        tile = next(iter(application.__annotations__.values())).innermost()

    module[name] = _Dispatcher(module[name], target, int(str(tile.shape[0])))
    constants = {
        tensor.name.rpartition("_prefix_")[2]: tensor.value
        for tensor in tensors
        if tensor.constexpr
    }

    return functools.partial(module[f"launch_{name}"], **constants)


def _execute(source: str) -> dict[str, Any]:
    # Triton reads a function's source back through `linecache`.
    filename = f"<ntops_quant {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)

    # Applications reach the shared device functions by their full dotted names.
    module = {"__name__": "ntops_quant.generated", "jit": triton.jit}
    module["ntops_quant"] = sys.modules["ntops_quant"]
    exec(compile(source, filename, "exec"), module)

    return module


class _Dispatcher:
    """Takes the Triton kernel's place in the generated `kernel[grid](...)`."""

    def __init__(self, function: Any, target: Target, height: int) -> None:
        self._function = function
        self._height = height  # Of a program's tile.
        self._target = target

    def __getitem__(self, grid: Callable[..., tuple[int]]) -> Callable[..., None]:
        return functools.partial(self._launch, grid(None))

    def _launch(self, grid: tuple[int], *arguments: Any, **options: Any) -> None:
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        device, runs = tensors[0].device, mode.current.get() is mode.Mode.RUN
        _check_indices(grid[0] * self._height, tensors)

        options["enable_fp_fusion"] = True  # Triton's default is to change.

        if self._target.ptx:
            options["launch_pdl"] = True

        if self._target.interpreted:
            if runs:
                with _LOCK:
                    interpreter.run(self._function, grid, arguments)
        elif device.type == "meta":
            with _LOCK, storage.checked_cache():
                offline.compile_if_asked(self._function, grid, arguments, options)
        else:
            with torch.cuda.device(device):
                with _LOCK, storage.checked_cache():
                    compiled = self._function.run(*arguments, grid=grid, warmup=True, **options)
                    compiled._init_handles()

                if runs:
                    launch(self._function, compiled, grid, arguments, options)


def _check_indices(tile_rows: int, tensors: Sequence[torch.Tensor]) -> None:
    counts = (count for t in tensors for count in (t.shape[-1], math.prod(t.shape[:-1])))

    if (most := max(tile_rows, *counts)) > _MOST_INDICES:
        raise ValueError(
            f"The arguments must have at most {_MOST_INDICES} rows, groups, and values in a row;"
            f" got {most}. Split the call."
        )
