"""The expert layer: each expert in turn, in float64."""

import torch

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
) -> torch.Tensor:
    """The weights are `(blocks, scales)`. Activations and each route's result are in `x.dtype`."""
    tokens = x.reshape(-1, x.shape[-1]).double()
    ids, weights = (t.reshape(len(tokens), t.shape[-1]) for t in (topk_ids, topk_weights))
    y = torch.zeros_like(tokens)

    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids * known], -1)

    for expert in ids[(ids >= 0) & (ids < len(down[0]))].unique().tolist():
        token, choice = (ids == expert).nonzero(as_tuple=True)
        h = _project(tokens[token], gate_up, gate_up_bias, expert)

        if activation == "silu":
            gate, up = h.chunk(2, 1)
            a = gate * gate.sigmoid() * up
        else:
            gate, up = h[:, 0::2].clamp(max=limit), h[:, 1::2].clamp(-limit, limit)
            a = gate * (alpha * gate).sigmoid() * (up + 1)

        result = _project(a.to(x.dtype).double(), down, down_bias, expert)
        y.index_add_(0, token, (result * weights[token, choice, None]).to(x.dtype).double())

    return y.to(x.dtype).view(x.shape)


def _project(
    x: torch.Tensor, weight: Checkpoint, bias: torch.Tensor | None, expert: int
) -> torch.Tensor:
    one = slice(expert, expert + 1)
    bias = None if bias is None else bias[one]

    return mxfp4_grouped_gemm(x[None], (weight[0][one], weight[1][one]), bias=bias)[0]
