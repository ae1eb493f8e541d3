"""Adds up the fp32 partial results of a GEMM that was split along K, always in the same order.

A program owns `block` elements of one output row.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.language import Pair, optional


def arrangement(y, partials, bias, *, block):
    y = y.tile((1, block))
    partials = partials.tile((1, 1, block)).tile((-1, 1, 1)).squeeze(0)
    partials.dtype = partials.dtype.squeeze((1, 2))
    partials.dtype.dtype = partials.dtype.dtype.squeeze(0)

    return y, partials, bias.tile((1, block)).expand((y.shape[0], -1))


def application(y, partials, bias):
    total = partials[0]

    for i in ntl.static_range(1, partials.shape[0]):
        total += partials[i]

    if bias is not None:
        total += ntl.cast(bias, ntl.float32)

    y = total


def premake(*, n: int, splits: int, block: int) -> Pair:
    tensors = (
        Tensor(shape=(None, n), name="y"),
        Tensor(shape=(splits, None, n), name="partials"),
        optional(Tensor(shape=(1, n), name="bias")),
    )

    return functools.partial(arrangement, block=block), application, tensors
