"""The MXFP4 expert layer."""

import torch

from ntops_quant import runtime, tuning
from ntops_quant.kernels.moe import sort_routes, sum_routes
from ntops_quant.torch import checks, mxfp4_spread
from ntops_quant.torch.mxfp4_launch import Activation, Routes, multiply
from ntops_quant.torch.mxfp4_weight import Mxfp4Weight, check_weight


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
) -> torch.Tensor:
    """Run each token through its chosen experts, and return the weighted sum as `[..., H]`.

    A route whose id is negative, too large, or mapped away adds nothing, not even bias. Nothing
    waits for the device, and equal inputs give equal bits.

    Args:
        x: `[..., H]` in bf16 or fp16.
        topk_ids: `[..., top]` in int32 or int64.
        topk_weights: `[..., top]` in any float dtype. Each scales its expert's bias too.
        gate_up, down: `[E, 2I, H]` and `[E, H, I]`, from `pack_mxfp4_weight`.
        gate_up_bias, down_bias: `[E, 2I]` and `[E, H]` in any float dtype.
        alpha, limit: Those of "swigluoai". A `limit` of `math.inf` turns its clamps off.
        expert_map: For each global id, the expert's index in these weights or -1; int32 or int64.
        activation: gpt-oss's "swigluoai" takes gate and up rows in turn, and gives
            `g * sigmoid(alpha * g) * (u + 1)`, with `g` at most `limit` and `u` within `±limit`.
            "silu" takes the gate rows and then the up rows, and gives `silu(g) * u`.
        out: Where to write the result, which must overlap no other argument.
        batch_invariant: Make a token's bits independent of the others, at some cost for few tokens.
    """
    _check_weights(gate_up, down, gate_up_bias, down_bias)
    (experts, hidden, _), device = down.shape, down.device
    checks.rows("x", x, checks.HALVES)
    checks.tensor("x", x, checks.HALVES, (*x.shape[:-1], hidden), device, " for these weights")
    checks.rows("topk_ids", topk_ids, checks.INDICES)
    checks.tensor("topk_ids", topk_ids, checks.INDICES, (*x.shape[:-1], "top"), device)
    checks.tensor("topk_weights", topk_weights, checks.PARAMETERS, topk_ids.shape, device)
    checks.choice("activation", activation, ("swigluoai", "silu"))
    checks.number("alpha", alpha)
    checks.number("limit", limit, positive=True)

    if expert_map is not None:
        checks.tensor("expert_map", expert_map, checks.INDICES, ("global experts",), device)
        checks.rows("expert_map", expert_map, checks.INDICES)

    y, top = checks.result(out, x, x.shape, x.dtype), topk_ids.shape[-1]

    if not runtime.computes(y):
        return y

    mxfp4_spread.note_use(gate_up, x)
    mxfp4_spread.note_use(down, x)
    routes = Routes(topk_ids.reshape(-1, top), topk_weights.reshape(-1, top), expert_map)
    ends, count = None, topk_ids.numel()

    # Each program of a GEMM can look through a few routes by itself.
    if count > tuning.FEW_ROUTES:
        ends, routes = _sorted(routes, experts)

    act = Activation(activation, float(alpha), float(limit))
    inside = multiply(x.reshape(-1, hidden), gate_up, gate_up_bias, ends, routes, act)
    outside = multiply(inside, down, down_bias, ends, routes, invariant=batch_invariant)
    _sum(y.view(-1, hidden), outside.view(len(routes.ids), -1, hidden), routes, experts)

    return y


def _check_weights(
    gate_up: Mxfp4Weight,
    down: Mxfp4Weight,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
) -> None:
    check_weight("gate_up", gate_up)
    check_weight("down", down)
    experts, hidden, inner = down.shape

    if gate_up.shape != (wanted := (experts, 2 * inner, hidden)):
        checks.fail("gate_up", f"have shape {wanted} for `down` of {down.shape}", gate_up.shape)

    if gate_up.device != down.device:
        checks.fail("gate_up", f"be on {down.device}, like `down`", gate_up.device)

    for name, bias, n in (
        ("gate_up_bias", gate_up_bias, 2 * inner),
        ("down_bias", down_bias, hidden),
    ):
        if bias is not None:
            checks.tensor(name, bias, checks.PARAMETERS, (experts, n), down.device)


def _sorted(routes: Routes, experts: int) -> tuple[torch.Tensor, Routes]:
    """Return each expert's end row, and `routes` with the order of the rows."""
    ids, target = routes.ids, runtime.target_of(routes.ids.device)
    ends, order = (
        runtime.empty(ids, (size,), dtype=torch.int32) for size in (experts, ids.numel())
    )
    sizes = {"experts": experts, "top": ids.shape[1], "map_size": routes.map_size}
    tiles = tuning.sort_routes(ids.numel(), experts, target)
    runtime.kernel(sort_routes.premake, target, **sizes, **tiles._asdict())(
        ends=ends, ids=ids, expert_map=routes.expert_map, order=order
    )

    return ends, routes._replace(order=order)


def _sum(y: torch.Tensor, results: torch.Tensor, routes: Routes, experts: int) -> None:
    (_, terms, n), top = results.shape, routes.ids.shape[1]
    sizes = {
        "experts": experts,
        "n": n,
        "top": top,
        "splits": terms // top,
        "map_size": routes.map_size,
    }
    tiles = tuning.sum_routes(y.numel())
    runtime.kernel(sum_routes.premake, runtime.target_of(y.device), **sizes, **tiles._asdict())(
        y=y,
        routes=results,
        ids=routes.ids,
        expert_map=routes.expert_map,
    )
