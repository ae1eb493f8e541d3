"""Widens FP8 codes exactly to fp16, ahead of a GEMM that would otherwise do so many times.

A program owns `block` elements of one row.
"""

import functools

from ninetoothed import Tensor

from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.language import Pair, constants


def arrangement(y, codes, fmt, *, block):
    return y.tile((1, block)), codes.tile((1, block)), fmt


def application(y, codes, fmt):
    y = fp8.decode_fp8(codes, fmt, False)


def premake(*, k: int, fmt: str, block: int) -> Pair:
    tensors = *(Tensor(shape=(None, k), name=name) for name in ("y", "codes")), *constants(fmt=fmt)

    return functools.partial(arrangement, block=block), application, tensors
