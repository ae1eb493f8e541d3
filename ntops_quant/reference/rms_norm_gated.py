"""T3, in fp32."""

from typing import Any

import torch

from ntops_quant.reference.fp8_quant import fp8_quant_per_group


def rms_norm_gated(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    z: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    activation: str = "swish",
) -> Any:
    summed = x.float() if residual is None else x.float() + residual.float()
    gate: torch.Tensor | float = 1.0

    if z is not None:
        gate = z.float().sigmoid() * (1.0 if activation == "sigmoid" else z.float())

    h = summed if norm_before_gate else summed * gate
    groups = h.unflatten(-1, (-1, group_size or x.shape[-1]))
    y = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps)).flatten(-2)
    y = y * (1.0 if weight is None else weight.float()) + (0.0 if bias is None else bias.float())
    y = (y * gate if norm_before_gate else y).to(x.dtype)

    return y if residual is None else (y, summed.to(residual.dtype))


def rms_norm_gated_fp8(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    z: torch.Tensor | None = None,
    *,
    quant_group_size: int = 128,
    pow2_scale: bool = False,
    **options: Any,
) -> tuple[torch.Tensor, ...]:
    result = rms_norm_gated(x, weight, z, **options)
    y, *residual_out = result if isinstance(result, tuple) else (result,)

    return *fp8_quant_per_group(
        y, group_size=quant_group_size, pow2_scale=pow2_scale
    ), *residual_out
