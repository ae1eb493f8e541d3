"""Device functions that put two 4-bit codes in a byte, on tiles of `[groups, values]`."""

import triton
import triton.language as tl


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
