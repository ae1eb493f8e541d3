"""Adds up the fp32 partial results of a GEMM that was split along K, always in the same order.

A program owns `block` elements of one output row.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.language import Pair, constants, named, optional
from ntops_quant.language.functions import DeviceFunction


def _by_split(partials, block):
    partials = partials.tile((1, 1, block)).tile((-1, 1, 1)).squeeze(0)
    partials.dtype = partials.dtype.squeeze((1, 2))
    partials.dtype.dtype = partials.dtype.dtype.squeeze(0)

    return partials


def arrangement(y, partials, bias, *, block):
    y = y.tile((1, block))

    return y, _by_split(partials, block), bias.tile((1, block)).expand((y.shape[0], -1))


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


def arrangement_gated(y, y_scales, gates, ups, *rest, block):
    y, y_scales = y.tile((1, block)), y_scales.tile((1, 1))

    return y, y_scales, _by_split(gates, block), _by_split(ups, block), *rest


@named("sum_gated_splits")
def application_gated(y, y_scales, gates, ups, alpha, limit, activate, cast):
    g, u = gates[0], ups[0]

    for i in ntl.static_range(1, gates.shape[0]):
        g += gates[i]
        u += ups[i]

    values = activate(g, u, alpha, limit)

    if cast is not None:
        values, scales = cast(values)
        y_scales = scales

    y = values


def premake_gated(
    *, n: int, splits: int, block: int, activate: DeviceFunction, cast: DeviceFunction | None
) -> Pair:
    """This is for an expert layer's first projection, whose activation needs the whole sums.

    `cast` turns each block of results into one group of FP8 codes.
    """
    tensors = (
        Tensor(shape=(None, n), name="y"),
        optional(Tensor(shape=(None, -(-n // block)), name="y_scales")),
        *(Tensor(shape=(splits, None, n), other=0, name=name) for name in ("gates", "ups")),
        *(Tensor(0, name=name) for name in ("alpha", "limit")),
        *constants(activate=activate, cast=cast),
    )

    return functools.partial(arrangement_gated, block=block), application_gated, tensors
