"""Block-scaled FP8 GEMM through TMA loads, for many rows and K blocks that are multiples of 128.

A program owns one or two `halves` of `block_m` x `block_n`, one above the other, for one of
`splits` runs of K. Triton waits for each `dot` before it scales the result, so the overlap comes
from a second program on the same SM; multiplying the halves in turn leaves the registers for it.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.kernels import scaling
from ntops_quant.kernels.pair import Pair, constants, indexed


def arrangement(y, bias, scale_a, scale_b, *rest, block_m, block_n, halves, band):
    y = y.tile((1, block_m, block_n))
    y.dtype = y.dtype.squeeze(0)
    y = y.tile((1, halves, 1))
    y.dtype = y.dtype.squeeze((0, 2))
    bias = bias.tile((1, block_n)).unsqueeze(0).expand((*y.shape[:2], -1))

    def in_bands(tensor):
        # `band` programs run down each column of tiles together, and share its weights in L2.
        inner, tensor.dtype = tensor.dtype, None
        tensor = tensor.tile((1, band, 1)).ravel()
        tensor.dtype = inner

        return tensor

    return in_bands(y), in_bands(bias), indexed(scale_a), indexed(scale_b), *rest


def application(y, bias, scale_a, scale_b, a, b, am, ak, bn, bk, steps, has_bias, stages):
    a_tiles, b_tiles = a, b
    height: ntl.constexpr = y.dtype.shape[0]
    rows, columns = y[0].offsets(1), y[0].offsets(2)
    top, left, first = ntl.min(rows), ntl.min(columns), y[0].offsets(0) * steps * 128

    # The last band may reach past the last row.
    if top >= y.source.shape[1]:
        return

    upper_rows, lower_rows = rows // am, (rows + height) // am
    b_rows = left // bn if bn % y.dtype.shape[1] == 0 else (columns // bn)[None, :]
    upper = ntl.zeros(y.dtype.shape, dtype=ntl.float32)
    lower = ntl.zeros(y.dtype.shape, dtype=ntl.float32)

    # With one half, Triton prefetches the scales through shared memory. With two, a step is long
    # enough to hide a plain load of the next step's scales, which takes fewer instructions.
    ahead: ntl.constexpr = (y.shape[0] - 1) * 128
    loaded = (
        scale_a.source[upper_rows, first // ak],
        scale_a.source[lower_rows, first // ak],
        scale_b.source[b_rows, first // bk],
    )

    for i in ntl.range(steps, num_stages=None if ahead else stages):
        column, held = first + i * 128, loaded
        loaded = (
            scale_a.source[upper_rows, (column + ahead) // ak],
            scale_a.source[lower_rows, (column + ahead) // ak],
            scale_b.source[b_rows, (column + ahead) // bk],
        )
        upper_scales, lower_scales, b_scales = held if ahead else loaded
        upper_scales = scaling.decode_scale(upper_scales)[:, None] * scaling.decode_scale(b_scales)
        lower_scales = scaling.decode_scale(lower_scales)[:, None] * scaling.decode_scale(b_scales)

        weights = ntl.trans(b_tiles.load([left, column]))
        upper += ntl.dot(a_tiles.load([top, column]), weights) * upper_scales

        if y.shape[0] == 2:
            lower += ntl.dot(a_tiles.load([top + height, column]), weights) * lower_scales

    if has_bias:
        upper += ntl.cast(bias, ntl.float32)
        lower += ntl.cast(bias, ntl.float32)

    y[0] = upper

    if y.shape[0] == 2:
        y[1] = lower


def premake(
    *,
    n: int,
    k: int,
    block_a: tuple[int, int],
    block_b: tuple[int, int],
    has_bias: bool,
    block_m: int,
    block_n: int,
    halves: int,
    band: int,
    splits: int,
    prefetch: int,
) -> Pair:
    """`a` and `b` are descriptors with tiles of `[block_m, 128]` and `[block_n, 128]`."""
    (am, ak), (bn, bk) = block_a, block_b
    tensors = (
        Tensor(shape=(splits, None, n), name="y"),
        Tensor(shape=(1, n), name="bias"),
        Tensor(shape=(None, -(-k // ak)), other=0, name="scale_a"),
        Tensor(shape=(-(-n // bn), -(-k // bk)), other=0, name="scale_b"),
        Tensor(0, name="a"),
        Tensor(0, name="b"),
        *constants(am=am, ak=ak, bn=bn, bk=bk, steps=-(-k // (128 * splits))),
        *constants(has_bias=has_bias, stages=prefetch),
    )
    tiles = {"block_m": block_m, "block_n": block_n, "halves": halves, "band": band}

    return functools.partial(arrangement, **tiles), application, tensors
