"""Device functions that decode a tile of packed MXFP4 weights. Axes are named as in `runs.py`."""

import functools

import triton
import triton.language as tl

from ntops_quant.formats import e2m1, run_tiles, scaling
from ntops_quant.formats.mxfp4 import blocked
from ntops_quant.formats.operands import Decoder
from ntops_quant.language import rowwise


@functools.cache
def decoder(dtype: tl.dtype | None, ptx: bool, free_joins: bool) -> Decoder:
    """Decode to bf16, fp16 or e5m2 or, for scales that spread too wide for those, to fp32."""
    if dtype is None:
        return Decoder("mxfp4", 64, 8, decode_absolute, None, scaling.widen)

    if dtype == tl.float8e5:
        return Decoder(
            "mxfp4", 64, 8, functools.partial(decode_e5m2, ptx=ptx), rescale_e5m2, fp8=True
        )

    if not free_joins:
        decode = functools.partial(blocked.decode_blocked, dtype=dtype)

        return Decoder("mxfp4", 64, 8, decode, rescale, view=blocked.view)

    decode = functools.partial(decode_relative, dtype=dtype, ptx=ptx)

    return Decoder("mxfp4", 64, 8, decode, rescale)


@triton.jit
def decode_relative(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: None,
    row_scales: tl.tensor,
    dtype: tl.constexpr,
    ptx: tl.constexpr,
) -> tl.tensor:
    """Return the `[rows, K]` weights in `dtype`, each row divided by 2^(`row_scales` - 128)."""
    pairs = e2m1.pairs_of(words)

    if not ptx:
        factors = scaling.decode_e8m0(_plain_scale_bytes(scales)) * 2.0**-126
        values = (e2m1.values_of(pairs) * factors[:, :, :, :, None]).to(dtype)
    elif dtype == tl.bfloat16:
        values = e2m1.multiply(pairs, _scale_bytes(scales, 7), dtype)
    else:
        factors = tl.maximum(_scale_bytes(scales, 0) - 224, 0) << 10
        values = e2m1.multiply(e2m1.as_fp16(pairs), factors, dtype)

    return run_tiles.as_matrix(values)


@triton.jit
def decode_e5m2(
    words: tl.tensor, scales: tl.tensor, zeros: None, row_scales: tl.tensor, ptx: tl.constexpr
) -> tl.tensor:
    """This is `decode_relative` in e5m2, which holds every scaled code exactly.

    The magnitudes are looked up, four at a time, in a table of the eight that the scale gives.
    """
    word = run_tiles.by_row(words)
    scales = scales.to(tl.uint32, bitcast=True)

    # From [chunk, slab, line, group, half].
    upper = tl.join(run_tiles.picked(scales, 0, 0x4442, ptx), scales >> 24)
    byte = tl.join(tl.join(scales & 255, run_tiles.picked(scales, 0, 0x4441, ptx)), upper)
    byte = tl.reshape(byte, (scales.shape[0], word.shape[0] // 16, 8, 2, 2))
    byte = tl.reshape(tl.permute(byte, (1, 4, 2, 0, 3)), (word.shape[0], word.shape[1], 1))

    # A `byte` of 254 makes the table 2^12 times `decode_relative`'s: the largest that e5m2 holds.
    low = byte * 0x04040400 + (0x72706C00 - 254 * 0x04040400) % 2**32
    high = byte * 0x04040404 + (0x7A787674 - 254 * 0x04040404) % 2**32

    # See `e2m1.BITS`. The magnitudes of pairs 0 and 1 are nibbles, and the others become so.
    later = run_tiles.merged(0x17001700, word >> 2, word << 6, ptx)
    nibbles = run_tiles.picked(word, later, 0x7520, ptx) & 0x77777777
    first = run_tiles.picked(low, high, nibbles, ptx)
    second = run_tiles.picked(low, high, nibbles >> 16, ptx)

    # The signs of the even and the odd bytes.
    first = run_tiles.merged(0x00800080, word >> 2, first, ptx)
    first = run_tiles.merged(0x80008000, word << 2, first, ptx)
    second = run_tiles.merged(0x00800080, word >> 12 | word << 20, second, ptx)
    second = run_tiles.merged(0x80008000, word, second, ptx)

    return run_tiles.as_bytes(first, second, tl.float8e5)


@rowwise
@triton.jit
def rescale(sums: tl.tensor, row_scales: tl.tensor) -> tl.tensor:
    """Undo `decode_relative`'s division."""
    return sums * (scaling.decode_e8m0(row_scales) * 0.5)


@rowwise
@triton.jit
def rescale_e5m2(sums: tl.tensor, row_scales: tl.tensor) -> tl.tensor:
    return rescale(sums * 2.0**-12, row_scales)


@triton.jit
def decode_absolute(
    words: tl.tensor, scales: tl.tensor, zeros: None, row_scales: tl.tensor
) -> tl.tensor:
    """Return the `[rows, K]` weights in fp32, whatever their scales."""
    largest = tl.reshape(row_scales, (row_scales.shape[1], 1, 1, 1)).to(tl.int32)
    byte = (_plain_scale_bytes(scales) + largest - 254) & 255

    return run_tiles.as_matrix(
        e2m1.values_of(e2m1.pairs_of(words)) * scaling.decode_e8m0(byte)[:, :, :, :, None]
    )


@triton.jit
def _scale_bytes(scales: tl.tensor, shift: tl.constexpr) -> tl.tensor:
    """Return `[row, group, 1, 1]`: each byte, shifted left within an int16."""
    chunks: tl.constexpr = scales.shape[0]
    rows: tl.constexpr = scales.shape[1] * scales.shape[2] * 2

    # From [chunk, slab, line, group, half].
    halves = tl.join(scales << shift, scales >> 8 - shift) & 0x00FF00FF << shift
    byte = tl.join(halves.to(tl.int16), (halves >> 16).to(tl.int16))
    byte = tl.permute(tl.reshape(byte, (chunks, rows // 16, 8, 2, 2)), (1, 4, 2, 0, 3))

    return tl.reshape(byte, (rows, chunks * 2, 1, 1))


@triton.jit
def _plain_scale_bytes(scales: tl.tensor) -> tl.tensor:
    """This is `_scale_bytes(scales, 0)` without the joins, which Triton 3.3 cannot lay out."""
    chunks: tl.constexpr = scales.shape[0]
    slabs: tl.constexpr = scales.shape[1] * scales.shape[2] // 8
    word = tl.permute(tl.reshape(scales, (chunks, slabs, 8)), (1, 2, 0))[:, None, :, :, None]
    half, group = tl.arange(0, 2)[None, :, None, None, None], tl.arange(0, 2)

    return tl.reshape(word >> half * 16 + group * 8 & 255, (slabs * 16, chunks * 2, 1, 1))
