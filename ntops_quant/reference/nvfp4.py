"""The NVFP4 casts."""

import torch

from ntops_quant.reference import formats


def nvfp4_quant(
    x: torch.Tensor, global_scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    amax = formats.block_amax(x, (1, 16))

    if global_scale is None:
        largest = x.float().abs().nan_to_num(0, torch.inf).max() if x.numel() else amax.sum()
        global_scale = torch.where(largest == 0, 1.0, formats.divide(largest, 2688.0))

    by_row = _by_row(global_scale, amax)
    ratio = amax / (6 * by_row)
    scales = formats.to_fp8(torch.where(ratio == 0, 1.0, ratio.clamp(min=2**-9)), "e4m3")
    values = x.float() / (scales.float() * by_row).repeat_interleave(16, -1)

    return formats.to_e2m1(values), scales, global_scale


def nvfp4_dequant(
    packed: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    factors = scales.float() * _by_row(global_scale, scales)

    return (formats.from_e2m1(packed) * factors.repeat_interleave(16, -1)).to(out_dtype)


def _by_row(global_scale: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    rows = like.shape[:-1]

    return (
        global_scale.flatten()
        .repeat_interleave(rows.numel() // global_scale.numel())
        .view(*rows, 1)
    )
