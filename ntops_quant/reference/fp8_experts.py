"""T2 by expert, and the block-FP8 expert layer."""

import itertools

import torch

from ntops_quant.reference import experts
from ntops_quant.reference.fp8_block_gemm import fp8_block_gemm
from ntops_quant.reference.fp8_quant import fp8_quant_per_group


def fp8_grouped_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    offs: torch.Tensor,
    *,
    block_a: tuple[int, int] = (1, 128),
    block_b: tuple[int, int] = (128, 128),
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """Rows from `offs[-1]` on are zero."""
    y = a.new_zeros((len(a), b.shape[1]), dtype=out_dtype)

    for expert, ends in enumerate(itertools.pairwise([0, *offs.tolist()])):
        if len(a[rows := slice(*ends)]):
            y[rows] = fp8_block_gemm(
                *(a[rows], b[expert], scale_a[rows], scale_b[expert]),
                block_a=block_a,
                block_b=block_b,
                bias=None if bias is None else bias[expert],
                out_dtype=out_dtype,
            )

    return y


def fp8_moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    gate_up_scale: torch.Tensor,
    down_scale: torch.Tensor,
    *,
    block: tuple[int, int] = (128, 128),
    activation: str = "silu",
    limit: float | None = None,
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
    pow2_scale: bool = False,
    expert_map: torch.Tensor | None = None,
) -> torch.Tensor:
    def project(rows: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        a, scale_a = fp8_quant_per_group(rows, group_size=block[1], pow2_scale=pow2_scale)

        return fp8_block_gemm(
            a, weight, scale_a, scale, block_a=(1, block[1]), block_b=block, out_dtype=torch.float64
        )

    def first(rows: torch.Tensor, expert: int) -> torch.Tensor:
        h = project(rows, gate_up[expert], gate_up_scale[expert])

        return experts.activate(h, activation, limit, gate_cap, up_cap)

    def second(rows: torch.Tensor, expert: int) -> torch.Tensor:
        return project(rows, down[expert], down_scale[expert])

    return experts.layer(x, topk_ids, topk_weights, expert_map, len(down), first, second)
