"""Device functions for MXFP4's E2M1 codes and their scales, on tiles of `[groups, values]`."""

import triton
import triton.language as tl


@triton.jit
def mxfp4_scale(values: tl.tensor, mode: tl.constexpr) -> tl.tensor:
    """Return each group's E8M0 byte, in int32."""
    # Compared as integers, NaN is the largest magnitude.
    bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)

    if mode == "ceil":
        least = tl.div_rn(bits.to(tl.float32, bitcast=True), 6.0).to(tl.int32, bitcast=True)
        byte = tl.where(least <= 0x400000, 0, tl.minimum((least + 0x7FFFFF) >> 23, 254))
    else:
        byte = tl.maximum(((bits + (0x200000 if mode == "even" else 0)) >> 23) - 2, 0)

    return tl.where(bits > 0x7F800000, 255, byte)


@triton.jit
def encode_e2m1(values: tl.tensor) -> tl.tensor:
    """Round fp32 below 8 in size to the nearest even code. It keeps the sign of a zero."""
    # The code is the least of three lines, each rounded by a sum that has no bits for a fraction.
    # The third slope, just under 0.3, passes 6.5 right after 5 and stays below 7.5.
    size = tl.abs(values)
    steep = tl.fma(size, 2.0, 2.0**23).to(tl.int32, bitcast=True)
    middle = (size + (2.0**23 + 2)).to(tl.int32, bitcast=True)
    flat = tl.fma(size, 0.29999998, 2.0**23 + 5).to(tl.int32, bitcast=True)
    sign = values.to(tl.int32, bitcast=True) >> 28 & 8

    return tl.minimum(tl.minimum(steep, middle), flat) | sign


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    # In these bits of an fp16, a code is worth 2^-14 of its value.
    bits = (codes & 8) << 12 | (codes & 7) << 9

    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
