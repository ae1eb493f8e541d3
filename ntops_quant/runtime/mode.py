"""How far the wrappers go in this thread."""

import contextlib
import contextvars
import enum
from collections.abc import Iterator

import torch


class Mode(enum.Enum):
    RUN = enum.auto()
    COMPILE = enum.auto()  # Kernels are built and loaded, and not launched.
    ALLOCATE = enum.auto()  # Arguments are checked and results allocated; sizes may be symbolic.


current = contextvars.ContextVar("mode", default=Mode.RUN)


@contextlib.contextmanager
def only(mode: Mode) -> Iterator[None]:
    token = current.set(mode)

    try:
        yield
    finally:
        current.reset(token)


def computes(result: torch.Tensor) -> bool:
    """Say whether a wrapper goes on to fill `result`. Only then may it branch on a row count."""
    return current.get() is not Mode.ALLOCATE and result.numel() > 0
