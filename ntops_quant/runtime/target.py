"""What a device offers, as far as the choice of kernel and tile depends on it."""

import contextvars
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from ntops_quant.runtime import mode
from ntops_quant.runtime.compat import TRITON
from ntops_quant.runtime.compiler import storage
from ntops_quant.runtime.fallbacks import report_fallback


class Target(NamedTuple):
    processors: int
    shared_bytes: int  # The most shared memory that one program may take.
    fp8_dot: bool = False  # FP8 types, in casts and on the tensor cores.
    ptx: bool = False  # Inline assembly for Hopper.
    interpreted: bool = False
    tma: bool = False  # With it come the other things that the Hopper back end needs.
    dependent_launch: bool = False
    free_joins: bool = TRITON >= (3, 3)  # Whether `join` and `permute` only rename registers.
    warp_size: int = 32
    most_threads: int = 512  # Of one program. MetaX's chips allow no more.
    name: str = ""  # Of a device that has no tile rules of its own.

    @property
    def most_warps(self) -> int:
        return self.most_threads // self.warp_size

    def portable(self) -> "Target":
        return self._replace(fp8_dot=False, ptx=False, tma=False, dependent_launch=False)


HOPPER = Target(132, 232448)

if TRITON >= (3, 6):
    HOPPER = HOPPER._replace(fp8_dot=True, ptx=True, dependent_launch=True, most_threads=1024)

# The Hopper back end is written in Gluon, which still changes from release to release.
if (3, 6) <= TRITON <= (3, 9):
    HOPPER = HOPPER._replace(tma=True)

# What `meta` tensors stand for.
assumed = contextvars.ContextVar("assumed", default=HOPPER)


def target_of(device: torch.device) -> Target:
    """Describe `device`. `NTOPS_QUANT_PORTABLE=1` turns the Hopper-only paths off."""
    target = assumed.get() if device.type == "meta" else _detect(device)

    if mode.portable():
        return target.portable()

    return target


@functools.cache
def _detect(device: torch.device) -> Target:
    # The interpreter takes Hopper's tiles, so that a CPU checks the code that a GPU runs.
    if device.type == "cpu" or os.environ.get("TRITON_INTERPRET") == "1":
        return HOPPER._replace(ptx=False, dependent_launch=False, interpreted=True)

    with storage.checked_cache():
        driver = triton.runtime.driver.active
        limits = _ask(driver.utils, "get_device_properties", _limits_by_torch, device.index)
        chip = _ask(driver, "get_current_target", _target_by_torch)

    sizes = {"processors": limits["multiprocessor_count"], "shared_bytes": limits["max_shared_mem"]}

    # Other makers' chips report capabilities too; Hygon's is (9, 3).
    name = torch.cuda.get_device_name(device)
    nvidia = chip.backend == "cuda" and "NVIDIA" in name

    if nvidia and torch.cuda.get_device_capability(device) == (9, 0):
        if not (HOPPER.tma or mode.portable()):
            path = "slower Triton back end" if HOPPER.ptx else "slower portable path"
            report_fallback(
                f"{name} takes the {path}: the Hopper back end needs Triton 3.6 to 3.9;"
                f" got {triton.__version__}."
            )

        if HOPPER.ptx:
            return HOPPER._replace(**sizes)

    return Target(**sizes, warp_size=chip.warp_size, name=name)


def _ask(owner: Any, name: str, by_torch: Callable[..., Any], *arguments: Any) -> Any:
    """Hygon's Triton may fail to describe its device. Torch then answers, to the compiler too."""
    try:
        return getattr(owner, name)(*arguments)
    except Exception as error:  # A vendor's driver may raise anything.
        answer = by_torch(*arguments)
        setattr(owner, name, by_torch)
        report_fallback(f"Triton's `{name}` failed ({error!r}). Torch says: {answer}.")

        return answer


def _limits_by_torch(index: int) -> dict[str, Any]:
    """Torch 2.5 does not know the shared memory, so take the least that such a chip has."""
    properties = torch.cuda.get_device_properties(index)
    shared = getattr(properties, "shared_memory_per_block", 65536 if torch.version.hip else 49152)

    return {"multiprocessor_count": properties.multi_processor_count, "max_shared_mem": shared}


def _target_by_torch() -> GPUTarget:
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    warp_size = getattr(properties, "warp_size", 64 if torch.version.hip else 32)

    if torch.version.hip:
        return GPUTarget("hip", properties.gcnArchName.partition(":")[0], warp_size)

    return GPUTarget("cuda", 10 * properties.major + properties.minor, warp_size)
