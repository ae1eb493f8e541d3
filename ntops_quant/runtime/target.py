"""What a device offers, as far as the choice of kernel and tile depends on it."""

import contextvars
import functools
import os
from typing import NamedTuple

import torch
import triton

from ntops_quant.runtime.compat import TRITON
from ntops_quant.runtime.compiler import storage


class Target(NamedTuple):
    processors: int
    shared_bytes: int  # The most shared memory that one program may take.
    native: bool  # FP8 types and TMA.
    ptx: bool  # Hopper's inline assembly and dependent launch.
    interpreted: bool = False


HOPPER = Target(processors=132, shared_bytes=232448, native=True, ptx=True)

# What `meta` tensors stand for.
assumed = contextvars.ContextVar("assumed", default=HOPPER)


def target_of(device: torch.device) -> Target:
    """Describe `device`. `NTOPS_QUANT_PORTABLE=1` turns the Hopper-only paths off."""
    target = assumed.get() if device.type == "meta" else _detect(device)

    if os.environ.get("NTOPS_QUANT_PORTABLE", "0") not in ("", "0"):
        return target._replace(native=False, ptx=False)

    return target


@functools.cache
def _detect(device: torch.device) -> Target:
    # The interpreter takes Hopper's tiles, so that a CPU checks the code that a GPU runs.
    if device.type == "cpu" or os.environ.get("TRITON_INTERPRET") == "1":
        return HOPPER._replace(ptx=False, interpreted=True)

    with storage.checked_cache():
        limits = triton.runtime.driver.active.utils.get_device_properties(device.index)

    hopper = torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0)
    hopper &= TRITON >= (3, 6)

    return Target(limits["multiprocessor_count"], limits["max_shared_mem"], hopper, hopper)
