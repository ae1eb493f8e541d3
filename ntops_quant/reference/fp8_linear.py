"""The block-FP8 linear layer: the group cast, then T2."""

import torch

from ntops_quant.reference.fp8_block_gemm import fp8_block_gemm
from ntops_quant.reference.fp8_quant import fp8_quant_per_group


def fp8_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    *,
    block: tuple[int, int] = (128, 128),
    bias: torch.Tensor | None = None,
    pow2_scale: bool = False,
) -> torch.Tensor:
    a, scale = fp8_quant_per_group(
        x.reshape(-1, x.shape[-1]), group_size=block[1], pow2_scale=pow2_scale
    )
    y = fp8_block_gemm(
        a,
        weight,
        scale,
        weight_scale,
        block_a=(1, block[1]),
        block_b=block,
        bias=bias,
        out_dtype=x.dtype,
    )

    return y.view(*x.shape[:-1], len(weight))
