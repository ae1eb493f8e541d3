"""FP8 with one scale for a whole tensor.

A dynamic scale takes two kernels, and neither atomics nor a cleared buffer. In the first, a few
hundred programs share out the tiles and each writes its own maximum. In the second, a program owns
one tile and takes the largest of those for itself.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.formats import scaling
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.kernels import groups
from ntops_quant.language import Pair, constants


def arrangement_amax(maxima, x, *, block, chunk):
    maxima = maxima.tile((1,))
    x = groups.as_rows(x).tile((block, chunk)).flatten().tile((-1,), strides=(1,))

    return maxima, x.expand(maxima.shape)


def application_amax(maxima, x):
    largest = ntl.zeros(x.dtype.shape, dtype=ntl.float32)

    for i in range(ntl.program_id(0), x.shape[0], ntl.num_programs(0)):
        largest = ntl.maximum(largest, ntl.abs(ntl.cast(x[i], ntl.float32)))

    maxima = ntl.max(largest)


def premake_amax(*, leading: int, width: int, block: int, chunk: int) -> Pair:
    tensors = Tensor(1, name="maxima"), groups.rows("x", width, leading)

    return functools.partial(arrangement_amax, block=block, chunk=chunk), application_amax, tensors


def arrangement(q, x, given, scale, *flags, block, chunk, span):
    # The last tiles come first, since the search for the maximum has left them in L2.
    q, x = (groups.as_rows(tensor).tile((block, chunk)).flatten()[::-1] for tensor in (q, x))
    given = given.tile((span,)).expand(q.shape)

    return q, x, given, scale.tile((1,)).pad(((0, q.shape[0] - 1),)), *flags


def application(q, x, given, scale, dynamic, fmt, half_away, native):
    values, factor = x, given

    if dynamic:
        factor = ntl.div_rn(scaling.amax(factor), fp8.largest(fmt))

    q = fp8.quantize_fp8_per_tensor(values, factor, fmt, half_away, native)
    scale = ntl.where(factor == 0, 1.0, factor)


def premake(
    *,
    leading: int,
    width: int,
    block: int,
    chunk: int,
    maxima: int,
    fmt: str,
    half_away: bool,
    native: bool,
) -> Pair:
    """`given` holds up to `maxima` maxima or, if that is 0, the scale."""
    tensors = (
        groups.rows("q", width),
        groups.rows("x", width, leading),
        Tensor(1, other=0, name="given"),
        Tensor(shape=(1,), name="scale"),
        *constants(dynamic=maxima > 0, fmt=fmt, half_away=half_away, native=native),
    )
    tiles = {"block": block, "chunk": chunk, "span": maxima or 1}

    return functools.partial(arrangement, **tiles), application, tensors
