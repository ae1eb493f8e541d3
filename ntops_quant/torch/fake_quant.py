"""Fake quantization for training, with the straight-through gradient."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ntops_quant import checks, runtime, tuning, views
from ntops_quant.formats import scales
from ntops_quant.kernels.casts.fake_quant import premake

_ZERO_POINTS = (*checks.INDICES, torch.int16, torch.int8, torch.uint8)


@runtime.public
def fake_quant_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    scale: torch.Tensor | float,
    zero_point: torch.Tensor | int | None = None,
    *,
    qmin: int = 0,
    qmax: int = 0,
    axis: int | None = None,
    fmt: str = "int",
) -> torch.Tensor:
    """Return the gradient of the two below. It finds the mask again, so they store none."""
    return _launch(grad, x, scale, zero_point, fmt, qmin, qmax, axis)


@runtime.public(backward=fake_quant_backward)
def fake_quant(
    x: torch.Tensor,
    scale: torch.Tensor | float,
    zero_point: torch.Tensor | int | None = None,
    *,
    qmin: int = -8,
    qmax: int = 7,
    axis: int | None = None,
) -> torch.Tensor:
    """Return `(clamp(u, qmin, qmax) - zero_point) * scale` in `x.dtype`.

    Here `u = round(x * (1 / scale)) + zero_point`, with ties to even. The gradient reaches `x`
    where `qmin <= u <= qmax`. The scale gets none.

    Args:
        x: bf16, fp16 or fp32, of any shape.
        scale: fp32: one element or, with `axis`, one for each index along that axis.
        zero_point: Integers, shaped like `scale`.
        qmin: The least integer of the format.
        qmax: The greatest.
        axis: The axis of `x` along which the scales differ; None for one scale.
    """
    return _launch(None, x, scale, zero_point, "int", qmin, qmax, axis)


@runtime.public(backward=fake_quant_backward)
def fake_quant_fp8(
    x: torch.Tensor, scale: torch.Tensor | float, *, fmt: str = "e4m3"
) -> torch.Tensor:
    """Return `fp8_dequant(*fp8_quant_per_tensor(x, scale))` in `x.dtype`.

    The gradient reaches `x` where `|x / scale|` is at most the format's largest value. The scale
    gets none.

    Args:
        x: bf16, fp16 or fp32, of any shape.
        scale: One fp32 element.
        fmt: "e4m3" or "e5m2".
    """
    checks.choice("fmt", fmt, checks.FP8_DTYPES)

    return _launch(None, x, scale, None, fmt)


def _launch(
    grad: torch.Tensor | None,
    x: torch.Tensor,
    scale: Any,
    zero_point: Any,
    fmt: str,
    qmin: int = 0,
    qmax: int = 0,
    axis: int | None = None,
) -> torch.Tensor:
    checks.tensor("x", x, checks.FLOATS)

    if not (isinstance(qmin, int) and isinstance(qmax, int) and -(2**24) <= qmin <= qmax <= 2**24):
        checks.fail(
            "qmin` and `qmax", "be integers in order, within ±2^24", f"{qmin!r} and {qmax!r}"
        )

    if axis is not None and not (isinstance(axis, int) and -x.ndim <= axis < x.ndim):
        checks.fail("axis", f"be an axis of `x`, which has {x.ndim}", repr(axis))

    def checked(name: str, value: Any, dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
        if axis is None:
            return scales.single(name, value, x.device, dtypes)

        checks.tensor(name, value, dtypes, (x.shape[axis],), x.device, f" for axis {axis}")

        return value.detach()

    scale = checked("scale", scale, (torch.float32,))
    zero_point = None if zero_point is None else checked("zero_point", zero_point, _ZERO_POINTS)
    y = runtime.empty(x, x.shape)

    if not runtime.computes(y):
        return y

    width, viewed = _layout(x, axis)
    channels = [viewed(tensor) for tensor in (scale, zero_point) if tensor is not None]
    channels = views.merge_leading(channels)
    target = runtime.target_of(x.device)
    runtime.kernel(
        premake,
        target,
        leading=channels[0].ndim - 1,
        width=width,
        by="" if axis is None else "row" if channels[0].shape[-1] == 1 else "column",
        fmt=fmt,
        qmin=qmin,
        qmax=qmax,
        native=target.fp8_dot,
        **tuning.cast(x.numel(), width, False)._asdict(),
    )(
        y=y.view(-1, width),
        x=x.reshape(-1, width),
        grad=None if grad is None else grad.reshape(-1, width),
        scale=channels[0],
        zero_point=None if zero_point is None else channels[1],
    )

    return y


def _layout(x: torch.Tensor, axis: int | None) -> tuple[int, Callable[..., torch.Tensor]]:
    """Return the width of the kernel's rows, and what views a scale as the kernel takes it.

    A kernel is built for each width, so the last axis is preferred to a product of several.
    """
    if axis is None:
        return views.elements(x).shape[-1], lambda scale: scale.view(1, 1)

    if (axis := axis % x.ndim) == x.ndim - 1 > 0 and x.shape[-1] > 1:
        return x.shape[-1], lambda scale: scale[None]

    inner = math.prod(x.shape[axis + 1 :])
    width = x.shape[-1] if axis < x.ndim - 1 and x.shape[-1] % 16 == 0 else inner
    sizes = math.prod(x.shape[:axis]), -1, inner // width, 1

    return width, lambda scale: scale[None, :, None, None].expand(sizes)
