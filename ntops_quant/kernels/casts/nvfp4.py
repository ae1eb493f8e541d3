"""NVFP4: groups of 16 E2M1 codes under one e4m3 scale. A program owns `block` groups.

Each `run` of groups shares one of the `global_scales`.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.formats import e2m1, nibbles, scaling
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.formats.nvfp4 import codes as nvfp4
from ntops_quant.kernels import groups
from ntops_quant.language import Pair, constants, indexed, named


def arrangement(values, packed, scales, global_scales, *scalars, block):
    return (
        groups.chunks(values, 16, block, 16),
        groups.chunks(packed, 8, block, 8),
        groups.scales(scales, block),
        indexed(global_scales),
        *scalars,
    )


def application_quant(values, packed, scales, global_scales, run, block, native):
    which = (ntl.program_id(0) * block + ntl.arange(0, block)) // run
    wide, global_scale = scaling.widen(values), global_scales.source[which]
    byte = nvfp4.nvfp4_scale(wide, global_scale, native)
    factors = ntl.cast(fp8.decode_fp8(byte, "e4m3", native), ntl.float32) * global_scale
    quotients = ntl.minimum(ntl.maximum(scaling.divide(wide, factors[:, None]), -6.0), 6.0)
    packed = nibbles.pack_nibbles(e2m1.encode_e2m1(quotients))
    scales = byte


def application_dequant(values, packed, scales, global_scales, run, block, native):
    which = (ntl.program_id(0) * block + ntl.arange(0, block)) // run
    pairs, scale = packed, ntl.cast(fp8.decode_fp8(scales, "e4m3", native), ntl.float32)
    factors = scale * global_scales.source[which]
    values = e2m1.decode_e2m1(nibbles.unpack_nibbles(pairs)) * factors[:, None]


def premake(*, leading: tuple[int, ...], width: int, block: int, quant: bool, native: bool) -> Pair:
    tensors = (
        groups.rows("values", width, leading[0]),
        groups.rows("packed", width // 2, leading[1]),
        groups.rows("scales", width // 16, leading[2]),
        Tensor(1, other=1, name="global_scales"),
        Tensor(0, name="run"),
        *constants(block_size=block, native=native),
    )
    application = application_quant if quant else application_dequant

    return functools.partial(arrangement, block=block), application, tensors


def arrangement_global(global_scale, maxima, *, span):
    return global_scale.tile((1,)), maxima.tile((span,))


@named("nvfp4_global_scale")
def application_global(global_scale, maxima):
    largest = ntl.max(maxima)
    global_scale = ntl.where(largest == 0, 1.0, ntl.div_rn(largest, 6.0 * 448.0))


def premake_global(*, span: int) -> Pair:
    """One program finds the global scale from up to `span` `maxima` of a tensor's magnitudes."""
    tensors = Tensor(shape=(1,), name="global_scale"), Tensor(1, other=0, name="maxima")

    return functools.partial(arrangement_global, span=span), application_global, tensors
