"""Device functions that find, store and apply scales."""

import triton
import triton.language as tl


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """Return `values` in fp32. For bf16, a shift takes fewer instructions than Triton's cast."""
    if values.dtype == tl.bfloat16:
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(
            tl.float32, bitcast=True
        )

    return values.to(tl.float32)


@triton.jit
def amax(values: tl.tensor) -> tl.tensor:
    """Return the largest magnitude along the last axis, in fp32."""
    return tl.max(tl.abs(widen(values)), -1)


@triton.jit
def ceil_pow2(scale: tl.tensor) -> tl.tensor:
    """Return the smallest power of two that is at least the positive, normal `scale`."""
    return ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def divide(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return `values / scale` in fp32, correctly rounded wherever it is 2^-20 or more."""
    shift = moderating_shift(scale)
    dividend, divisor = widen(values) * shift, scale * shift
    quotient = divide_moderate(dividend, divisor)

    # The remainder is NaN where the quotient or the divisor is infinite.
    return tl.where(quotient == quotient, quotient, dividend * tl.div_rn(1.0, divisor))


@triton.jit
def divide_moderate(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """This is `divide` for a scale from 2^-80 to 2^120 and a quotient far from overflow.

    The plain `/` is approximate on a GPU, and `div_rn` branches for each value. This takes one
    reciprocal for each scale, and corrects each quotient by its exact remainder.
    """
    dividend, reciprocal = widen(values), tl.div_rn(1.0, scale)

    # The signs are so placed that -0 stays -0. Triton's own negation would lose it.
    estimate = dividend * reciprocal
    excess = tl.fma(estimate, scale, dividend * -1.0)

    return tl.fma(excess, reciprocal * -1.0, estimate)


@triton.jit
def moderating_shift(scale: tl.tensor) -> tl.tensor:
    """Return a power of two that brings any finite scale but 0 into `divide_moderate`'s range."""
    size = tl.abs(scale)

    return tl.where(size < 2.0**-50, 2.0**96, tl.where(size > 2.0**60, 2.0**-64, 1.0))


@triton.jit
def round_even(values: tl.tensor) -> tl.tensor:
    """Round fp32 to the nearest even integer."""
    # From 2^23 on, an fp32 has no fraction. The `abs` keeps a product from fusing with the sum.
    size = tl.abs(values)

    return tl.where(
        size < 2.0**23, (size + 2.0**23 - 2.0**23) * tl.where(values < 0, -1.0, 1.0), values
    )


@triton.jit
def decode_e8m0(byte: tl.tensor) -> tl.tensor:
    """Return 2^(byte - 127) in fp32; 255 is NaN."""
    exponent = byte.to(tl.int32)

    # One mantissa bit makes the subnormal 2^-127 of zero, and a NaN of infinity.
    bits = exponent << 23 | tl.where((exponent == 0) | (exponent == 255), 1 << 22, 0)

    return bits.to(tl.float32, bitcast=True)


@triton.jit
def decode_scale(scale: tl.tensor) -> tl.tensor:
    """Return a scale that is stored as a float or as an E8M0 byte."""
    return decode_e8m0(scale) if scale.dtype == tl.uint8 else scale.to(tl.float32)


@triton.jit
def encode_scale(scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Ready a scale for a tensor of `dtype`: fp32, or uint8 for a power of two as E8M0."""
    return (scale.to(tl.int32, bitcast=True) >> 23).to(dtype) if dtype == tl.uint8 else scale
