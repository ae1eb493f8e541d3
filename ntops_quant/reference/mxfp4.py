"""The MXFP4 casts."""

import torch

from ntops_quant.reference import formats


def mxfp4_quant(x: torch.Tensor, *, scale_mode: str = "floor") -> tuple[torch.Tensor, torch.Tensor]:
    amax = formats.block_amax(x, (1, 32))
    size = formats.divide(amax, 6.0) if scale_mode == "ceil" else amax
    fraction, exponent = torch.frexp(size)  # The fraction is at least 0.5, and below 1.

    if scale_mode == "ceil":
        exponent = exponent - (fraction == 0.5).int()
    else:
        exponent = exponent - 3 + ((fraction >= 0.875) & (scale_mode == "even"))

    scales = torch.where(size == 0, 0, exponent.clamp(-127, 127) + 127).to(torch.uint8)
    values = x.float() * formats.per_element(254 - scales, x.shape, (1, 32))

    return formats.to_e2m1(values), scales.masked_fill(amax.isnan(), 255)


def mxfp4_dequant(
    packed: torch.Tensor, scales: torch.Tensor, *, out_dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    values = formats.from_e2m1(packed)

    return (values * formats.per_element(scales, values.shape, (1, 32))).to(out_dtype)
