"""Fake quantization. Autograd gives these the straight-through gradient."""

import torch

from ntops_quant.reference import formats
from ntops_quant.reference.fp8_quant import fp8_dequant, fp8_quant_per_tensor


def fake_quant(
    x: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None = None,
    *,
    qmin: int = -8,
    qmax: int = 7,
    axis: int | None = None,
) -> torch.Tensor:
    shape = [-1 if axis is not None and i == axis % x.ndim else 1 for i in range(x.ndim)]
    scale = scale.detach().reshape(shape)
    shift = 0.0 if zero_point is None else zero_point.float().reshape(shape)
    codes = (x.detach().float() * formats.divide(1.0, scale)).round() + shift
    y = ((codes.clamp(qmin, qmax) - shift) * scale).to(x.dtype)

    return _straight_through(x, y, (codes >= qmin) & (codes <= qmax))


def fake_quant_fp8(x: torch.Tensor, scale: torch.Tensor, *, fmt: str = "e4m3") -> torch.Tensor:
    values, scale = x.detach().float(), scale.detach().reshape(())
    y = fp8_dequant(*fp8_quant_per_tensor(values, scale, fmt=fmt), out_dtype=x.dtype)

    return _straight_through(x, y, (values / scale).abs() <= torch.finfo(formats.FP8[fmt]).max)


def _straight_through(x: torch.Tensor, y: torch.Tensor, passes: torch.Tensor) -> torch.Tensor:
    passed = torch.where(passes, x, 0)

    return y - (passed.detach() - passed)
