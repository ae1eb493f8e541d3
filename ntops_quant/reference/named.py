"""The GEMMs and layers that are named after a format. Their weights are plain tuples."""

from typing import Any

import torch
from torch import Tensor

from ntops_quant.reference import generic
from ntops_quant.reference.fp8_quant import fp8_quant_per_group
from ntops_quant.reference.weights import Fp8, Int4, Mxfp4

Block = tuple[int, int]

# fmt: off


def fp8_block_gemm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, block_a: Block = (1, 128),
    block_b: Block = (128, 128), bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    left, right = Fp8(a, scale_a, block_a), Fp8(b, scale_b, block_b)

    return generic.linear(left.matrix(..., out_dtype), right, bias=bias).to(out_dtype)


def fp8_grouped_gemm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor, *,
    block_a: Block = (1, 128), block_b: Block = (128, 128), bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    left, right = Fp8(a, scale_a, block_a), Fp8(b, scale_b, block_b)

    return generic.grouped_gemm(left.matrix(..., out_dtype), right, offs, bias=bias).to(out_dtype)


def fp8_linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, *, block: Block = (128, 128),
    bias: Tensor | None = None, pow2_scale: bool = False,
) -> Tensor:
    a, scale = fp8_quant_per_group(x, group_size=block[1], pow2_scale=pow2_scale)
    blocks: Any = {"block_a": (1, block[1]), "block_b": block}

    return fp8_block_gemm(a, weight, scale, weight_scale, bias=bias, out_dtype=x.dtype, **blocks)


def fp8_moe(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor,
    gate_up_scale: Tensor, down_scale: Tensor, *, block: Block = (128, 128),
    activation: str = "silu", limit: float | None = None, gate_cap: float = 4.0,
    up_cap: float | None = 25.0, pow2_scale: bool = False, expert_map: Tensor | None = None,
) -> Tensor:
    return generic.moe(
        x, topk_ids, topk_weights, Fp8(gate_up, gate_up_scale, block), Fp8(down, down_scale, block),
        activation=activation, limit=limit, gate_cap=gate_cap, up_cap=up_cap,
        expert_map=expert_map, input_quant="fp8_per_group", pow2_scale=pow2_scale,
    )


def mxfp4_grouped_gemm(
    x: Tensor, weight: Any, offs: Tensor | None = None, *, bias: Tensor | None = None
) -> Tensor:
    return generic.grouped_gemm(x, Mxfp4(*weight), offs, bias=bias)


def mxfp4_moe(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Any, down: Any, *,
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None, alpha: float = 1.702,
    limit: float = 7.0, expert_map: Tensor | None = None, activation: str = "swigluoai",
    gate_cap: float = 4.0, up_cap: float | None = 25.0,
) -> Tensor:
    gate_up, down = Mxfp4(*gate_up), Mxfp4(*down)

    return generic.moe(**locals())


def int4_linear(x: Tensor, weight: Any, *, bias: Tensor | None = None) -> Tensor:
    return generic.linear(x, Int4(*weight), bias=bias)


def int4_grouped_gemm(
    x: Tensor, weight: Any, offs: Tensor | None = None, *, bias: Tensor | None = None
) -> Tensor:
    return generic.grouped_gemm(x, Int4(*weight), offs, bias=bias)


def int4_moe(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Any, down: Any, *,
    activation: str = "silu", limit: float | None = None, gate_cap: float = 4.0,
    up_cap: float | None = 25.0, expert_map: Tensor | None = None,
) -> Tensor:
    gate_up, down = Int4(*gate_up), Int4(*down)

    return generic.moe(**locals())
