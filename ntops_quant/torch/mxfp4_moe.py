"""The MXFP4 expert layer."""

import torch

from ntops_quant import checks, runtime
from ntops_quant.formats.mxfp4.weight import Mxfp4Weight, check_weight
from ntops_quant.layers import rows as routing
from ntops_quant.layers import weight_only as packed_launch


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
    """Run each token through its chosen experts, and return the weighted sum as `[..., H]`.

    A route whose id is negative, too large, or mapped away adds nothing, not even bias. Nothing
    waits for the device, and equal inputs give equal bits.

    Args:
        x: `[..., H]` in bf16 or fp16.
        topk_ids: `[..., top]` in int32 or int64.
        topk_weights: `[..., top]` in any float dtype. Each scales its expert's bias too.
        gate_up: `[E, 2I, H]`, from `pack_mxfp4_weight`.
        down: `[E, H, I]`, likewise.
        gate_up_bias: `[E, 2I]` in any float dtype.
        down_bias: `[E, H]` in any float dtype.
        alpha: That of "swigluoai".
        limit: That of "swigluoai" and "clamped_silu"; the others ignore it. It may be `math.inf`.
        expert_map: For each global id, the expert's index in these weights or -1; int32 or int64.
        activation: gpt-oss's "swigluoai" takes gate and up rows in turn, and gives
            `g * sigmoid(alpha * g) * (u + 1)`, with `g` at most `limit` and `u` within `±limit`.
            "silu", "clamped_silu" and "situ" are as in `fp8_moe`, with the gate rows first.
        out: Where to write the result, which must overlap no other argument.
        batch_invariant: Make a token's bits independent of the others, at some cost for few tokens.
        gate_cap: The cap on the gates of "situ".
        up_cap: The cap on the up values of "situ"; None leaves them as they are.
    """
    check_weight("gate_up", gate_up)
    check_weight("down", down)
    checks.number("alpha", alpha)
    checks.number("limit", limit, positive=True)
    clamps = limit if activation == "clamped_silu" else None
    act = routing.activation(
        activation, clamps, gate_cap, up_cap, ("swigluoai", *routing.ACTIVATIONS)
    )

    if activation == "swigluoai":
        act = routing.Activation(activation, float(alpha), float(limit))

    chosen, biases = (topk_ids, topk_weights, expert_map), (gate_up_bias, down_bias)

    return packed_launch.layer(x, chosen, (gate_up, down), biases, act, out, batch_invariant)
