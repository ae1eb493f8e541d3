"""The MXFP4 expert layer."""

import torch

from ntops_quant.reference import experts
from ntops_quant.reference.mxfp4_grouped_gemm import mxfp4_grouped_gemm

Checkpoint = tuple[torch.Tensor, torch.Tensor]


def mxfp4_moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: Checkpoint,
    down: Checkpoint,
    *,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    expert_map: torch.Tensor | None = None,
    activation: str = "swigluoai",
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
) -> torch.Tensor:
    """The weights are `(blocks, scales)`. Activations and each route's result are in `x.dtype`."""

    def first(rows: torch.Tensor, expert: int) -> torch.Tensor:
        h = _project(rows, gate_up, gate_up_bias, expert)

        return experts.activate(h, activation, limit, gate_cap, up_cap, alpha)

    def second(rows: torch.Tensor, expert: int) -> torch.Tensor:
        return _project(rows, down, down_bias, expert)

    return experts.layer(x, topk_ids, topk_weights, expert_map, len(down[0]), first, second)


def _project(
    x: torch.Tensor, weight: Checkpoint, bias: torch.Tensor | None, expert: int
) -> torch.Tensor:
    one = slice(expert, expert + 1)
    bias = None if bias is None else bias[one]

    return mxfp4_grouped_gemm(x[None].double(), (weight[0][one], weight[1][one]), bias=bias)[0]
