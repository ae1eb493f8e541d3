"""Decodes FP8 whose scales cover blocks of any shape. A program owns one tile of groups."""

import functools

import ninetoothed.language as ntl

from ntops_quant.formats import scaling
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.kernels import groups
from ntops_quant.language import Pair, constants


def arrangement(y, q, scales, *flags, height, group, block, chunk):
    if height > 1:
        # Repeat each row of scales for all the rows of its blocks.
        scales = scales.flatten(end_dim=-2).unsqueeze(2).expand((-1, -1, height, -1))
        scales = scales.flatten(1, 3)[:, : q.shape[-2]]

    y, q = (groups.chunks(tensor, group, block, chunk) for tensor in (y, q))

    return y, q, groups.scales(scales, block, y.shape[1]), *flags


def application(y, q, scales, fmt, native):
    codes, factors = q, scaling.decode_scale(scales)
    y = ntl.cast(fp8.decode_fp8(codes, fmt, native), ntl.float32) * factors[:, None]


def premake(
    *,
    leading: tuple[int, ...],
    width: int,
    height: int,
    group: int,
    block: int,
    chunk: int,
    fmt: str,
    native: bool,
) -> Pair:
    """A scale covers `height` rows by `group` columns. `leading` is for `q`, then for `scales`."""
    tensors = (
        groups.rows("y", width),
        groups.rows("q", width, leading[0]),
        groups.rows("scales", -(-width // group), leading[1]),
        *constants(fmt=fmt, native=native),
    )
    tiles = {"height": height, "group": group, "block": block, "chunk": chunk}

    return functools.partial(arrangement, **tiles), application, tensors
