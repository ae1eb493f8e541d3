"""T3, in fp32."""

from typing import Any

import torch


def rms_norm_gated(
    x: torch.Tensor,
    weight: torch.Tensor,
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
    y = y * weight.float() + (0.0 if bias is None else bias.float())
    y = (y * gate if norm_before_gate else y).to(x.dtype)

    return y if residual is None else (y, summed.to(residual.dtype))
