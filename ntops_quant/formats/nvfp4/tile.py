"""Device functions that decode a tile of packed NVFP4 weights. Axes are named as in `runs.py`.

The scales are words of `[chunk, (slab, line, half)]`, each with the four of one row. Both decoders
return code * scale * 2^-7, which bf16 and fp16 hold exactly. They ignore a scale's sign.
"""

import functools

import triton
import triton.language as tl

from ntops_quant.formats import e2m1, run_tiles
from ntops_quant.formats.operands import Decoder
from ntops_quant.language import rowwise


@functools.cache
def decoder(dtype: tl.dtype, packed: bool) -> Decoder:
    function = decode_packed if packed else decode_by_shifts

    return Decoder("nvfp4", 64, 16, functools.partial(function, dtype=dtype), rescale)


@triton.jit
def decode_packed(
    words: tl.tensor, scales: tl.tensor, zeros: None, row_scales: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Return the `[rows, K]` weights, two to an instruction."""
    pairs = e2m1.pairs_of(words)

    # In these bits, an e4m3 code is worth 2^-120 of its value in bf16, and 2^-8 in fp16.
    if dtype == tl.bfloat16:
        factors = tl.join(scales << 4, scales >> 4) & 0x07F007F0
        factors = _times(_times(factors, 0x7F00, dtype), 0x7780, dtype)  # 2^127 and 2^112.
    else:
        factors = _times(tl.join(scales << 7, scales >> 1) & 0x3F803F80, 0x7800, dtype)  # 2^15.
        pairs = e2m1.as_fp16(pairs)

    chunks: tl.constexpr = scales.shape[0]
    rows: tl.constexpr = pairs.shape[0]

    # From [chunk, slab, line, half, scale of a group, group, pair of a scale].
    each = run_tiles.sides(factors, tl.int16)
    each = tl.reshape(tl.join(each, each), (chunks, rows // 16, 8, 2, 2, 2, 2))
    each = tl.reshape(tl.permute(each, (1, 3, 2, 0, 5, 4, 6)), (rows, chunks * 2, 4, 1))

    return run_tiles.as_matrix(e2m1.multiply(pairs, each, dtype))


@triton.jit
def decode_by_shifts(
    words: tl.tensor, scales: tl.tensor, zeros: None, row_scales: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """This is `decode_packed` in plain Triton, on the axes of `run_tiles.rows_last`."""
    chunks: tl.constexpr = scales.shape[0]
    rows: tl.constexpr = scales.shape[1] * scales.shape[2]
    word = tl.permute(tl.reshape(scales, (chunks, rows // 16, 8, 2)), (0, 1, 3, 2))
    byte = tl.reshape(word, (chunks, 1, rows)) >> tl.arange(0, 4)[None, :, None] * 8 & 0x7F
    factors = (byte << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**15
    codes = tl.reshape(e2m1.values_rows_last(words), (chunks * 4, 16, rows))
    values = codes * tl.reshape(factors, (chunks * 4, 1, rows))

    return tl.trans(tl.reshape(values, (chunks * 64, rows)).to(dtype))


@rowwise
@triton.jit
def rescale(sums: tl.tensor, row_scales: tl.tensor) -> tl.tensor:
    return sums * (row_scales * 2.0**7)


@triton.jit
def _times(pairs: tl.tensor, bits: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return run_tiles.packed(pairs, tl.full((), bits, tl.int16), "mul", dtype)
