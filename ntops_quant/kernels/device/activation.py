"""Device functions for gates."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ntops_quant.formats import scaling
from ntops_quant.language import rowwise


@triton.jit
def gate(z: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """Return "swish" or "sigmoid" of `z` in fp32."""
    z = scaling.widen(z)

    # On a GPU, `exp2` and a squared `rsqrt` take a third of the instructions of `exp` and `/`.
    root = tl.rsqrt(1.0 + tl.exp2(z * -1.4426950408889634))

    return (z * root if activation == "swish" else root) * root


@triton.jit
def silu_mul(a: tl.tensor, b: tl.tensor, ptx: tl.constexpr) -> tl.tensor:
    """Return `silu(a) * b` as Torch and vLLM compute it: each factor is rounded to `a.dtype`."""
    z = scaling.widen(a)
    silu = tl.div_rn(z, 1.0 + (libdevice.exp(-z) if ptx else tl.exp(-z))).to(a.dtype)

    return (silu.to(tl.float32) * b.to(tl.float32)).to(a.dtype)


@rowwise
@triton.jit
def relu2(h: tl.tensor) -> tl.tensor:
    positive = tl.maximum(h, 0.0, propagate_nan=tl.PropagateNan.ALL)

    return positive * positive


@rowwise
@triton.jit
def gated(
    g: tl.tensor, u: tl.tensor, alpha: tl.tensor, limit: tl.tensor, name: tl.constexpr
) -> tl.tensor:
    """Join an expert's gates and up values, in fp32. For "situ", the numbers are the caps."""
    if name == "situ":
        value = _capped(g, alpha) * gate(g, "sigmoid") * _capped(u, limit)
    elif name == "relu2":
        value = relu2(g)
    elif name == "silu":
        value = gate(g, "swish") * u
    else:
        g = tl.minimum(g, limit, propagate_nan=tl.PropagateNan.ALL)
        u = tl.minimum(u, limit, propagate_nan=tl.PropagateNan.ALL)
        u = tl.maximum(u, -limit, propagate_nan=tl.PropagateNan.ALL)

        if name == "clamped_silu":
            value = gate(g, "swish") * u
        else:
            value = g * gate(g * alpha, "sigmoid") * (u + 1.0)

    return value


@rowwise
@triton.jit
def gated_rows(h: tl.tensor, alpha: tl.tensor, limit: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """This is `gated` for rows that hold the gates and then the up values; gpt-oss's, in turn."""
    if name == "swigluoai":
        g, u = tl.split(tl.reshape(h, (h.shape[0], h.shape[1] // 2, 2)))
    elif name == "relu2":
        g, u = h, h
    else:
        g, u = tl.split(tl.permute(tl.reshape(h, (h.shape[0], 2, h.shape[1] // 2)), (0, 2, 1)))

    return gated(g, u, alpha, limit, name)


@triton.jit
def _capped(z: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Return `cap * tanh(z / cap)`; for an infinite `cap`, `z`."""
    ratio = z * (1.0 / cap)
    square = ratio * ratio

    # Near zero, the difference below would cancel.
    series = 1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))

    return tl.where(square < 1 / 16, z * series, cap * (2.0 * gate(2.0 * ratio, "sigmoid") - 1.0))
