"""Device functions for gates."""

import triton
import triton.language as tl


@triton.jit
def gate(z: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """Return "swish" or "sigmoid" of `z` in fp32."""
    z = z.to(tl.float32)

    # On a GPU, `exp2` and a squared `rsqrt` take a third of the instructions of `exp` and `/`.
    root = tl.rsqrt(1.0 + tl.exp2(z * -1.4426950408889634))

    return (z * root if activation == "swish" else root) * root
