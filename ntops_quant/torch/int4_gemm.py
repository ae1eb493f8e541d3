"""The GEMMs of INT4 weights: a linear layer, a grouped GEMM, and an expert layer."""

import torch

from ntops_quant import checks, runtime
from ntops_quant.formats.int4.weight import Int4Weight, check_weight
from ntops_quant.layers import rows as routing
from ntops_quant.layers import weight_only as packed_launch


@runtime.public
def int4_linear(
    x: torch.Tensor,
    weight: Int4Weight,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """Return `x @ weight.T + bias` as `[..., N]`.

    Each weight is rounded to `x.dtype`. The sum is taken in fp32 and rounded once.

    Args:
        x: `[..., K]` in bf16 or fp16, which the result has too.
        weight: `[N, K]`, from `pack_int4_weight`.
        bias: `[N]` in any float dtype.
        out: Where to write the result, which must overlap no other argument.
        batch_invariant: Make a row's bits independent of the other rows, at some cost for few rows.
    """
    check_weight("weight", weight, "NK")
    (n, k), device = weight.shape, weight.device
    checks.rows("x", x, checks.HALVES)
    checks.tensor("x", x, checks.HALVES, (*x.shape[:-1], k), device, " for these weights")

    if bias is not None:
        checks.tensor("bias", bias, checks.PARAMETERS, (n,), device)

    y = checks.result(out, x, (*x.shape[:-1], n), x.dtype)

    if runtime.computes(y):
        packed_launch.linear(y.view(-1, n), x.reshape(-1, k), weight, bias, batch_invariant)

    return y


@runtime.public
def int4_grouped_gemm(
    x: torch.Tensor,
    weight: Int4Weight,
    offs: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multiply each expert's rows of `x` by its transposed weights, and add its bias.

    It rounds as `int4_linear` does. A row's bits never depend on the other rows.

    Args:
        x: bf16 or fp16: `[M, K]` sorted by expert with `offs`, or `[E, M, K]` without.
        weight: `[E, N, K]`, from `pack_int4_weight`.
        offs: `[E]` in int32 or int64, the row at which each expert ends.
        bias: `[E, N]` in any float dtype.
        out: Where to write the result, which must overlap no other argument.

    Returns:
        `[M, N]` or `[E, M, N]`. Rows from `offs[-1]` on are left uninitialised.
    """
    check_weight("weight", weight, "ENK")

    return packed_launch.grouped(x, weight, offs, bias, out)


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
    """Run each token through its chosen experts, and return the weighted sum as `[..., H]`.

    A route whose id is negative, too large, or mapped away adds nothing. Nothing waits for the
    device, and equal inputs give equal bits.

    Args:
        x: `[..., H]` in bf16 or fp16, which the result has too.
        topk_ids: `[..., top]` in int32 or int64: each token's experts.
        topk_weights: `[..., top]` in any float dtype.
        gate_up: `[E, 2I, H]` with the gate rows first, from `pack_int4_weight`.
        down: `[E, H, I]`, likewise. `I` is a multiple of 16.
        activation: "silu", "clamped_silu" or "situ", as in `fp8_moe`.
        limit: That of "clamped_silu". The other activations refuse one.
        gate_cap: The cap on the gates of "situ".
        up_cap: The cap on the up values of "situ"; None leaves them as they are.
        expert_map: For each global id, the expert's index in these weights or -1; int32 or int64.
        out: Where to write the result, which must overlap no other argument.
        batch_invariant: Make a token's bits independent of the others, at some cost for few tokens.
    """
    check_weight("gate_up", gate_up, "ENK")
    check_weight("down", down, "ENK")
    act = routing.activation(activation, limit, gate_cap, up_cap)
    chosen = topk_ids, topk_weights, expert_map

    return packed_launch.layer(x, chosen, (gate_up, down), (None, None), act, out, batch_invariant)
