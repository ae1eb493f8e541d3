"""T1: dequantize each expert, then multiply in float64."""

import torch

from ntops_quant.reference import formats


def mxfp4_grouped_gemm(
    x: torch.Tensor,
    weight: tuple[torch.Tensor, torch.Tensor],
    offs: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`weight` is the checkpoint's `(blocks, scales)`. Rows from `offs[-1]` on are zero."""
    blocks, scales = weight
    y = x.new_zeros((*x.shape[:-1], blocks.shape[1]))
    ends = [] if offs is None else [0, *offs.tolist()]

    for expert in range(len(blocks)):
        rows = expert if offs is None else slice(ends[expert], ends[expert + 1])
        codes = formats.from_e2m1(blocks[expert].flatten(1)).double()
        values = codes * formats.from_e8m0(scales[expert]).repeat_interleave(32, 1)
        y[rows] = x[rows].double() @ values.T + (0 if bias is None else bias[expert])

    return y
