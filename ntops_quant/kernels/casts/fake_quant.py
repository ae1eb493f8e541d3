"""Quantizes and dequantizes at once or, going `backward`, masks the gradient where that clipped.

Tensors are `[outer, rows, columns]`, and a scale varies with the row, the column, or neither. A
program owns one tile.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.formats import fp8, scaling
from ntops_quant.kernels import groups
from ntops_quant.language import Pair, constants


def arrangement(y, x, grad, scale, zero_point, *flags, block, chunk):
    def broadcast(tensor):
        down, across = tiles[0].shape

        if tensor.shape[1] > 1:
            tensor = groups.as_rows(tensor.expand((x.shape[0], -1, -1)))

            return tensor.tile((block, 1)).expand((-1, across))

        if tensor.shape[2] > 1:
            return tensor.squeeze(0).tile((1, chunk)).expand((down, -1))

        return tensor.squeeze(0).tile((1, 1)).expand((down, across))

    tiles = [groups.as_rows(tensor).tile((block, chunk)) for tensor in (y, x, grad)]

    return *tiles, broadcast(scale), broadcast(zero_point), *flags


def application(y, x, grad, scale, zero_point, fmt, qmin, qmax, has_zero_point, backward, native):
    values, factors = ntl.cast(x, ntl.float32), scale

    if fmt == "int":
        shift = ntl.cast(zero_point, ntl.float32) if has_zero_point else 0.0
        codes = scaling.round_even(values * ntl.div_rn(1.0, factors)) + shift
        passes = (codes >= qmin) & (codes <= qmax)
        result = ntl.where(codes < qmin, qmin, ntl.where(codes > qmax, qmax, codes)) - shift
    else:
        codes = fp8.quantize_fp8_per_tensor(values, factors, fmt, False, native)
        passes = ntl.abs(scaling.divide(values, factors)) <= fp8.largest(fmt)
        result = ntl.cast(fp8.decode_fp8(codes, fmt, native), ntl.float32)

    y = ntl.where(passes, grad, 0.0) if backward else result * factors


def premake(
    *,
    height: int,
    width: int,
    by_column: bool,
    block: int,
    chunk: int,
    fmt: str,
    qmin: int,
    qmax: int,
    has_zero_point: bool,
    backward: bool,
    native: bool,
) -> Pair:
    """`fmt` is "int", "e4m3" or "e5m2". Scales are `[1, height, width if by_column else 1]`."""
    channels = (1, height, width if by_column else 1)
    tensors = (
        *(Tensor(shape=(None, height, width), name=name) for name in ("y", "x", "grad")),
        *(Tensor(shape=channels, name=name) for name in ("scale", "zero_point")),
        *constants(fmt=fmt, qmin=float(qmin), qmax=float(qmax), has_zero_point=has_zero_point),
        *constants(backward=backward, native=native),
    )

    return functools.partial(arrangement, block=block, chunk=chunk), application, tensors
