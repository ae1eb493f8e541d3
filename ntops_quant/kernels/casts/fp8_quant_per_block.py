"""FP8 with one scale for each block of a matrix.

A program owns one block. Where that is a single tile, the compiler merges its two reads.
"""

import functools

import ninetoothed.language as ntl

from ntops_quant.formats import scaling
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.kernels import groups
from ntops_quant.language import Pair, constants


def arrangement(q, x, scales, *flags, height, group, block, chunk):
    def by_block(tensor):
        tensor = tensor.flatten(end_dim=-2).tile((1, height, group))
        tensor.dtype = tensor.dtype.squeeze(0).tile((block, chunk)).flatten()

        return tensor

    scales = scales.tile((1, 1, 1))
    scales.dtype = scales.dtype.squeeze((0, 1))

    return by_block(q), by_block(x), scales, *flags


def application(q, x, scales, fmt, pow2, native):
    largest = ntl.zeros((1,), dtype=ntl.float32)

    for i in range(x.shape[0]):
        largest = ntl.maximum(largest, ntl.max(scaling.amax(x[i])))

    factor = fp8.fp8_scale(largest, 1e-4, fmt, pow2)

    for i in range(x.shape[0]):
        q[i] = fp8.encode_fp8(scaling.widen(x[i]) * ntl.div_rn(1.0, factor), fmt, native)

    scales = scaling.encode_scale(factor, scales.dtype)


def premake(
    *,
    leading: int,
    width: int,
    height: int,
    group: int,
    block: int,
    chunk: int,
    fmt: str,
    pow2: bool,
    native: bool,
) -> Pair:
    """Blocks are `height` (-1: all rows) by `group`, and tiles `block` by `chunk`."""
    tensors = (
        groups.rows("q", width, 2),
        groups.rows("x", width, leading),
        groups.rows("scales", -(-width // group), 2),
        *constants(fmt=fmt, pow2=pow2, native=native),
    )
    tiles = {"height": height, "group": group, "block": block, "chunk": chunk}

    return functools.partial(arrangement, **tiles), application, tensors
