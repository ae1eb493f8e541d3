"""Compiles kernels for a GPU that is not there, so that their machine code can be inspected."""

import contextlib
import contextvars
import pathlib
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from triton.backends.compiler import GPUTarget

from ntops_quant.runtime import compat, target

# An A100, an L40S, an H100, a B200 and an MI300X.
GPUS = {
    "sm_80": target.Target(108, 166912),
    "sm_89": target.Target(142, 101376),
    "sm_90": target.HOPPER,
    "sm_100": target.Target(148, 232448),
    "gfx942": target.Target(304, 65536, warp_size=64),
}

_COMPILED: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar(
    "compiled", default=None
)


@contextlib.contextmanager
def compiling(gpu: str = "sm_90") -> Iterator[list[Any]]:
    """Collect the Triton `CompiledKernel` of every launch on `meta` tensors.

    This replaces Triton's driver while it is open, so keep real launches out of it.
    """
    compiled: list[Any] = []
    tokens = _COMPILED.set(compiled), target.assumed.set(GPUS[gpu])
    nvidia = gpu.startswith("sm_")
    driver = _Driver(GPUTarget("cuda", int(gpu[3:]), 32) if nvidia else GPUTarget("hip", gpu, 64))

    try:
        with compat.using_driver(driver):
            yield compiled
    finally:
        _COMPILED.reset(tokens[0])
        target.assumed.reset(tokens[1])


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
        listing = subprocess.check_output([compat.cuobjdump(), "-sass", cubin], text=True)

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
