"""The linear layer, the grouped GEMM and the expert layer, on packed weights of any format."""

import torch

from ntops_quant import checks, layers, runtime
from ntops_quant.formats.weight import PackedWeight
from ntops_quant.layers import Activation, Cast, Rows


@runtime.public
def linear(
    x: torch.Tensor,
    weight: PackedWeight,
    *,
    bias: torch.Tensor | None = None,
    input_quant: str | None = None,
    pow2_scale: bool = False,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """Return `cast(x) @ weight.T + bias` as `[..., N]`, summed in fp32 and rounded once.

    Args:
        x: `[..., K]` in bf16 or fp16, which the result has too.
        weight: `[N, K]` or `[1, N, K]`, from any `pack_*_weight`.
        bias: `[N]` in any float dtype.
        input_quant: None leaves `x` as it is. "fp8_per_group" casts it as `fp8_quant_per_group`
            does, in groups of 128, or of 32 or 64 for FP8 weights whose blocks are that wide.
            "fp8_per_token" casts it as `fp8_quant_per_token` does.
        pow2_scale: Round the scales of "fp8_per_group" up to powers of two.
        out: Where to write the result, which must overlap no other argument.
        batch_invariant: Make a row's bits independent of the other rows, at some cost for few rows.
    """
    PackedWeight.check("weight", weight, "" if getattr(weight, "shape", ())[:-2] == (1,) else "NK")
    cast = Cast.checked(input_quant, pow2_scale, weight)

    return linear_with(cast, x, weight, bias, out, batch_invariant)


def linear_with(
    cast: Cast | None,
    x: torch.Tensor,
    weight: PackedWeight,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    invariant: bool,
) -> torch.Tensor:
    n, k = weight.shape[-2:]
    _check_rows(x, weight)
    checks.parameter("bias", bias, (n,), x.device)
    y = checks.result(out, x, (*x.shape[:-1], n), x.dtype)

    if runtime.computes(y):
        projection = layers.projection(weight, bias, x, y.numel() // n, cast, invariant)
        projection.linear(y.view(-1, n), x.reshape(-1, k))

    return y


@runtime.public
def grouped_gemm(
    x: torch.Tensor,
    weight: PackedWeight,
    offs: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    input_quant: str | None = None,
    pow2_scale: bool = False,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """Return `linear` of each expert's rows of `x`. Nothing waits for the device.

    Args:
        x: bf16 or fp16: `[M, K]` sorted by expert with `offs`, or `[E, M, K]` without.
        weight: `[E, N, K]`, from any `pack_*_weight`.
        offs: `[E]` in int32 or int64, the row at which each expert ends. Equal neighbours mean an
            empty expert.
        bias: `[E, N]` in any float dtype.
        input_quant: As in `linear`.
        pow2_scale: As in `linear`.
        out: As in `linear`.
        batch_invariant: As in `linear`. With 4-bit weights, that always holds.

    Returns:
        `[M, N]` or `[E, M, N]`. Rows from `offs[-1]` on are left uninitialised.
    """
    PackedWeight.check("weight", weight, "ENK")
    (experts, n, k), device = weight.shape, weight.device
    cast = Cast.checked(input_quant, pow2_scale, weight)

    if offs is None:
        checks.tensor("x", x, checks.HALVES, (experts, "M", k), device, " without `offs`")
    else:
        checks.tensor("x", x, checks.HALVES, ("M", k), device, " with `offs`")
        checks.tensor("offs", offs, checks.INDICES, (experts,), device)

    checks.parameter("bias", bias, (experts, n), device)
    y = checks.result(out, x, (*x.shape[:-1], n), x.dtype)

    if runtime.computes(y):
        rows = Rows(y.numel() // n, experts, runtime.target_of(device), offs)
        layers.projection(weight, bias, x, rows.each, cast, batch_invariant).grouped(y, x, rows)

    return y


@runtime.public
def moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    *,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float | None = None,
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    input_quant: str | None = None,
    pow2_scale: bool = False,
    weights_on_input: bool = False,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """Run each token through its chosen experts, and return the weighted sum as `[..., H]`.

    A route whose id is negative, too large, or mapped away adds nothing, not even bias. Nothing
    waits for the device, and equal inputs give equal bits.

    Args:
        x: `[..., H]` in bf16 or fp16, which the result has too.
        topk_ids: `[..., top_k]` in int32 or int64: each token's experts.
        topk_weights: `[..., top_k]` in any float dtype. Each scales its expert's `down_bias` too.
        gate_up: `[E, 2I, H]` with the gate rows first, from any `pack_*_weight`.
        down: `[E, H, I]`, likewise.
        activation: Of the gates `g` and the up values `u`: "silu" gives `silu(g) * u`;
            "clamped_silu" the same, with `g` at most `limit` and `u` within `±limit`; and "situ"
            `gate_cap * tanh(g / gate_cap) * sigmoid(g) * up_cap * tanh(u / up_cap)`. gpt-oss's
            "swigluoai" takes gate and up rows in turn, clamps likewise, and gives
            `g * sigmoid(alpha * g) * (u + 1)`; "swigluoai_halves" is that with the gate rows
            first. "relu2" has no gates, so `gate_up` is `[E, I, H]`, and gives `max(u, 0)^2`. Each
            refuses the options of the others.
        alpha: That of "swigluoai" and "swigluoai_halves".
        limit: The activations that clamp need one, which may be `math.inf`.
        gate_cap: The cap on the gates of "situ".
        up_cap: The cap on the up values of "situ"; None leaves them as they are.
        gate_up_bias: `[E, 2I]` in any float dtype.
        down_bias: `[E, H]` in any float dtype.
        expert_map: For each global id, the expert's index in these weights or -1; int32 or int64.
        input_quant: As in `linear`, for `x` and for each route's activations.
        pow2_scale: As in `linear`.
        weights_on_input: Have a route's weight multiply its product with `gate_up`, before the
            bias, and not its result.
        out: As in `linear`.
        batch_invariant: Make a token's bits independent of the others, at some cost for few tokens.
    """
    PackedWeight.check("gate_up", gate_up, "ENK")
    PackedWeight.check("down", down, "ENK")
    act = Activation.checked(activation, alpha=alpha, limit=limit, gate_cap=gate_cap, up_cap=up_cap)
    casts = [Cast.checked(input_quant, pow2_scale, weight) for weight in (gate_up, down)]
    (experts, hidden, inner), device = down.shape, down.device

    if gate_up.shape != (wanted := (experts, act.rows * inner, hidden)):
        checks.fail("gate_up", f"have shape {wanted} for `down` of {down.shape}", gate_up.shape)

    if gate_up.device != device:
        checks.fail("gate_up", f"be on {device}, like `down`", gate_up.device)

    if act.rows == 2:
        gate_up.check_halves(act.interleaved)

    checks.parameter("gate_up_bias", gate_up_bias, gate_up.shape[:2], device)
    checks.parameter("down_bias", down_bias, down.shape[:2], device)
    _check_rows(x, gate_up)
    checks.rows("topk_ids", topk_ids, checks.INDICES)
    checks.tensor("topk_ids", topk_ids, checks.INDICES, (*x.shape[:-1], "top_k"), device)
    checks.tensor("topk_weights", topk_weights, checks.PARAMETERS, topk_ids.shape, device)

    if expert_map is not None:
        checks.tensor("expert_map", expert_map, checks.INDICES, ("global experts",), device)
        checks.rows("expert_map", expert_map, checks.INDICES)

    y = checks.result(out, x, x.shape, x.dtype)

    if runtime.computes(y):
        rows = Rows.of_routes(topk_ids, topk_weights, expert_map, experts, weights_on_input)
        layers.moe(
            y.view(-1, hidden),
            x.reshape(-1, hidden),
            rows,
            layers.projection(gate_up, gate_up_bias, x, rows.each, casts[0], batch_invariant),
            layers.projection(down, down_bias, x, rows.each, casts[1], batch_invariant),
            act,
        )

    return y


def _check_rows(x: torch.Tensor, weight: PackedWeight) -> None:
    checks.rows("x", x, checks.HALVES)
    shape = *x.shape[:-1], weight.shape[-1]
    checks.tensor("x", x, checks.HALVES, shape, weight.device, " for these weights")
