"""The MXFP4 decoder for a Triton before 3.3, which moves each permutation through shared memory.

So the arrangement has each thread load the words that it opens, and no axis is permuted. The layout
of that load then lasts until the tensor core's operand is stored, two values at a time. Axes are
named as in `runs.py`.
"""

import triton
import triton.language as tl
from ninetoothed import Tensor

from ntops_quant.formats import e2m1
from ntops_quant.language.indices import Index, remap


def view(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Order the words as `(row, lane, group)`, and repeat the scales' as `(row, lane)`."""

    def word(*at: Index) -> tuple[Index, ...]:
        i = at[-1]

        return *at[:-1], i // 128 * 128 + i // 2 % 32 * 4 + i // 64 % 2 * 2 + i % 2

    def scale(*at: Index) -> tuple[Index, ...]:
        return *at[:-1], at[-1] // 64 * 8 + at[-1] // 4 % 8

    repeated = *scales.shape[:-1], scales.shape[-1] * 8

    return remap(codes, codes.shape, word), remap(scales, repeated, scale)


@triton.jit
def decode_blocked(
    words: tl.tensor, scales: tl.tensor, zeros: None, row_scales: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """This is `tile.decode_relative` on tiles of `view`. Any bits give finite values."""
    chunks: tl.constexpr = words.shape[0]
    rows: tl.constexpr = words.numel // 8

    # The axes are [row, (group, pair), lane]. A thread has all of the second, so its selects fold.
    place = tl.arange(0, 8)[None, :, None]
    low, high = tl.split(tl.reshape(words.to(tl.uint32, bitcast=True), (rows, 1, 4, 2)))
    bits = e2m1.fp16_pair(tl.where(place < 4, low, high), place % 4)

    # Only a block of zeros lies so far below its row's scale that its factor would underflow.
    half = (tl.arange(0, rows) // 8 % 2)[:, None, None]
    byte = tl.reshape(scales, (rows, 1, 4)) >> half * 16 >> place // 4 * 8 & 255
    factors = (tl.maximum(byte - 112, 0) << 23).to(tl.float32, bitcast=True)
    values = tl.join(_scaled_side(bits, factors, dtype), _scaled_side(bits >> 16, factors, dtype))
    values = tl.reshape(values, (rows, 64))

    if chunks > 1:
        values = tl.permute(tl.reshape(values, (chunks, rows // chunks, 64)), (1, 0, 2))
        values = tl.reshape(values, (rows // chunks, chunks * 64))

    return values


@triton.jit
def _scaled_side(bits: tl.tensor, factors: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * factors

    # The values are exact in `dtype`, so bf16 is their upper half. Rounding is slower.
    if dtype == tl.bfloat16:
        values = (values.to(tl.int32, bitcast=True) >> 16).to(tl.int16)
        values = values.to(tl.bfloat16, bitcast=True)

    return values.to(dtype)
