"""T2: dequantize both operands, then multiply in float64."""

import torch

from ntops_quant.reference import formats


def fp8_block_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    block_a: tuple[int, int] = (1, 128),
    block_b: tuple[int, int] = (128, 128),
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    y = _dequantize(a, scale_a, block_a) @ _dequantize(b, scale_b, block_b).T

    return (y if bias is None else y + bias).to(out_dtype)


def _dequantize(codes: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    return codes.double() * formats.per_element(scales, codes.shape, block)
