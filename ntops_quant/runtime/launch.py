"""One cached kernel for each variant, and its launch on a GPU, on the CPU, or offline."""

import functools
import hashlib
import linecache
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton

import ntops_quant
from ntops_quant.runtime import interpreter, offline
from ntops_quant.runtime.generate import generate
from ntops_quant.runtime.target import Target

# Generating and interpreting each patch shared state while they run.
_LOCK = threading.Lock()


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

    module[name] = _Dispatcher(module[name], target)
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
    module = {"__name__": "ntops_quant.generated", "ntops_quant": ntops_quant, "jit": triton.jit}
    exec(compile(source, filename, "exec"), module)

    return module


class _Dispatcher:
    """Takes the Triton kernel's place in the generated `kernel[grid](...)`."""

    def __init__(self, function: Any, target: Target) -> None:
        self._function = function
        self._target = target

    def __getitem__(self, grid: Callable[..., tuple[int]]) -> Callable[..., None]:
        return functools.partial(self._launch, grid(None))

    def _launch(self, grid: tuple[int], *arguments: Any, **options: Any) -> None:
        device = next(value.device for value in arguments if isinstance(value, torch.Tensor))

        if self._target.ptx:
            options["launch_pdl"] = True

        if self._target.interpreted:
            with _LOCK:
                interpreter.run(self._function, grid, arguments)
        elif device.type == "meta":
            offline.compile_if_asked(self._function, grid, arguments, options)
        else:
            with torch.cuda.device(device):
                self._function.run(*arguments, grid=grid, warmup=False, **options)
