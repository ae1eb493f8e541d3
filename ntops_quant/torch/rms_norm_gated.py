"""T3: gated RMSNorm."""

import math
import numbers
from typing import Any

import torch

from ntops_quant import runtime, tuning
from ntops_quant.kernels.rms_norm_gated import premake
from ntops_quant.torch import checks, views

_ACTIVATIONS = {"swish": "swish", "silu": "swish", "sigmoid": "sigmoid"}


def rms_norm_gated(
    x: torch.Tensor,
    weight: torch.Tensor,
    z: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    activation: str = "swish",
) -> Any:
    """Return `rms_norm(x + residual) * weight + bias`, gated by `activation(z)`.

    Everything is computed in fp32 and rounded once. No argument is overwritten.

    Args:
        x, z, residual: `[..., D]` in bf16, fp16 or fp32, with any strides.
        weight, bias: `[D]` in any float dtype.
        group_size: The number of values that share a mean square. It divides `D`, its default.
        norm_before_gate: Gate the result if true, and the norm's input if false.
        activation: "swish" (also called "silu") or "sigmoid".

    Returns:
        `y` with the shape and dtype of `x`. With `residual`, `(y, residual_out)`, where
        `residual_out` is `x + residual` in the residual's dtype.
    """
    checks.rows("x", x, checks.FLOATS)
    width = x.shape[-1]
    checks.tensor("weight", weight, checks.PARAMETERS, (width,), x.device)
    checks.choice("activation", activation, _ACTIVATIONS)

    if bias is not None:
        checks.tensor("bias", bias, checks.PARAMETERS, (width,), x.device)

    for name, value in (("z", z), ("residual", residual)):
        if value is not None:
            checks.tensor(name, value, checks.FLOATS, x.shape, x.device, ", like `x`")

    if group_size is not None and not (
        isinstance(group_size, int) and group_size > 0 and width % group_size == 0
    ):
        checks.fail("group_size", f"be a positive divisor of the width {width}", repr(group_size))

    if not (isinstance(eps, numbers.Real) and 0 <= eps < math.inf):
        checks.fail("eps", "be a finite number that is not negative", repr(eps))

    y = x.new_empty(x.shape)
    residual_out = y if residual is None else residual.new_empty(x.shape)

    if x.numel():
        group = group_size or width

        # An absent tensor has a stand-in, which the kernel leaves alone.
        named = {"y": y, "residual_out": residual_out, "x": x, "z": z, "residual": residual}
        matrices = views.merge_leading([x if t is None else t for t in named.values()])
        runtime.kernel(
            premake,
            runtime.target_of(x.device),
            leading=matrices[0].ndim - 1,
            width=width,
            group=group,
            act=_ACTIVATIONS[activation],
            gate="none" if z is None else "after" if norm_before_gate else "before",
            has_residual=residual is not None,
            has_bias=bias is not None,
            **tuning.rms_norm_gated(group)._asdict(),
        )(
            **dict(zip(named, matrices, strict=True)),
            weight=weight[None],
            bias=(weight if bias is None else bias)[None],
            eps=float(eps),
        )

    return y if residual is None else (y, residual_out)
