"""Compiles kernels for a GPU that is not there, so that their machine code can be inspected."""

import contextlib
import contextvars
import pathlib
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

_COMPILED: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar(
    "compiled", default=None
)


@contextlib.contextmanager
def compiling(backend: str = "cuda", arch: int | str = 90, lanes: int = 32) -> Iterator[list[Any]]:
    """Collect the Triton `CompiledKernel` of every launch on `meta` tensors.

    This replaces Triton's driver while it is open, so keep real launches out of it.
    """
    compiled: list[Any] = []
    token = _COMPILED.set(compiled)
    driver = _Driver(GPUTarget(backend, arch, lanes))

    try:
        with mock.patch.object(triton.runtime.driver, "_active", driver):
            yield compiled
    finally:
        _COMPILED.reset(token)


def compile_if_asked(
    function: Any, grid: tuple[int], arguments: Sequence[Any], options: dict[str, Any]
) -> None:
    if (compiled := _COMPILED.get()) is not None:
        compiled.append(function.run(*arguments, grid=grid, warmup=True, **options))


def machine_code(compiled: Any) -> dict[int, str]:
    """Return the instructions of a kernel for an NVIDIA GPU, by address."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = pathlib.Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        listing = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True
        )

    return {
        int(at, 16): text.strip() for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/(.*?);", listing)
    }


class _Driver:
    def __init__(self, target: GPUTarget) -> None:
        self._target = target

    def get_current_target(self) -> GPUTarget:
        return self._target

    # Triton keeps one kernel cache for each device.
    get_current_device = get_current_target

    def get_current_stream(self, device: GPUTarget) -> int:
        return 0
