"""The E2M1 codes of MXFP4 and NVFP4: one by one, or in the words of `runs.py`."""

import triton
import triton.language as tl

from ntops_quant.formats import run_tiles

# For each pair, how far left the decoder rotates a word to bring its codes to `_PLACES`. The lowest
# bit of the last pair would collide with the first pair, so it lies a byte higher.
_ROTATIONS = ((6, 6, 6, 6), (2, 2, 2, 2), (-4, -4, -4, -4), (-8, 0, 0, 0))
_PLACES = (6, 7, 8, 15)  # A code's four bits in a bf16 worth code * 2^-126.

# For each byte of a word's four pairs, where its eight bits lie in the word.
BITS = [
    [
        (place + 16 * side - rotation) % 32
        for side in (0, 1)
        for place, rotation in zip(_PLACES, rotations, strict=True)
    ]
    for rotations in _ROTATIONS
]


@triton.jit
def encode_e2m1(values: tl.tensor) -> tl.tensor:
    """Round fp32 below 8 in size to the nearest even code. It keeps the sign of a zero."""
    # The code is the least of three lines, each rounded by a sum that has no bits for a fraction.
    # The third slope, just under 0.3, passes 6.5 right after 5 and stays below 7.5.
    size = tl.abs(values)
    steep = tl.fma(size, 2.0, 2.0**23 + 4).to(tl.int32, bitcast=True)
    middle = (size + (2.0**23 + 6)).to(tl.int32, bitcast=True)
    flat = tl.fma(size, 0.29999998, 2.0**23 + 9).to(tl.int32, bitcast=True)
    least = tl.minimum(tl.minimum(steep, middle), flat).to(tl.float32, bitcast=True)

    # Each line lies 4 too high. Taking away a 4 with the value's sign adds 8 to a negative's code,
    # in one logic instruction less than moving the sign bit there.
    four = values.to(tl.int32, bitcast=True) & ~0x7FFFFFFF | 0x40800000

    return (least - four.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    # In these bits of an fp16, a code is worth 2^-14 of its value.
    bits = (codes & 8) << 12 | (codes & 7) << 9

    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def pairs_of(words: tl.tensor) -> tl.tensor:
    """Return `[row, group, pair, lane]`: two bf16 in 32 bits, each worth code * 2^-126."""
    first, second, third, fourth = _opened(run_tiles.by_row(words))

    return run_tiles.joined(first, second, third, fourth)


@triton.jit
def _opened(word: tl.tensor) -> tuple[tl.tensor, ...]:
    return (
        word << 6 & 0x81C081C0,
        word << 2 & 0x81C081C0,
        (word >> 4 | word << 28) & 0x81C081C0,
        word & 0x81808180 | word >> 8 & 0x00400040,
    )


@triton.jit
def multiply(pairs: tl.tensor, factors: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return run_tiles.sides(run_tiles.packed(pairs, factors, "mul", dtype), dtype)


@triton.jit
def as_fp16(pairs: tl.tensor) -> tl.tensor:
    """Times 9 copies the magnitudes three bits up, where fp16 reads them as code * 2^-14."""
    return pairs * 9 & 0x8E008E00


@triton.jit
def values_of(pairs: tl.tensor) -> tl.tensor:
    """Return the value of each code in fp32, with the pairs opened into a last axis."""
    bits = as_fp16(pairs)
    halves = tl.join(bits.to(tl.uint16), (bits >> 16).to(tl.uint16))

    return halves.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def values_rows_last(words: tl.tensor) -> tl.tensor:
    """Return each code * 2^-14 in fp32, on the axes of `run_tiles.rows_last`."""
    bits = fp16_pair(run_tiles.rows_last(words), tl.arange(0, 4)[None, :, None, None, None])
    bits >>= tl.arange(0, 2)[None, None, None, :, None] * 16

    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def fp16_pair(word: tl.tensor, pair: tl.tensor) -> tl.tensor:
    """Return that `pair` of a word's four, as `as_fp16` gives it."""
    first, second, third, fourth = _opened(word)
    pairs = tl.where(pair < 2, tl.where(pair < 1, first, second), tl.where(pair < 3, third, fourth))

    return as_fp16(pairs)
