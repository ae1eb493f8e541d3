"""Argument checks. They read metadata only, so none waits for the GPU."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import NoReturn

import torch

from ntops_quant import runtime, views
from ntops_quant.runtime import compat

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
PARAMETERS = (*FLOATS, torch.float64)
INDICES = (torch.int32, torch.int64)
FP8_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
FP8_DTYPES = {fmt: dtype for dtype, fmt in FP8_FORMATS.items()}
E8M0 = (torch.uint8,) if compat.E8M0 is None else (torch.uint8, compat.E8M0)


def fail(name: str, expected: str, got: object, error: type[Exception] = ValueError) -> NoReturn:
    raise error(f"`{name}` must {expected}; got {got}.")


def tensor(
    name: str,
    value: object,
    dtypes: Collection[torch.dtype],
    shape: Sequence[int | str] | None = None,
    device: torch.device | None = None,
    why: str = "",
) -> None:
    """Check a tensor argument. A string in `shape` names an axis of any size."""
    if not isinstance(value, torch.Tensor):
        fail(name, "be a tensor", type(value).__name__, TypeError)

    if value.dtype not in dtypes:
        fail(name, f"have dtype {' or '.join(map(str, dtypes))}", value.dtype, TypeError)

    if shape is not None and not _matches(value.shape, shape):
        sizes = ", ".join(map(str, shape)) + "," * (len(shape) == 1)
        fail(name, f"have shape ({sizes}){why}", tuple(value.shape))

    if device is None:
        if value.device.type not in ("cuda", "cpu", "meta"):
            fail(name, "be on a CUDA device or the CPU", value.device)
    elif value.device != device:
        fail(name, f"be on {device}, like the other tensors", value.device)


def rows(
    name: str, value: torch.Tensor, dtypes: Collection[torch.dtype], multiple: int = 1
) -> None:
    """Check a tensor that has any leading axes before a row of a `multiple` of elements."""
    tensor(name, value, dtypes)

    if value.ndim == 0:
        fail(name, "have at least one axis", "a scalar")

    if value.shape[-1] % multiple or not value.shape[-1]:
        expected = (
            "positive width"
            if multiple == 1
            else f"width that is a positive multiple of {multiple}"
        )
        fail(name, f"have a {expected}", f"shape {tuple(value.shape)}")


def parameter(name: str, value: object, shape: Sequence[int], device: torch.device) -> None:
    """Check an optional tensor of any float dtype."""
    if value is not None:
        tensor(name, value, PARAMETERS, shape, device)


def matrices(name: str, value: torch.Tensor) -> None:
    """Check the shape of a weight, which may have a first axis of experts."""
    if value.ndim not in (2, 3) or not value.numel():
        fail(name, "have two or three axes, none empty", f"shape {tuple(value.shape)}")


def single(
    name: str,
    value: torch.Tensor,
    device: torch.device,
    dtypes: Collection[torch.dtype] = (torch.float32,),
) -> None:
    tensor(name, value, dtypes, device=device)

    if value.numel() != 1:
        fail(name, "have one element", f"shape {tuple(value.shape)}")


def group_size(name: str, value: int, width: int) -> int:
    """Check the size of the groups in a row of `width`, and return it with -1 resolved."""
    if not (isinstance(value, int) and (value > 0 or value == -1)):
        fail(name, "be a positive integer, or -1 for the whole row", repr(value))

    return width if value == -1 else min(value, width)


def writable(name: str, value: torch.Tensor) -> None:
    """Refuse a view, such as an expanded one, whose elements may share memory."""
    reach = 0

    if not runtime.computes(value):
        return

    for stride, size in sorted(zip(value.stride(), value.shape, strict=True)):
        if size > 1 and stride <= reach:
            got = f"shape {tuple(value.shape)} with strides {value.stride()}"
            fail(name, "not overlap itself, since it is written in place", got)

        reach += stride * (size - 1)


def result(
    out: torch.Tensor | None,
    like: torch.Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    name: str = "out",
) -> torch.Tensor:
    """Return a checked `out`, whose leading axes can be viewed as one, or else a new tensor."""
    if out is None:
        return runtime.empty(like, shape, dtype)

    tensor(name, out, (dtype,), shape, like.device)
    writable(name, out)

    if runtime.computes(out) and views.rows(out).ndim > 2:
        fail(name, "have evenly spaced rows", f"strides {out.stride()}")

    return out


def word_aligned(name: str, value: torch.Tensor) -> None:
    """Check that the rows of a tensor of bytes can be read as 32-bit words."""
    if value.stride(-1) != 1 or any(
        at % 4 for at in (value.storage_offset(), *value.stride()[:-1])
    ):
        got = f"strides {value.stride()} at offset {value.storage_offset()}"
        fail(name, "have contiguous rows that start on 4-byte boundaries", got)


def number(name: str, value: float, positive: bool = False) -> None:
    if not isinstance(value, numbers.Real):
        fail(name, "be a number", type(value).__name__, TypeError)

    if not (value > 0 if positive else math.isfinite(value)):
        fail(name, "be positive" if positive else "be finite", value)


def choice(name: str, value: object, options: Collection[object]) -> None:
    if value not in tuple(options):
        fail(name, f"be one of {', '.join(map(repr, options))}", repr(value))


def block(name: str, value: Sequence[int]) -> None:
    if not (
        isinstance(value, Sequence)
        and len(value) == 2
        and all(isinstance(size, int) and (size > 0 or size == -1) for size in value)
    ):
        fail(name, "be two integers, each positive or -1 for the whole axis", repr(value))


def _matches(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    return len(sizes) == len(shape) and all(
        isinstance(wanted, str) or size == wanted for size, wanted in zip(sizes, shape, strict=True)
    )
