"""Device functions that bring a tile of words, as `runs.py` packs them, into a matrix's order.

From Triton 3.3 on, these reshapes and permutations only rename registers: the packed order is the
one in which `wgmma` wants its left operand. Axes are named as in the packer.
"""

import triton
import triton.language as tl


@triton.jit
def by_row(words: tl.tensor) -> tl.tensor:
    """Return `[row, group, lane]`."""
    chunks: tl.constexpr = words.shape[0]
    rows: tl.constexpr = words.shape[1] * words.shape[2] // 8

    # From [chunk, slab, line, lane, half, group].
    word = tl.reshape(words.to(tl.uint32, bitcast=True), (chunks, rows // 16, 8, 4, 2, 2))

    return tl.reshape(tl.permute(word, (1, 4, 2, 0, 5, 3)), (rows, chunks * 2, 4))


@triton.jit
def rows_last(words: tl.tensor) -> tl.tensor:
    """Return `[group, 1, lane, 1, row]`, with room for the pair and the side.

    This is for a Triton that moves each join through shared memory. There, threads lie along the
    last axes, so each keeps its words and opens them in place.
    """
    groups: tl.constexpr = words.shape[0] * 2
    slabs: tl.constexpr = words.shape[1] * words.shape[2] // 128
    word = tl.reshape(words.to(tl.uint32, bitcast=True), (groups // 2, slabs, 8, 4, 2, 2))

    return tl.reshape(tl.permute(word, (0, 5, 3, 1, 4, 2)), (groups, 1, 4, 1, slabs * 16))


@triton.jit
def joined(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Return `[row, group, pair, lane]` of the four pairs that `by_row`'s words hold."""
    pairs = tl.permute(tl.join(tl.join(first, second), tl.join(third, fourth)), (0, 1, 4, 3, 2))

    return tl.reshape(pairs, (first.shape[0], first.shape[1], 4, 4))


@triton.jit
def packed(
    pairs: tl.tensor, other: tl.tensor, operation: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Apply "mul" or "sub" to each half of a pair, and the 16-bit float with the bits `other`."""
    kind: tl.constexpr = ".bf16x2" if dtype == tl.bfloat16 else ".f16x2"

    return tl.inline_asm_elementwise(
        "{.reg .b32 p; mov.b32 p, {$2, $2}; " + operation + kind + " $0, $1, p;}",
        "=r,r,h",
        [pairs, other.to(tl.int16)],
        tl.uint32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def sides(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Open pairs of 16-bit floats into a last axis, in a way that the assembler sees to be free."""
    low, high = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), is_pure=True, pack=1
    )

    return tl.join(low, high).to(dtype, bitcast=True)


@triton.jit
def as_matrix(values: tl.tensor) -> tl.tensor:
    return tl.reshape(values, (values.shape[0], values.numel // values.shape[0]))


@triton.jit
def picked(low: tl.tensor, high: tl.tensor, which: tl.tensor, ptx: tl.constexpr) -> tl.tensor:
    """Return the four of the eight bytes of `low` and `high` that the nibbles of `which` name.

    This is PTX's `prmt`: a nibble's top bit fills its byte with the sign of the one named.
    """
    zero = tl.full((), 0, tl.uint32)
    low, high, which = zero + low, zero + high, zero + which

    if ptx:
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, which], tl.uint32, True, 1
        )
    else:
        result = zero

        for i in tl.static_range(4):
            nibble = which >> 4 * i
            byte = tl.where(nibble & 4 == 0, low, high) >> (nibble & 3) * 8 & 255
            result |= tl.where(nibble & 8 == 0, byte, (byte >> 7) * 255) << 8 * i

    return result


@triton.jit
def merged(mask: tl.tensor, ones: tl.tensor, zeros: tl.tensor, ptx: tl.constexpr) -> tl.tensor:
    """Take each bit from `ones` or `zeros`, as `mask` says. LLVM would use two instructions."""
    mask = tl.full((), 0, tl.uint32) + mask

    if ptx:
        result = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xCA;", "=r,r,r,r", [mask, ones, zeros], tl.uint32, True, 1
        )
    else:
        result = zeros ^ (ones ^ zeros) & mask

    return result


@triton.jit
def as_bytes(first: tl.tensor, second: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return `[rows, K]` in FP8, from the two words of bytes that each of `by_row`'s becomes.

    The `first` holds pairs 0 and 1, in the order `(side, pair)`. Thus a thread of an FP8 `wgmma`
    keeps its bytes, and each 16 columns are interleaved: 0, 8, 1, 9 and so on.
    """
    words = tl.permute(tl.join(first, second), (0, 1, 3, 2))
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    odd = tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8))

    return as_matrix(tl.join(even, odd)).to(dtype, bitcast=True)
