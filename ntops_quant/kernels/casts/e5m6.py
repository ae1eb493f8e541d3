"""E5M6 with one scale for each row: eight values in three 32-bit words.

To encode, a program owns `block` whole rows. To decode, it owns one tile.
"""

import functools

import ninetoothed.language as ntl

from ntops_quant.formats import scaling
from ntops_quant.formats.e5m6 import codes as e5m6
from ntops_quant.kernels import groups
from ntops_quant.language import Pair, constants


def arrangement_encode(x, words, scales, pow2, *, block, chunk):
    words = groups.split(words, 3).tile((block, chunk // 8, 3)).squeeze(2).tile((1, -1))
    words.dtype = words.dtype.squeeze(0)

    return groups.whole_groups(x, -1, block, chunk), words, groups.scales(scales, block), pow2


def application_encode(x, words, scales, pow2):
    largest = ntl.full(scales.shape, 1e-4, dtype=ntl.float32)

    for i in range(x.shape[0]):
        largest = ntl.maximum(largest, scaling.amax(x[i]))

    factors = ntl.div_rn(largest, 65024.0)

    if pow2:
        factors = scaling.ceil_pow2(factors)

    inverses = ntl.div_rn(1.0, factors) if pow2 else ntl.div_rn(65024.0, largest)

    for i in range(x.shape[0]):
        words[i] = e5m6.encode_e5m6(scaling.widen(x[i]) * inverses[:, None])

    scales = factors


def premake_encode(*, leading: int, width: int, block: int, chunk: int, pow2: bool) -> Pair:
    tensors = (
        groups.rows("x", width, leading),
        groups.rows("words", width // 8 * 3),
        groups.rows("scales", 1),
        *constants(pow2=pow2),
    )

    return (
        functools.partial(arrangement_encode, block=block, chunk=chunk),
        application_encode,
        tensors,
    )


def arrangement_decode(y, words, scales, *, block, chunk):
    y = y.tile((block, chunk))
    words = groups.split(words, 3).tile((block, chunk // 8, 1))
    words.dtype = words.dtype.squeeze(2)
    words = words.tile((1, 1, -1)).squeeze(2)
    words.dtype = words.dtype.squeeze((0, 1))

    return y, words, groups.scales(scales, block, y.shape[1])


def application_decode(y, words, scales):
    factors = scales
    y = e5m6.decode_e5m6(words[0], words[1], words[2]) * factors[:, None]


def premake_decode(*, leading: tuple[int, ...], width: int, block: int, chunk: int) -> Pair:
    tensors = (
        groups.rows("y", width),
        groups.rows("words", width // 8 * 3, leading[0]),
        groups.rows("scales", 1, leading[1]),
    )

    return (
        functools.partial(arrangement_decode, block=block, chunk=chunk),
        application_decode,
        tensors,
    )
