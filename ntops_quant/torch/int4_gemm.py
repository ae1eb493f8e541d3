"""The GEMMs of INT4 weights: a linear layer, a grouped GEMM, and an expert layer."""

import torch

from ntops_quant import runtime
from ntops_quant.formats.int4.weight import Int4Weight
from ntops_quant.torch import generic


@runtime.public
def int4_linear(
    x: torch.Tensor,
    weight: Int4Weight,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """This is `linear` on weights from `pack_int4_weight`."""
    Int4Weight.check("weight", weight, "NK")

    return generic.linear(x, weight, bias=bias, out=out, batch_invariant=batch_invariant)


@runtime.public
def int4_grouped_gemm(
    x: torch.Tensor,
    weight: Int4Weight,
    offs: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """This is `grouped_gemm` on weights from `pack_int4_weight`."""
    Int4Weight.check("weight", weight)

    return generic.grouped_gemm(x, weight, offs, bias=bias, out=out)


@runtime.public
def int4_moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: Int4Weight,
    down: Int4Weight,
    *,
    activation: str = "silu",
    limit: float | None = None,
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
    expert_map: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """This is `moe` on weights from `pack_int4_weight`."""
    options = dict(locals())
    Int4Weight.check("gate_up", gate_up)
    Int4Weight.check("down", down)

    return generic.moe(**options)
