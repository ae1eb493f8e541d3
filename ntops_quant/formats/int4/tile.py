"""Device functions that decode a tile of packed INT4 weights. Axes are named as in `runs.py`.

Scales and zero points are `[group, (slab, line, half)]`, in the checkpoint's groups of columns.
"""

import functools

import triton
import triton.language as tl

from ntops_quant.formats import run_tiles
from ntops_quant.formats.operands import Decoder
from ntops_quant.language import rowwise


@functools.cache
def decoder(group: int, stored: tl.dtype, dtype: tl.dtype, ptx: bool, free_joins: bool) -> Decoder:
    """Decode to `dtype`, with scales that are `stored` as bf16, fp16 or fp32."""
    function = decode_packed if ptx and free_joins else decode_by_shifts
    decode = functools.partial(function, stored=stored, dtype=dtype)

    return Decoder("int4", group, stored.primitive_bitwidth // 2, decode)


@functools.cache
def fp8_decoder(group: int, stored: tl.dtype, ptx: bool) -> Decoder:
    """e4m3 holds a code less its zero point, but not its product with the scale."""
    decode = functools.partial(decode_e4m3, ptx=ptx)
    scales = functools.partial(step_scales, stored=stored)

    return Decoder(
        "int4", group, stored.primitive_bitwidth // 2, decode, rescale_e4m3, None, True, scales
    )


@triton.jit
def decode_packed(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: "tl.tensor | None",  # Triton 3.1 would evaluate the `|`.
    row_scales: None,
    stored: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Return the `[rows, K]` weights, two to an instruction."""
    # With these bits, the last place of a 16-bit float is worth one, so a code adds itself to it.
    base: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
    word = run_tiles.by_row(words)
    pairs = run_tiles.joined(
        _pair(word, base), _pair(word >> 4, base), _pair(word >> 8, base), _pair(word >> 12, base)
    )
    groups: tl.constexpr = word.shape[1]
    zero = tl.full((), 8, tl.int16) if zeros is None else _by_row(zeros, tl.int16, groups)
    pairs = run_tiles.packed(pairs, zero | base, "sub", dtype)

    if stored == dtype:
        values = run_tiles.sides(
            run_tiles.packed(pairs, _by_row(scales, tl.int16, groups), "mul", dtype), dtype
        )
    else:
        factors = tl.reshape(_by_row(scales, stored, groups), (word.shape[0], groups, 1, 1, 1))
        values = (run_tiles.sides(pairs, dtype).to(tl.float32) * factors.to(tl.float32)).to(dtype)

    return run_tiles.as_matrix(values)


@triton.jit
def decode_by_shifts(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: "tl.tensor | None",  # Triton 3.1 would evaluate the `|`.
    row_scales: None,
    stored: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """This is `decode_packed` in plain Triton, on the axes of `run_tiles.rows_last`."""
    word = run_tiles.rows_last(words)
    pair, side = (
        tl.arange(0, 4)[None, :, None, None, None],
        tl.arange(0, 2)[None, None, None, :, None],
    )

    # The bits of 2^23 + code. Converting an integer is slower.
    codes = (
        (word >> pair * 4 + side * 16 & 15 | 0x4B000000).to(tl.uint32).to(tl.float32, bitcast=True)
    )
    codes = tl.reshape(
        codes, (scales.shape[0], word.shape[0] * 32 // scales.shape[0], word.shape[4])
    )

    zero = 8.0 if zeros is None else _rows_last(zeros, tl.int16)
    values = (codes - (zero + 2.0**23)) * _rows_last(scales, stored)

    return tl.trans(tl.reshape(values, (word.shape[0] * 32, word.shape[4])).to(dtype))


@triton.jit
def decode_e4m3(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: "tl.tensor | None",  # Triton 3.1 would evaluate the `|`.
    row_scales: None,
    ptx: tl.constexpr,
) -> tl.tensor:
    """Return `(q - z) * 2^-9`: in e4m3, a byte below 16 is worth that much of itself."""
    word = run_tiles.by_row(words)

    if zeros is None:
        zero = tl.full((), 0x08080808, tl.uint32)
    else:
        zero = _by_row(zeros, tl.int16, word.shape[1]).to(tl.uint32) * 0x01010101
        zero = tl.reshape(zero, (word.shape[0], word.shape[1], 1))

    first = _less(run_tiles.picked(word, word >> 4, 0x6240, ptx), zero, ptx)
    second = _less(run_tiles.picked(word, word >> 4, 0x7351, ptx), zero, ptx)

    return run_tiles.as_bytes(first, second, tl.float8e4nv)


@rowwise
@triton.jit
def step_scales(scales: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    values = _by_row(scales, stored, 1)

    return tl.reshape(values, (1, values.shape[0])).to(tl.float32)


@rowwise
@triton.jit
def rescale_e4m3(sums: tl.tensor, row_scales: None) -> tl.tensor:
    return sums * 2.0**9


@triton.jit
def _less(codes: tl.tensor, zero: tl.tensor, ptx: tl.constexpr) -> tl.tensor:
    """Return each byte's low nibble less `zero`'s, as a sign and a magnitude."""
    codes &= 0x0F0F0F0F
    below = (zero | 0x80808080) - codes  # Right where its top bit is still set.
    negative = run_tiles.picked(below, 0, 0xBA98, ptx)

    return run_tiles.merged(negative, below, codes + (0x80808080 - zero) ^ 0x80808080, ptx)


@triton.jit
def _pair(word: tl.tensor, base: tl.constexpr) -> tl.tensor:
    """Return `word & 0x000F000F | base`, for both halves, in one instruction."""
    bits = tl.full((), base << 16 | base, tl.uint32)

    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;",
        "=r,r,r",
        [word, bits],
        tl.uint32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def _by_row(words: tl.tensor, dtype: tl.constexpr, wanted: tl.constexpr) -> tl.tensor:
    """Return `[row, wanted, 1, 1]`, where a group may stand for several."""
    values = (
        words if dtype == tl.float32 else tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    )
    groups: tl.constexpr = words.shape[0]
    rows: tl.constexpr = values.numel // groups

    # After a broadcast in place of these joins, Triton would have each thread load 16 words.
    for doubling in tl.static_range(3):
        if wanted > groups << doubling:
            values = tl.join(values, values)

    values = tl.reshape(values, (groups, rows // 16, 8, 2, wanted // groups))

    return tl.reshape(tl.permute(values, (1, 3, 2, 0, 4)), (rows, wanted, 1, 1)).to(
        dtype, bitcast=True
    )


@triton.jit
def _rows_last(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return `[group, 1, row]` in fp32."""
    groups: tl.constexpr = words.shape[0]

    if dtype == tl.float32:
        values = tl.permute(
            tl.reshape(words, (groups, words.numel // groups // 16, 8, 2)), (0, 1, 3, 2)
        )
    else:
        word = tl.reshape(words, (groups, words.numel // groups // 8, 1, 8))
        values = (word >> tl.arange(0, 2)[None, None, :, None] * 16).to(tl.int16)

    values = tl.reshape(values, (groups, 1, values.numel // groups))

    # Triton 3.1 cannot reinterpret as a type that is a parameter.
    if dtype == tl.float16:
        values = values.to(tl.float16, bitcast=True)
    elif dtype == tl.bfloat16:
        values = values.to(tl.bfloat16, bitcast=True)
    elif dtype == tl.float32:
        values = values.to(tl.float32, bitcast=True)

    return values.to(tl.float32)
