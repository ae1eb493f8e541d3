"""Adds up the fp32 partial results of a GEMM that was split along K, always in the same order.

A program owns `block` elements of one output row.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.language import Pair, constants


def arrangement(y, partials, bias, has_bias, *, block):
    y = y.tile((1, block))
    partials = partials.tile((1, 1, block)).tile((-1, 1, 1)).squeeze(0)
    partials.dtype = partials.dtype.squeeze((1, 2))
    partials.dtype.dtype = partials.dtype.dtype.squeeze(0)

    return y, partials, bias.tile((1, block)).expand((y.shape[0], -1)), has_bias


def application(y, partials, bias, has_bias):
    total = partials[0]

    for i in ntl.static_range(1, partials.shape[0]):
        total += partials[i]

    if has_bias:
        total += ntl.cast(bias, ntl.float32)

    y = total


def premake(*, n: int, splits: int, has_bias: bool, block: int) -> Pair:
    tensors = (
        Tensor(shape=(None, n), name="y"),
        Tensor(shape=(splits, None, n), name="partials"),
        Tensor(shape=(1, n), name="bias"),
        *constants(has_bias=has_bias),
    )

    return functools.partial(arrangement, block=block), application, tensors
