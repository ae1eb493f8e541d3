"""Device functions for the formats that do not fill whole bytes: E5M6, E2M1 and INT4.

They take and return tiles of `[groups, values]`.
"""

import triton
import triton.language as tl


@triton.jit
def encode_e5m6(values: tl.tensor) -> tl.tensor:
    """Return `[groups, values / 8, 4]` in uint32: three words of eight codes, and a spare one."""
    half = values.to(tl.float16, fp_downcast_rounding="rtz").to(tl.uint16, bitcast=True)
    half = half.to(tl.uint32)

    # Round up where the low 17 bits, with the code's last bit to break a tie, are over a half.
    # Below 2^-14 those are not the bits that were cut off, but TileKernels' bytes depend on them.
    rest = values.to(tl.uint32, bitcast=True) << 15 | half & 16
    codes = (half >> 4) + (rest > 0x80000000).to(tl.uint32)

    first, second = tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 8, 2, 2, 2)))
    even, odd = tl.split(first << 12 | second)
    a, c = tl.split(even)
    b, d = tl.split(odd)
    words = tl.join(tl.join(a << 8 | b >> 16, c << 24 | d), tl.join(b << 16 | c >> 8, d))

    return tl.reshape(words, (a.shape[0], a.shape[1], 4))


@triton.jit
def decode_e5m6(high: tl.tensor, middle: tl.tensor, low: tl.tensor) -> tl.tensor:
    """Return the eight fp32 values of each three words."""
    high, middle = high.to(tl.uint32, bitcast=True), middle.to(tl.uint32, bitcast=True)
    low = low.to(tl.uint32, bitcast=True)
    pairs = tl.join(
        tl.join(high >> 8, middle << 8 | low >> 24), tl.join(high << 16 | middle >> 16, low)
    )
    halves = (tl.join(pairs >> 8, pairs << 4) & 0xFFF0).to(tl.uint16).to(tl.float16, bitcast=True)

    return tl.reshape(halves, (high.shape[0], high.shape[1] * 8)).to(tl.float32)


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


@triton.jit
def pack_nibbles(codes: tl.tensor) -> tl.tensor:
    """Put each even code in the low half of a byte, and the next in the high half.

    Bits 4 to 7 of a code must be clear; higher ones do not matter.
    """
    low, high = tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 2, 2)))

    return (low + high * 16).to(tl.uint8)


@triton.jit
def unpack_nibbles(packed: tl.tensor) -> tl.tensor:
    return tl.interleave(packed.to(tl.int32) & 15, packed.to(tl.int32) >> 4)
