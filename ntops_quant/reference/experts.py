"""What the expert layers have in common: each expert in turn, in float64."""

from collections.abc import Callable

import torch

Projection = Callable[[torch.Tensor, int], torch.Tensor]  # Of rows in `x.dtype`, by an expert.


def activate(
    h: torch.Tensor,
    name: str,
    limit: float | None,
    gate_cap: float,
    up_cap: float | None,
    alpha: float = 1.0,
) -> torch.Tensor:
    gate, up = (h[:, 0::2], h[:, 1::2]) if name == "swigluoai" else h.chunk(2, 1)

    if name == "situ":
        up = up if up_cap is None else up_cap * (up / up_cap).tanh()

        return gate_cap * (gate / gate_cap).tanh() * gate.sigmoid() * up

    if name != "silu" and limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)

    return (
        gate * (alpha * gate).sigmoid() * (up + 1)
        if name == "swigluoai"
        else gate * gate.sigmoid() * up
    )


def layer(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None,
    experts: int,
    first: Projection,
    second: Projection,
) -> torch.Tensor:
    """`first` includes the activation. Its results, and each route's, are rounded to `x.dtype`."""
    tokens = x.reshape(-1, x.shape[-1])
    ids, weights = (t.reshape(len(tokens), t.shape[-1]) for t in (topk_ids, topk_weights))
    y = torch.zeros_like(tokens, dtype=torch.float64)

    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids * known], -1)

    for expert in ids[(ids >= 0) & (ids < experts)].unique().tolist():
        token, choice = (ids == expert).nonzero(as_tuple=True)
        result = second(first(tokens[token], expert).to(x.dtype), expert)
        y.index_add_(0, token, (result * weights[token, choice, None]).to(x.dtype).double())

    return y.to(x.dtype).view(x.shape)
