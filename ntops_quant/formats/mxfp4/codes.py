"""The device function that finds MXFP4's scales, on tiles of `[groups, values]`."""

import triton
import triton.language as tl


@triton.jit
def mxfp4_scale(values: tl.tensor, mode: tl.constexpr) -> tl.tensor:
    """Return each group's E8M0 byte, in int32."""
    # Compared as integers, NaN is the largest magnitude. A shift drops the sign on the unit that
    # multiplies, while a mask would queue at the busier one for logic.
    bits = (tl.max(values.to(tl.uint32, bitcast=True) << 1, 1) >> 1).to(tl.int32)

    if mode == "ceil":
        least = tl.div_rn(bits.to(tl.float32, bitcast=True), 6.0).to(tl.int32, bitcast=True)
        byte = tl.where(least <= 0x400000, 0, tl.minimum((least + 0x7FFFFF) >> 23, 254))
    else:
        byte = tl.maximum(((bits + (0x200000 if mode == "even" else 0)) >> 23) - 2, 0)

    return tl.where(bits > 0x7F800000, 255, byte)
