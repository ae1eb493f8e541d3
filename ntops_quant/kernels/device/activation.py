"""Device functions for gates."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ntops_quant.formats import scaling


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


@triton.jit
def glu(h: tl.tensor, kind: tl.constexpr, alpha: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Join the fp32 gate and up rows of `h`: two halves for "silu", in turn for "swigluoai"."""
    rows: tl.constexpr = h.shape[0] // 2

    if kind == "silu":
        g, u = tl.split(tl.permute(tl.reshape(h, (2, rows, h.shape[1])), (1, 2, 0)))
        joined = gate(g, "swish") * u
    else:
        h = tl.minimum(h, limit, propagate_nan=tl.PropagateNan.ALL)
        g, u = tl.split(tl.permute(tl.reshape(h, (rows, 2, h.shape[1])), (0, 2, 1)))
        u = tl.maximum(u, -limit, propagate_nan=tl.PropagateNan.ALL)
        joined = g * gate(g * alpha, "sigmoid") * (u + 1.0)

    return joined
