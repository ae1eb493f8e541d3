"""Device functions that encode and decode FP8.

`fmt` is "e4m3" or "e5m2". Without `native`, they use integer arithmetic and no FP8 type.
"""

import triton
import triton.language as tl

from ntops_quant.formats import scaling
from ntops_quant.language import rowwise


@triton.jit
def largest(fmt: tl.constexpr) -> tl.tensor:
    return 448.0 if fmt == "e4m3" else 57344.0


@triton.jit
def encode_fp8(value: tl.tensor, fmt: tl.constexpr, native: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest even FP8 code, as uint8. It saturates and keeps NaN."""
    if native:
        code = value.to(tl.float8e4nv if fmt == "e4m3" else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        magnitude = tl.minimum(tl.abs(value), largest(fmt))
        code = tl.where(value == value, _round_to_code(magnitude, fmt), 0x7F)
        code = (code | (value.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)

    return code


@triton.jit
def as_half_away(value: tl.tensor) -> tl.tensor:
    """Adjust fp32 values so that `encode_fp8` gives them InfiniCore's e4m3 bytes."""
    # A set last bit tips a tie away from zero, and makes no new tie.
    bits = tl.minimum(tl.abs(value), 448.0).to(tl.int32, bitcast=True) | 1
    magnitude = bits.to(tl.float32, bitcast=True)

    # There, the lowest step flushes to zero and the subnormals do not carry.
    subnormal = tl.where(magnitude < 2.0**-9, 0.0, tl.minimum(magnitude, 7 * 2.0**-9))

    return tl.where(magnitude < 2.0**-6, subnormal, magnitude) * tl.where(value < 0, -1.0, 1.0)


@triton.jit
def fp8_scale(
    amax: tl.tensor, floor: tl.tensor, fmt: tl.constexpr, pow2: tl.constexpr
) -> tl.tensor:
    """Return the scale of a group or block whose largest magnitude counts as at least `floor`."""
    scale = tl.div_rn(tl.maximum(amax, floor), largest(fmt))

    return scaling.ceil_pow2(tl.maximum(scale, 1e-10)) if pow2 else scale


@triton.jit
def quantize_fp8(
    value: tl.tensor,
    scale: tl.tensor,
    own_scale: tl.constexpr,
    fmt: tl.constexpr,
    native: tl.constexpr,
) -> tl.tensor:
    """Encode `value / scale`. An `own_scale` comes from these values, and is at least 2^-80."""
    quotient = scaling.divide_moderate(value, scale) if own_scale else scaling.divide(value, scale)

    return encode_fp8(quotient, fmt, native)


@triton.jit
def quantize_fp8_per_tensor(
    value: tl.tensor,
    scale: tl.tensor,
    fmt: tl.constexpr,
    half_away: tl.constexpr,
    native: tl.constexpr,
) -> tl.tensor:
    """Encode `value * (1 / scale)`; a zero scale gives zero bytes."""
    scaled = tl.where(scale == 0, 0.0, value.to(tl.float32) * tl.div_rn(1.0, scale))

    return encode_fp8(as_half_away(scaled) if half_away else scaled, fmt, native)


@triton.jit
def decode_fp8(code: tl.tensor, fmt: tl.constexpr, native: tl.constexpr) -> tl.tensor:
    """Widen uint8 FP8 codes exactly to fp16."""
    if fmt == "e5m2":
        # Triton 3.1 shifts in 32 bits.
        value = (code.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    elif native:
        value = code.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = code.to(tl.int8, bitcast=True).to(tl.int16) << _like(7, tl.int16)
        value = _rebiased((bits & _like(~0x4000, tl.int16)).to(tl.float16, bitcast=True))

    return value


@triton.jit
def _rebiased(small: tl.tensor) -> tl.tensor:
    """`small` is fp16 with an e4m3 code's exponent and mantissa in its fields."""
    # Only NaN's code, which reads as 1.875, overflows here; and infinity times zero is NaN.
    excess = small * _like(35840.0, tl.float16)

    return small * _like(256.0, tl.float16) + excess * _like(0.0, tl.float16)


@triton.jit
def widen_operand(codes: tl.tensor, fmt: tl.constexpr) -> tl.tensor:
    """Ready a tile of bytes for a `dot` in fp16."""
    # Triton 3.1 would decode in the tensor core's layout, and crash. A reshape stops it.
    flat = tl.reshape(decode_fp8(codes, fmt, False), (codes.shape[0] * codes.shape[1],))

    return tl.reshape(flat, codes.shape)


@triton.jit
def widen_weights(
    codes: tl.tensor, fmt: tl.constexpr, dtype: tl.constexpr, native: tl.constexpr
) -> tl.tensor:
    """Ready a tile of bytes for a `dot` with activations of `dtype`, which holds them exactly."""
    return (decode_fp8(codes, fmt, True) if native else widen_operand(codes, fmt)).to(dtype)


@triton.jit
def widen_words(words: tl.tensor, fmt: tl.constexpr) -> tl.tensor:
    """This is `widen_operand` for int32 words of four codes, in half the instructions.

    It swaps each word's middle two, which a `dot` of two such operands does not notice.
    """
    even, odd = words << 8, words

    if fmt == "e5m2":
        even, odd = even & ~0x00FF00FF, odd & ~0x00FF00FF
    else:
        even = (words << 7) & 0x3F803F80 | even & ~0x7FFF7FFF
        odd = (words >> 1) & 0x3F803F80 | odd & ~0x7FFF7FFF

    halves = tl.join(tl.join(even, odd), tl.join(even >> 16, odd >> 16)).to(tl.int16)
    values = tl.reshape(halves, (words.shape[0], 4 * words.shape[1])).to(tl.float16, bitcast=True)

    return values if fmt == "e5m2" else _rebiased(values)


@triton.jit
def interleaved(codes: tl.tensor) -> tl.tensor:
    """Order each 16 columns as 0, 8, 1, 9 and so on, as 4-bit weights decode to FP8."""
    halves = tl.reshape(codes, (codes.shape[0], codes.shape[1] // 16, 2, 8))

    return tl.reshape(tl.permute(halves, (0, 1, 3, 2)), codes.shape)


@rowwise
@triton.jit
def cast_rows(
    values: tl.tensor,
    dtype: tl.constexpr,
    pow2: tl.constexpr,
    native: tl.constexpr,
    interleave: tl.constexpr,
    ptx: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Round a tile to `dtype`, and cast each row to e4m3. Return bytes and a column of scales."""
    # A single value's conversion would queue at the unit that also computes the activation's
    # exponentials. That of a pair does not, and with a zero as its lower half, the pair is an fp32.
    if ptx and dtype == tl.bfloat16:
        values = tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;",
            "=r,f",
            [values],
            tl.int32,
            is_pure=True,
            pack=1,
        ).to(tl.float32, bitcast=True)
    else:
        values = values.to(dtype)

    scales = fp8_scale(scaling.amax(values), 1e-10, "e4m3", pow2)[:, None]
    codes = quantize_fp8(values, scales, True, "e4m3", native)

    return interleaved(codes) if interleave else codes, scales


@triton.jit
def cast_operand(
    values: tl.tensor, pow2: tl.constexpr, native: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This is `cast_rows`, with the codes ready for a `dot`."""
    codes, scales = cast_rows(values, values.dtype, pow2, native, False, False)

    return codes.to(tl.float8e4nv, bitcast=True) if native else widen_operand(codes, "e4m3"), scales


@triton.jit
def _like(number: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Before Triton 3.2, a plain number would make the result 32 bits wide."""
    return tl.full((), number, dtype)


@triton.jit
def _round_to_code(magnitude: tl.tensor, fmt: tl.constexpr) -> tl.tensor:
    """Round an fp32 magnitude, already clamped, to the nearest even code."""
    mantissa: tl.constexpr = 3 if fmt == "e4m3" else 2
    least: tl.constexpr = 121 if fmt == "e4m3" else 113  # The least normal's exponent in fp32.
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, least)

    # Adding a number whose last bit is worth one step rounds, and leaves the count of steps.
    offset = (exponent + (23 - mantissa)) << 23
    steps = (magnitude + offset.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - offset

    return ((exponent - least) << mantissa) + steps
