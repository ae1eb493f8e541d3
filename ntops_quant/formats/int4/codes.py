"""Device functions for INT4 codes."""

import triton
import triton.language as tl


@triton.jit
def encode_int4(values: tl.tensor) -> tl.tensor:
    """Round fp32 to the nearest even integer from -8 to 7, in two's complement."""
    clamped = tl.minimum(tl.maximum(values, -8.0), 7.0)

    # From 2^23 on, an fp32 has no fraction, and its last bits count in ones.
    return (clamped + 1.5 * 2.0**23).to(tl.int32, bitcast=True) & 15


@triton.jit
def decode_int4(codes: tl.tensor) -> tl.tensor:
    """Decode two's complement. This is `encode_int4` backwards, and quicker than a conversion."""
    return (codes ^ 0x4B000008).to(tl.float32, bitcast=True) - (2.0**23 + 8)
