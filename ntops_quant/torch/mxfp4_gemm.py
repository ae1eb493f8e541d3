"""T1, the MXFP4 W4A16 grouped expert GEMM, and gpt-oss's expert layer."""

import torch

from ntops_quant import runtime
from ntops_quant.formats.mxfp4.weight import Mxfp4Weight
from ntops_quant.layers import Activation
from ntops_quant.torch import generic


@runtime.public
def mxfp4_grouped_gemm(
    x: torch.Tensor,
    weight: Mxfp4Weight,
    offs: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """This is `grouped_gemm` on weights from `pack_mxfp4_weight`."""
    Mxfp4Weight.check("weight", weight)

    return generic.grouped_gemm(
        x, weight, offs, bias=bias, out=out, batch_invariant=batch_invariant
    )


@runtime.public
def mxfp4_moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: Mxfp4Weight,
    down: Mxfp4Weight,
    *,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    expert_map: torch.Tensor | None = None,
    activation: str = "swigluoai",
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
) -> torch.Tensor:
    """This is `moe` on weights from `pack_mxfp4_weight`, with gpt-oss's activation by default.

    An activation that does not clamp takes the default `limit` for none.
    """
    options = dict(locals())
    Mxfp4Weight.check("gate_up", gate_up)
    Mxfp4Weight.check("down", down)
    options["limit"] = limit_for(activation, limit)

    return generic.moe(**options)


def limit_for(activation: str, limit: float) -> float | None:
    """gpt-oss's limit is the default, so it means none to an activation that does not clamp."""
    return None if limit == 7.0 and not Activation.takes(activation, "limit") else limit
