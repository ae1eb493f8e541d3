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
def silu_halves(h: tl.tensor, alpha: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return `silu(g) * u` of fp32 rows that hold the gates and then the up values."""
    g, u = tl.split(tl.permute(tl.reshape(h, (h.shape[0], 2, h.shape[1] // 2)), (0, 2, 1)))

    return gate(g, "swish") * u


@rowwise
@triton.jit
def swigluoai(h: tl.tensor, alpha: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return gpt-oss's activation of fp32 rows that hold gates and up values in turn."""
    h = tl.minimum(h, limit, propagate_nan=tl.PropagateNan.ALL)
    g, u = tl.split(tl.reshape(h, (h.shape[0], h.shape[1] // 2, 2)))
    u = tl.maximum(u, -limit, propagate_nan=tl.PropagateNan.ALL)

    return g * gate(g * alpha, "sigmoid") * (u + 1.0)
