"""What differs between the supported releases of Torch and Triton."""

import contextlib
import platform
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton._C import libtriton
from triton.runtime import cache

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))

# Torch has this type from 2.7 on. Without it, E8M0 scales are uint8.
E8M0: torch.dtype | None = getattr(torch, "float8_e8m0fnu", None)


def versions() -> dict[str, str]:
    """Return the toolchain's releases, for a report."""
    found = {
        "Python": platform.python_version(),
        "Torch": torch.__version__,
        "Triton": triton.__version__,
        "CUDA": torch.version.cuda,
        "HIP": torch.version.hip,
    }

    return {name: str(version) for name, version in found.items() if version}


def using_driver(driver: Any) -> contextlib.AbstractContextManager[Any]:
    """Put `driver` in the place of Triton's, which is not created."""
    holder = triton.runtime.driver

    return mock.patch.object(holder, "_active" if "_active" in vars(holder) else "active", driver)


def keeping_subnormals() -> contextlib.AbstractContextManager[Any]:
    """For NVIDIA's GPUs, an older Triton makes `div_rn` flush subnormals to zero."""
    nvidia = getattr(libtriton, "nvidia", None)

    if TRITON >= (3, 6) or not hasattr(nvidia, "set_nvvm_reflect_ftz"):
        return contextlib.nullcontext()

    return mock.patch.object(nvidia, "set_nvvm_reflect_ftz", lambda _: None)


def specialized_alignment() -> int:
    """Return the most bytes of a pointer's alignment that Triton compiles for.

    That is 16, unless a fork says otherwise: Iluvatar's has a `corex_divisibility` of 64.
    """
    sizes = (size for name, size in vars(triton.JITFunction).items() if "divisibility" in name)

    return max([16, *(size for size in sizes if isinstance(size, int))])


def default_cache_name() -> str:
    """Return the variable of `triton.runtime.cache` whose class Triton makes its caches from."""
    return "__cache_cls" if "__cache_cls" in vars(cache) else "FileCacheManager"


def cuobjdump() -> str:
    """Return the path of the disassembler that comes with Triton."""
    if hasattr(triton, "knobs"):
        return triton.knobs.nvidia.cuobjdump.path

    return str(Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump")


def launch_hooks() -> tuple[Any, Any]:
    """Return what Triton has its launcher call before and after each launch."""
    holder = triton.knobs.runtime if hasattr(triton, "knobs") else triton.compiler.CompiledKernel

    return getattr(holder, "launch_enter_hook", None), getattr(holder, "launch_exit_hook", None)
