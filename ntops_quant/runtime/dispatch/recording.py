"""Collects the allocations and launches of one call of a wrapper."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ntops_quant.runtime.dispatch import device

STREAM = object()  # Stands for the current stream among a launch's arguments.


class TensorMap(NamedTuple):
    """Stands for the encoded descriptor of `base`."""

    base: torch.Tensor
    encode: Callable[[int], Any]  # It takes the address.


class Launch(NamedTuple):
    call: Callable[..., None]
    arguments: Sequence[Any]  # A replay passes addresses in place of the tensors.
    owner: Any = None  # What must stay alive for the arguments to be valid.


@dataclasses.dataclass
class Recording:
    allocations: list[torch.Tensor] = dataclasses.field(default_factory=list)
    launches: list[Launch] = dataclasses.field(default_factory=list)
    repeatable: bool = True
    asks_for_capture: bool = False


current: contextvars.ContextVar[Recording | None] = contextvars.ContextVar(
    "recording", default=None
)


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    token = current.set(recording := Recording())

    try:
        yield recording
    finally:
        current.reset(token)


def empty(
    like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Allocate on `like`'s device. Wrappers allocate nothing otherwise, and fill it by kernels."""
    tensor = like.new_empty(shape, dtype=dtype)

    if recording := current.get():
        recording.allocations.append(tensor)

    return tensor


def note(launch: Launch | None) -> None:
    """`None` is a launch that cannot be repeated."""
    if recording := current.get():
        if launch is None:
            recording.repeatable = False
        else:
            recording.launches.append(launch)


def is_captured(tensor: torch.Tensor) -> bool:
    """Say whether a CUDA graph is capturing this call. A wrapper that asks runs in each capture."""
    captured = tensor.is_cuda and device.functions().capturing()

    if recording := current.get():
        recording.asks_for_capture = True
        recording.repeatable &= not captured

    return captured
