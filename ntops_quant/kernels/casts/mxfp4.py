"""MXFP4: groups of 32 E2M1 codes under one E8M0 scale. A program owns `block` groups."""

import functools

from ntops_quant.formats import e2m1, nibbles, scaling
from ntops_quant.formats.mxfp4 import codes as mxfp4
from ntops_quant.kernels import groups
from ntops_quant.language import Pair, constants


def arrangement(values, packed, scales, *flags, block):
    return (
        groups.chunks(values, 32, block, 32),
        groups.chunks(packed, 16, block, 16),
        groups.scales(scales, block),
        *flags,
    )


def application_quant(values, packed, scales, mode):
    wide = scaling.widen(values)
    byte = mxfp4.mxfp4_scale(wide, mode)
    codes = e2m1.encode_e2m1(wide * scaling.decode_e8m0(254 - byte)[:, None])
    packed = nibbles.pack_nibbles(codes)
    scales = byte


def application_dequant(values, packed, scales):
    pairs, factors = packed, scaling.decode_e8m0(scales)
    values = e2m1.decode_e2m1(nibbles.unpack_nibbles(pairs)) * factors[:, None]


def premake(*, leading: tuple[int, ...], width: int, block: int, mode: str | None) -> Pair:
    """Quantize under the scale rule `mode`, or dequantize if it is `None`."""
    tensors = (
        groups.rows("values", width, leading[0]),
        groups.rows("packed", width // 2, leading[1]),
        groups.rows("scales", width // 32, leading[2]),
    )
    arrange = functools.partial(arrangement, block=block)

    if mode is None:
        return arrange, application_dequant, tensors

    return arrange, application_quant, (*tensors, *constants(mode=mode))
