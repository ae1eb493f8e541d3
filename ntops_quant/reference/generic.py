"""The layers on the weights of `weights.py`: dequantize each expert, and multiply in float64."""

import torch
from torch import Tensor

from ntops_quant.reference.fp8_quant import fp8_quant_per_group, fp8_quant_per_token
from ntops_quant.reference.weights import Fp8, Weight, Which


def linear(
    x: Tensor, weight: Weight, *, bias: Tensor | None = None, input_quant: str | None = None,
    pow2_scale: bool = False,
) -> Tensor:  # fmt: skip
    return _product(x, weight, ..., bias, input_quant, pow2_scale).to(x.dtype)


def grouped_gemm(
    x: Tensor, weight: Weight, offs: Tensor | None = None, *, bias: Tensor | None = None,
    input_quant: str | None = None, pow2_scale: bool = False,
) -> Tensor:  # fmt: skip
    """Rows from `offs[-1]` on are zero."""
    ends = [] if offs is None else [0, *offs.tolist()]
    y = x.new_zeros((*x.shape[:-1], len(weight.matrix(0, x.dtype))))

    for expert in range(len(weight.scales)):
        if len(x[rows := expert if offs is None else slice(*ends[expert : expert + 2])]):
            y[rows] = _product(x[rows], weight, expert, bias, input_quant, pow2_scale)

    return y


def moe(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Weight, down: Weight, *,
    activation: str = "silu", alpha: float = 1.702, limit: float | None = None,
    gate_cap: float = 4.0, up_cap: float | None = 25.0, gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None, expert_map: Tensor | None = None,
    input_quant: str | None = None, pow2_scale: bool = False, weights_on_input: bool = False,
) -> Tensor:  # fmt: skip
    """The activations, and each route's weighted result, are rounded to `x.dtype`."""
    tokens = x.reshape(-1, x.shape[-1])
    ids, weights = (t.reshape(len(tokens), t.shape[-1]) for t in (topk_ids, topk_weights))
    y = torch.zeros_like(tokens, dtype=torch.float64)

    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids * known], -1)

    for expert in ids[(ids >= 0) & (ids < len(down.scales))].unique().tolist():
        token, choice = (ids == expert).nonzero(as_tuple=True)
        share = weights[token, choice, None]
        before, after = (share, 1) if weights_on_input else (1, share)
        h = before * _product(tokens[token], gate_up, expert, None, input_quant, pow2_scale)
        h = h if gate_up_bias is None else h + gate_up_bias[expert]
        h = activate(h, activation, limit, gate_cap, up_cap, alpha).to(x.dtype)
        result = _product(h, down, expert, down_bias, input_quant, pow2_scale)
        y.index_add_(0, token, (result * after).to(x.dtype).double())

    return y.to(x.dtype).view(x.shape)


def _product(
    x: Tensor, weight: Weight, which: Which, bias: Tensor | None, cast: str | None, pow2: bool
) -> Tensor:
    values = x.double()

    if cast == "fp8_per_group":
        size = weight.block[1] if isinstance(weight, Fp8) and weight.block[1] in (32, 64) else 128
        codes, scales = fp8_quant_per_group(x, group_size=size, pow2_scale=pow2)
        values = Fp8(codes, scales, (1, size)).matrix(..., x.dtype)
    elif cast:
        values = Fp8(*fp8_quant_per_token(x), (1, -1)).matrix(..., x.dtype)

    y = values @ weight.matrix(which, x.dtype).T

    return y if bias is None else y + bias[which]


def activate(
    h: Tensor,
    name: str,
    limit: float | None,
    gate_cap: float,
    up_cap: float | None,
    alpha: float = 1,
) -> Tensor:
    if name == "relu2":
        return h.relu().square()

    gate, up = (h[:, 0::2], h[:, 1::2]) if name == "swigluoai" else h.chunk(2, 1)

    if name == "situ":
        up = up if up_cap is None else up_cap * (up / up_cap).tanh()

        return gate_cap * (gate / gate_cap).tanh() * gate.sigmoid() * up

    if name != "silu" and limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)

    if name.startswith("swigluoai"):
        return gate * (alpha * gate).sigmoid() * (up + 1)

    return gate * gate.sigmoid() * up
