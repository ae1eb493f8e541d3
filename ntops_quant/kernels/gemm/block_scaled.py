"""The GEMM of two matrices with block scales: `y = (a * scale_a) @ (b * scale_b).T + bias`.

A program owns a `block_m` x `block_n` tile of the result for one of `splits` runs of K.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.formats import scaling
from ntops_quant.formats.operands import WHOLE_AXIS
from ntops_quant.language import Pair, block_scales, constants, decoded, is_absent, named, optional
from ntops_quant.language.functions import DeviceFunction


def by_reach(scales, block):
    """Return the scales for each step, and those for the sum. One for all of K is applied once."""
    one, none = constants(one=1.0, none=None)

    if is_absent(scales):
        return one, none

    return (scales, none) if block[1] < WHOLE_AXIS else (one, scales)


def arrangement(y, a, b, scale_a, scale_b, bias, *rest, blocks, block_m, block_n, step, steps):
    y = y.tile((1, block_m, block_n)).permute((1, 0, 2))
    y.dtype = y.dtype.squeeze(0)
    down, splits, across = y.shape

    def by_step(matrix, scales, block, rows):
        tiles = matrix.tile((rows, step))

        if step < 32:
            tiles.dtype = tiles.dtype.pad(((0, 0), (0, 32 - step)))  # An FP8 `dot` takes no less.

        for tensor in (tiles, block_scales(scales, block, matrix.shape, (rows, step))):
            tensor = tensor.tile((1, steps))
            tensor.dtype = tensor.dtype.squeeze(0)

            yield tensor

    a, scale_a = (
        tensor.unsqueeze(2).expand((-1, -1, across))
        for tensor in by_step(a, scale_a, blocks[0], block_m)
    )
    b, scale_b = (
        tensor.permute((1, 0)).unsqueeze(0).expand((down, -1, -1))
        for tensor in by_step(b, scale_b, blocks[1], block_n)
    )
    bias = bias.tile((1, block_n)).unsqueeze(0).expand((down, splits, -1))

    return y, a, *by_reach(scale_a, blocks[0]), b, *by_reach(scale_b, blocks[1]), bias, *rest


@named("fp8_block_gemm")
def application(
    y, a, scale_a, row_scale_a, b, scale_b, row_scale_b, bias,
    input_weights, route_weights, cast, activate,
):  # fmt: skip
    total = ntl.zeros(y.shape, dtype=ntl.float32)

    for k in range(a.shape[0]):
        codes, scales = (a[k], scale_a[k]) if cast is None else cast(a[k])
        total += ntl.dot(codes, b[k].T) * (scales * scale_b[k].T)

    if row_scale_a is not None:
        total *= row_scale_a[0]

    if row_scale_b is not None:
        total *= row_scale_b[0].T

    if input_weights is not None:
        total *= ntl.cast(input_weights, ntl.float32)

    if bias is not None:
        total += ntl.cast(bias, ntl.float32)

    if activate is not None:
        total = activate(total)

    if route_weights is not None:
        total *= ntl.cast(route_weights, ntl.float32)

    y = total


def premake(
    *,
    n: int,
    k: int,
    blocks: tuple[tuple[int, int], tuple[int, int]],
    decoders: tuple[DeviceFunction | None, DeviceFunction | None],
    cast: DeviceFunction | None,
    block_m: int,
    block_n: int,
    step: int,
    splits: int,
) -> Pair:
    """`y` is `[splits, M, N]`. No K `step` may straddle two blocks.

    `decoders` widen `a` and `b` where the tensor cores cannot take them as they are stored. Without
    scales, `a` is 16-bit; with a `cast`, each step then casts one group of it.
    """
    (_, ak), (bn, bk) = blocks
    scale_a = optional(Tensor(shape=(None, -(-k // ak)), other=0, name="scale_a"))
    scale_b = Tensor(shape=(-(-n // bn), -(-k // bk)), other=0, name="scale_b")
    tensors = (
        Tensor(shape=(splits, None, n), name="y"),
        decoded(Tensor(shape=(None, k), other=0.0, name="a"), decoders[0]),
        decoded(Tensor(shape=(n, k), other=0.0, name="b"), decoders[1]),
        *(decoded(scales, scaling.decode_scale) for scales in (scale_a, scale_b)),
        optional(Tensor(shape=(1, n), name="bias")),
        *constants(input_weights=None, route_weights=None, cast=cast, activate=None),
    )
    tiles = {"blocks": blocks, "block_m": block_m, "block_n": block_n, "step": step}

    return (
        functools.partial(arrangement, **tiles, steps=-(-k // (step * splits))),
        application,
        tensors,
    )
