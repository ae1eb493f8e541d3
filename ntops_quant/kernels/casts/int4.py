"""INT4 with one scale for each group of a row, two values in a byte.

To quantize, a program owns `block` whole groups, and those go on to the end of the padded row. To
dequantize, it owns one tile.
"""

import functools

import ninetoothed.language as ntl

from ntops_quant.formats import nibbles, scaling
from ntops_quant.formats.int4 import codes as int4
from ntops_quant.kernels import groups
from ntops_quant.language import Pair, constants


def arrangement_quant(packed, x, scales, *flags, group, block, chunk, warp_size):
    columns = 2 * packed.shape[1]
    x = groups.as_rows(x).pad(((0, 0), (0, columns - x.shape[-1])))
    scales = groups.as_rows(scales).pad(((0, 0), (0, -(-columns // group) - scales.shape[-1])))

    return (
        groups.whole_groups(packed, group // 2, block, chunk // 2),
        groups.in_runs(groups.whole_groups(x, group, block, chunk), warp_size),
        groups.scales(scales, block),
        *flags,
    )


def application_quant(packed, x, scales, width, group, dynamic, flip):
    block: ntl.constexpr = packed.dtype.shape[0]
    chunk: ntl.constexpr = packed.dtype.shape[1] * 2

    if dynamic:
        largest = ntl.zeros(scales.shape, dtype=ntl.float32)

        for i in range(x.shape[0]):
            largest = ntl.maximum(largest, scaling.amax(ntl.reshape(x[i], (block, chunk))))

        factors = ntl.div_rn(largest, 7.5)
        factors = ntl.where(factors == 0, 2.0**-23, factors)
    else:
        factors = scales

    for i in range(x.shape[0]):
        values = scaling.widen(ntl.reshape(x[i], (block, chunk)))

        if dynamic:
            shift = scaling.moderating_shift(factors)[:, None]
            values = scaling.divide_moderate(values * shift, factors[:, None] * shift)
        else:
            values = scaling.divide(values, factors[:, None])
            values = ntl.where(values == values, values, 0.0)

        codes = int4.encode_int4(values)

        # Padding reads as 0 and so has code 0, which it keeps in both encodings.
        starts = scales.offsets(-1) * group + i * chunk
        real = starts[:, None] + ntl.arange(0, chunk)[None, :] < width
        packed[i] = nibbles.pack_nibbles(codes ^ ntl.where(real, flip, 0))

    if dynamic:
        scales = factors


def premake_quant(
    *,
    leading: tuple[int, ...],
    width: int,
    pitch: int,
    group: int,
    block: int,
    chunk: int,
    dynamic: bool,
    flip: int,
    warp_size: int,
) -> Pair:
    """`group` is even, and `pitch` is a row's bytes. `flip` is 8 for offset-8 codes, or else 0."""
    tensors = (
        groups.rows("packed", pitch),
        groups.rows("x", width, leading[0]),
        groups.rows("scales", -(-width // group), leading[1]),
        *constants(width=width, group=group, dynamic=dynamic, flip=flip),
    )
    tiles = {"group": group, "block": block, "chunk": chunk, "warp_size": warp_size}

    return functools.partial(arrangement_quant, **tiles), application_quant, tensors


def arrangement_dequant(y, packed, scales, flip, *, group, block, chunk):
    y = groups.chunks(y, group, block, chunk)
    packed = groups.chunks(packed, group // 2, block, chunk // 2)

    return y, packed, groups.scales(scales, block, y.shape[1]), flip


def application_dequant(y, packed, scales, flip):
    pairs, factors = packed, scales
    y = int4.decode_int4(nibbles.unpack_nibbles(pairs) ^ flip) * factors[:, None]


def premake_dequant(
    *, leading: tuple[int, ...], width: int, group: int, block: int, chunk: int, flip: int
) -> Pair:
    tensors = (
        groups.rows("y", width),
        groups.rows("packed", -(-width // 2), leading[0]),
        groups.rows("scales", -(-width // group), leading[1]),
        *constants(flip=flip),
    )
    tiles = {"group": group, "block": block, "chunk": chunk}

    return functools.partial(arrangement_dequant, **tiles), application_dequant, tensors
