"""How far the wrappers go in this thread, and which path the user asks for."""

import contextlib
import contextvars
import enum
import functools
import os
from collections.abc import Iterator

import torch


class Mode(enum.Enum):
    RUN = enum.auto()
    COMPILE = enum.auto()  # Kernels are built and loaded, and not launched.
    ALLOCATE = enum.auto()  # Arguments are checked and results allocated; sizes may be symbolic.


current = contextvars.ContextVar("mode", default=Mode.RUN)

_ON, _OFF = ("1", "true", "on", "yes"), ("0", "false", "off", "no")

# The variable's bytes, for a plan to compare. `os.environ.get` would take a tenth of its time.
raw_portable = functools.partial(os.environ._data.get, b"NTOPS_QUANT_PORTABLE")  # type: ignore[attr-defined]


@contextlib.contextmanager
def only(mode: Mode) -> Iterator[None]:
    token = current.set(mode)

    try:
        yield
    finally:
        current.reset(token)


def portable() -> bool:
    """Say whether `NTOPS_QUANT_PORTABLE` turns the Hopper-only paths off."""
    value = os.environ.get("NTOPS_QUANT_PORTABLE", "")

    if (word := value.strip().lower()) not in (*_ON, *_OFF, ""):
        raise ValueError(
            f"NTOPS_QUANT_PORTABLE must be one of {', '.join(_ON + _OFF)}; got {value!r}."
        )

    return word in _ON


def computes(result: torch.Tensor) -> bool:
    """Say whether a wrapper goes on to fill `result`. Only then may it branch on a row count."""
    return current.get() is not Mode.ALLOCATE and result.numel() > 0
