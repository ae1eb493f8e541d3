"""The GEMMs of INT4 weights: dequantize, round to the activations' dtype, and multiply in float64.

A weight is `(packed, scales, zeros)` in the layout "compressed-tensors"; `zeros` may be None.
"""

from types import EllipsisType

import torch

from ntops_quant.reference import experts

Checkpoint = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


def int4_linear(
    x: torch.Tensor, weight: Checkpoint, *, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return (_product(x, weight, ...) + (0 if bias is None else bias)).to(x.dtype)


def int4_grouped_gemm(
    x: torch.Tensor,
    weight: Checkpoint,
    offs: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Rows from `offs[-1]` on are zero."""
    y = x.new_zeros((*x.shape[:-1], weight[0].shape[1]))
    ends = [] if offs is None else [0, *offs.tolist()]

    for expert in range(len(weight[0])):
        rows = expert if offs is None else slice(ends[expert], ends[expert + 1])
        y[rows] = _product(x[rows], weight, expert) + (0 if bias is None else bias[expert])

    return y


def int4_moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: Checkpoint,
    down: Checkpoint,
    *,
    activation: str = "silu",
    limit: float | None = None,
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
    expert_map: torch.Tensor | None = None,
) -> torch.Tensor:
    def first(rows: torch.Tensor, expert: int) -> torch.Tensor:
        return experts.activate(
            _product(rows, gate_up, expert), activation, limit, gate_cap, up_cap
        )

    def second(rows: torch.Tensor, expert: int) -> torch.Tensor:
        return _product(rows, down, expert)

    return experts.layer(x, topk_ids, topk_weights, expert_map, len(down[0]), first, second)


def _product(x: torch.Tensor, weight: Checkpoint, which: int | EllipsisType) -> torch.Tensor:
    packed, scales, zeros = weight
    codes, scales = _nibbles(packed[which]), scales[which]
    points = 8 if zeros is None else _nibbles(zeros[which].T).T[: len(codes), :, None]
    values = (codes.unflatten(1, (scales.shape[1], -1)) - points) * scales.float()[..., None]

    return x.double() @ values.flatten(1).to(x.dtype).double().T


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    return torch.stack([words >> 4 * place & 15 for place in range(8)], -1).flatten(-2)
