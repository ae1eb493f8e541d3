"""The device function that finds NVFP4's scales, on tiles of `[groups, values]`."""

import triton
import triton.language as tl

from ntops_quant.formats.fp8 import codes as fp8


@triton.jit
def nvfp4_scale(values: tl.tensor, global_scale: tl.tensor, native: tl.constexpr) -> tl.tensor:
    """Return each group's e4m3 byte by ModelOpt's rule. A group with a NaN gets NaN."""
    # Compared as integers, NaN is the largest magnitude.
    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    ratio = tl.div_rn(largest, 6.0 * global_scale)
    ratio = tl.where(ratio == 0, 1.0, tl.where(ratio < 2.0**-9, 2.0**-9, ratio))

    return fp8.encode_fp8(ratio, "e4m3", native)
