"""The block-scaled FP8 GEMM by expert, and the expert layer."""

import torch

from ntops_quant import checks, runtime
from ntops_quant.layers import block_scaled as fp8_launch
from ntops_quant.layers import block_scaled_experts as fp8_experts_launch
from ntops_quant.layers import rows as routing

_BLOCKS = (32, 64, 128)


@runtime.public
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
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return `fp8_block_gemm` of each expert's rows of `a` with its matrix of `b`.

    Nothing waits for the device.

    Args:
        a: `[M, K]` in e4m3 or e5m2, sorted by expert.
        b: `[E, N, K]` in e4m3 or e5m2, as the checkpoint stores it.
        scale_a: One multiplier for each block of `a`, as in `fp8_block_gemm`.
        scale_b: The same for `b`, with a first axis of experts.
        offs: `[E]` in int32 or int64, the row at which each expert ends. Equal neighbours mean an
            empty expert.
        block_a: The rows and the columns of a block of `a`, which is one row high; -1 is the whole
            axis.
        block_b: The rows and the columns of a block of `b`; -1 is the whole axis.
        bias: `[E, N]` in any float dtype.
        out_dtype: bf16, fp16 or fp32.
        out: Where to write the result, which must overlap no other argument.

    Returns:
        `[M, N]`. Rows from `offs[-1]` on are left uninitialised.
    """
    checks.tensor("a", a, checks.FP8_FORMATS, ("M", "K"))
    checks.rows("a", a, checks.FP8_FORMATS)
    checks.tensor("b", b, checks.FP8_FORMATS, ("E", "N", a.shape[1]), a.device)
    _check_experts("b", b)
    checks.tensor("offs", offs, checks.INDICES, b.shape[:1], a.device)
    checks.choice("out_dtype", out_dtype, checks.FLOATS)
    checks.block("block_a", block_a)

    if block_a[0] != 1:
        checks.fail("block_a", "be one row high", block_a)

    left = fp8_launch.operand("a", a, "scale_a", scale_a, "block_a", block_a)
    right = fp8_launch.operand("b", b, "scale_b", scale_b, "block_b", block_b, by_expert=True)

    if bias is not None:
        checks.tensor("bias", bias, checks.PARAMETERS, b.shape[:2], a.device)

    y = checks.result(out, a, (a.shape[0], b.shape[1]), out_dtype)

    if runtime.computes(y):
        fp8_experts_launch.grouped(y, left, right, offs, bias)

    return y


@runtime.public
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
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Run each token through its chosen experts, and return the weighted sum as `[..., H]`.

    A route whose id is negative, too large, or mapped away adds nothing. Nothing waits for the
    device, and equal inputs give equal bits. `x`, and each route's activations, are cast to e4m3
    as by `fp8_quant_per_group`.

    Args:
        x: `[..., H]` in bf16 or fp16, which the result has too.
        topk_ids: `[..., top]` in int32 or int64: each token's experts.
        topk_weights: `[..., top]` in any float dtype.
        gate_up: `[E, 2I, H]` with the gate rows first, in e4m3 or e5m2 as the checkpoint stores it.
        down: `[E, H, I]`, likewise.
        gate_up_scale: One multiplier for each block of `gate_up`, in fp32, bf16 or fp16, or E8M0 as
            `float8_e8m0fnu` or uint8.
        down_scale: The same for `down`.
        block: The rows and the columns of a block of weights, each 32, 64 or 128. Its rows divide
            `I`. The activations are cast in groups of as many columns.
        activation: Of the gates `g` and the up values `u`: "silu" gives `silu(g) * u`;
            "clamped_silu" gives `silu(min(g, limit)) * clamp(u, -limit, limit)`; and "situ" gives
            `gate_cap * tanh(g / gate_cap) * sigmoid(g) * up_cap * tanh(u / up_cap)`.
        limit: That of "clamped_silu". The other activations refuse one.
        gate_cap: The cap on the gates of "situ".
        up_cap: The cap on the up values of "situ"; None leaves them as they are.
        pow2_scale: Round the activations' scales up to powers of two.
        expert_map: For each global id, the expert's index in these weights or -1; int32 or int64.
        out: Where to write the result, which must overlap no other argument.
    """
    checks.tensor("down", down, checks.FP8_FORMATS, ("E", "H", "I"))
    _check_experts("down", down)
    (experts, hidden, inner), device = down.shape, down.device
    why = f" for `down` of {tuple(down.shape)}"
    checks.tensor("gate_up", gate_up, checks.FP8_FORMATS, (experts, 2 * inner, hidden), device, why)
    checks.block("block", block)

    if block[0] not in _BLOCKS or block[1] not in _BLOCKS or inner % block[0]:
        checks.fail("block", f"have sizes among {_BLOCKS}, and rows that divide I = {inner}", block)

    weights = [
        fp8_launch.operand(name, values, f"{name}_scale", scale, "block", block, by_expert=True)
        for name, values, scale in (("gate_up", gate_up, gate_up_scale), ("down", down, down_scale))
    ]
    routing.check(x, topk_ids, topk_weights, expert_map, hidden, device)
    act = routing.activation(activation, limit, gate_cap, up_cap)
    y = checks.result(out, x, x.shape, x.dtype)

    if runtime.computes(y):
        chosen = topk_ids, topk_weights, expert_map
        fp8_experts_launch.layer(
            y, x.reshape(-1, hidden), chosen, weights[0], weights[1], act, pow2_scale
        )

    return y


def _check_experts(name: str, weights: torch.Tensor) -> None:
    if not weights.numel():
        checks.fail(name, "have no empty axis", f"shape {tuple(weights.shape)}")
