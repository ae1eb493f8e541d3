"""Device functions that encode and decode FP8 values and their scales.

`fmt` is "e4m3" or "e5m2". Without `native`, they use integer arithmetic and no FP8 type.
"""

import triton
import triton.language as tl


@triton.jit
def encode_fp8(value: tl.tensor, fmt: tl.constexpr, native: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest even FP8 code, as uint8. It saturates and keeps NaN."""
    if native:
        code = value.to(tl.float8e4nv if fmt == "e4m3" else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        mantissa: tl.constexpr = 3 if fmt == "e4m3" else 2
        least: tl.constexpr = 121 if fmt == "e4m3" else 113  # The least normal's fp32 exponent.
        magnitude = tl.minimum(tl.abs(value), 448.0 if fmt == "e4m3" else 57344.0)
        exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, least)

        # Adding a number whose last bit is worth one FP8 step rounds, and leaves the step count.
        offset = (exponent + (23 - mantissa)) << 23
        steps = (magnitude + offset.to(tl.float32, bitcast=True)).to(
            tl.int32, bitcast=True
        ) - offset
        code = tl.where(value == value, ((exponent - least) << mantissa) + steps, 0x7F)
        code = (code | (value.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)

    return code


@triton.jit
def quantize_fp8(
    value: tl.tensor, scale: tl.tensor, fmt: tl.constexpr, native: tl.constexpr
) -> tl.tensor:
    """Encode `value / scale`. The plain `/` is approximate on a GPU, and would change bytes."""
    return encode_fp8(tl.div_rn(value.to(tl.float32), scale), fmt, native)


@triton.jit
def decode_fp8(code: tl.tensor, fmt: tl.constexpr) -> tl.tensor:
    """Widen uint8 FP8 codes exactly to fp16."""
    bits = code.to(tl.uint16) << 8

    if fmt == "e5m2":
        value = bits.to(tl.float16, bitcast=True)
    else:
        bits = tl.where(bits & 0x7F00 == 0x7F00, 0x7E00, bits & 0x8000 | (bits & 0x7F00) >> 1)
        value = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0

    return value


@triton.jit
def fp8_operand(codes: tl.tensor, fmt: tl.constexpr) -> tl.tensor:
    """Ready a tile for `dot`: FP8 stays as it is, and its bytes become fp16."""
    return decode_fp8(codes, fmt) if codes.dtype == tl.uint8 else codes


@triton.jit
def decode_e8m0(byte: tl.tensor) -> tl.tensor:
    """Return 2^(byte - 127) in fp32; 255 is NaN."""
    exponent = byte.to(tl.int32)

    # One mantissa bit makes the subnormal 2^-127 of zero, and a NaN of infinity.
    bits = exponent << 23 | tl.where((exponent == 0) | (exponent == 255), 1 << 22, 0)

    return bits.to(tl.float32, bitcast=True)


@triton.jit
def decode_scale(scale: tl.tensor) -> tl.tensor:
    """Return a scale that is stored as fp32 or as an E8M0 byte."""
    return decode_e8m0(scale) if scale.dtype == tl.uint8 else scale


@triton.jit
def ceil_pow2(scale: tl.tensor) -> tl.tensor:
    """Return the smallest power of two that is at least the positive, normal `scale`."""
    return ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
