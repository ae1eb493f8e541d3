"""Quantizes and dequantizes at once or, given a gradient, masks it where that clipped.

Tensors are `[rows, columns]`, and a scale varies with the row, the column, or neither. A
program owns one tile.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.formats import scaling
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.kernels import groups
from ntops_quant.language import Pair, constants, optional


def arrangement(y, x, grad, scale, zero_point, *flags, by, block, chunk):
    def broadcast(tensor):
        down, across = tiles[0].shape

        if by == "row":
            return groups.as_rows(tensor).tile((block, 1)).expand((-1, across))

        if by == "column":
            return tensor.tile((1, chunk)).expand((down, -1))

        return tensor.tile((1, 1)).expand((down, across))

    tiles = [tensor.tile((block, chunk)) for tensor in (y, x, grad)]

    return *tiles, broadcast(scale), broadcast(zero_point), *flags


def application(y, x, grad, scale, zero_point, fmt, qmin, qmax, native):
    values, factors = ntl.cast(x, ntl.float32), scale

    if fmt == "int":
        shift = 0.0 if zero_point is None else ntl.cast(zero_point, ntl.float32)
        codes = scaling.round_even(values * ntl.div_rn(1.0, factors)) + shift
        passes = (codes >= qmin) & (codes <= qmax)
        result = ntl.where(codes < qmin, qmin, ntl.where(codes > qmax, qmax, codes)) - shift
    else:
        codes = fp8.quantize_fp8_per_tensor(values, factors, fmt, False, native)
        passes = ntl.abs(scaling.divide(values, factors)) <= fp8.largest(fmt)
        result = ntl.cast(fp8.decode_fp8(codes, fmt, native), ntl.float32)

    y = result * factors if grad is None else ntl.where(passes, grad, 0.0)


def premake(
    *,
    leading: int,
    width: int,
    by: str,
    block: int,
    chunk: int,
    fmt: str,
    qmin: int,
    qmax: int,
    native: bool,
) -> Pair:
    """`fmt` is "int", "e4m3" or "e5m2".

    The scale varies `by` "row", "column" or nothing. By row, it and the zero point are columns
    whose rows lie on `leading` axes. Otherwise they are one row.
    """
    channels = (*[None] * leading, 1) if by == "row" else (1, width if by else 1)
    tensors = (
        *(Tensor(shape=(None, width), name=name) for name in ("y", "x")),
        optional(Tensor(shape=(None, width), name="grad")),
        Tensor(shape=channels, name="scale"),
        optional(Tensor(shape=channels, name="zero_point")),
        *constants(fmt=fmt, qmin=float(qmin), qmax=float(qmax), native=native),
    )

    return functools.partial(arrangement, by=by, block=block, chunk=chunk), application, tensors
