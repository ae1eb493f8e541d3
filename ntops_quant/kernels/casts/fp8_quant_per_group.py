"""FP8 with one scale for each group of a row, or for each row; optionally of `silu(x) * up`.

A program owns `block` whole groups.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.formats import scaling
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.kernels import groups
from ntops_quant.kernels.device import activation
from ntops_quant.language import Pair, constants, indexed, optional


def arrangement(q, x, up, scales, bound, *scalars, group, block, chunk):
    values = (groups.whole_groups(tensor, group, block, chunk) for tensor in (q, x, up))

    return *values, groups.scales(scales, block), indexed(bound), *scalars


def application(q, x, up, scales, bound, eps, rule, form, fmt, native, ptx):
    largest = ntl.zeros(scales.shape, dtype=ntl.float32)

    for i in range(x.shape[0]):
        values = x[i] if up is None else activation.silu_mul(x[i], up[i], ptx)
        largest = ntl.maximum(largest, scaling.amax(values))

    if bound is not None:
        largest = ntl.minimum(largest, bound.source[0])

    if rule == "group" or rule == "pow2 group":
        factors = fp8.fp8_scale(largest, eps, fmt, rule == "pow2 group")
    else:
        factors = ntl.maximum(
            ntl.div_rn(largest, fp8.largest(fmt)), ntl.div_rn(1 / 512, fp8.largest(fmt))
        )

    for i in range(x.shape[0]):
        values = x[i] if up is None else activation.silu_mul(x[i], up[i], ptx)
        codes = fp8.quantize_fp8(values, factors[:, None], bound is None, fmt, native)

        if form == "values":
            q[i] = ntl.cast(fp8.decode_fp8(codes, fmt, native), ntl.float32) * factors[:, None]
        else:
            q[i] = fp8.interleaved(codes) if form == "interleaved" else codes

    scales = scaling.encode_scale(factors, scales.dtype)


def premake(
    *,
    leading: int,
    width: int,
    group: int,
    block: int,
    chunk: int,
    rule: str,
    form: str,
    fmt: str,
    native: bool,
    ptx: bool,
) -> Pair:
    """The scales' `rule` is "group", "pow2 group" or "token". A `bound` caps each `amax`.

    In its `form`, `q` holds "codes", "interleaved" codes, or the "values" that they stand for.
    """
    tensors = (
        groups.rows("q", width),
        groups.rows("x", width, leading),
        optional(groups.rows("up", width, leading)),
        groups.rows("scales", -(-width // group)),
        optional(Tensor(shape=(1,), name="bound")),
        Tensor(0, name="eps"),
        *constants(rule=rule, form=form, fmt=fmt, native=native, ptx=ptx),
    )

    return (
        functools.partial(arrangement, group=group, block=block, chunk=chunk),
        application,
        tensors,
    )
