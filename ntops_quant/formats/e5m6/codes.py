"""Device functions for E5M6, on tiles of `[groups, values]`."""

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
