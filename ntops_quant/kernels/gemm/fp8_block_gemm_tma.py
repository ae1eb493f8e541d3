"""Block-scaled FP8 GEMM through TMA loads, for many rows and K blocks that are multiples of 128.

A tile is one or two `halves` of `block_m` x `block_n`, one above the other, for one of `splits`
runs of K. A program owns one tile or, if `persistent`, every `programs`th. Triton waits for each
`dot` before it scales the result, so the overlap comes from a second program on the same SM;
multiplying the halves in turn leaves the registers for it.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Symbol, Tensor

from ntops_quant.formats import scaling
from ntops_quant.language import Pair, constants, indexed


def arrangement(
    y, bias, scale_a, scale_b, programs, band, *rest, block_m, block_n, halves, persistent
):
    y = y.tile((1, block_m, block_n))
    y.dtype = y.dtype.squeeze(0)
    y = y.tile((1, halves, 1))
    y.dtype = y.dtype.squeeze((0, 2))

    tile, y.dtype = y.dtype, None

    if persistent:
        # The tiles go across `band` rows at a time, so that those in flight share their data in L2.
        y = y.tile((1, Symbol(band.name), 1)).ravel().flatten()
        y = y.tile((Symbol(programs.name),)).ravel().tile((-1, 1)).squeeze(0)
        y.dtype = y.dtype.squeeze(1)
    else:
        # Programs that read the same weights run next to each other.
        y = y.permute((0, 2, 1)).tile((1, 1, 1))
        y.dtype = y.dtype.squeeze((0, 1))

    y.dtype.dtype = tile

    return y, *map(indexed, (bias, scale_a, scale_b)), programs, band, *rest


def application(
    y, bias, scale_a, scale_b, programs, band, a, b,
    am, ak, bn, bk, steps, persistent, has_bias, stages,
):  # fmt: skip
    a_tiles, b_tiles = a, b
    halves: ntl.constexpr = y.dtype.shape[0]
    height: ntl.constexpr = y.dtype.dtype.shape[0]
    width: ntl.constexpr = y.dtype.dtype.shape[1]
    down = ntl.cdiv(y.source.shape[1], halves * height * band) * band
    tiles = y.source.shape[0] * down * ntl.cdiv(y.source.shape[2], width)

    for j in range(ntl.cdiv(tiles - ntl.program_id(0), programs) if persistent else 1):
        rows, columns = y[j, 0].offsets(1), y[j, 0].offsets(2)
        top, left = ntl.min(y[j, 0].offsets(1)), ntl.min(y[j, 0].offsets(2))
        first = y[j, 0].offsets(0) * steps * 128 if y.source.shape[0] > 1 else 0

        # The last band may reach past the last row.
        if top < y.source.shape[1]:
            upper_rows, lower_rows = rows // am, (rows + height) // am
            b_rows = left // bn if bn % width == 0 else (columns // bn)[None, :]
            upper = ntl.zeros((height, width), dtype=ntl.float32)
            lower = ntl.zeros((height, width), dtype=ntl.float32)
            upper_scales = scale_a.source[upper_rows, first // ak]
            lower_scales = scale_a.source[lower_rows, first // ak]
            b_scales = scale_b.source[b_rows, first // bk]

            # With one half, Triton prefetches the scales through shared memory. With two, a step
            # hides a plain load of the next ones, made right after each register's last use.
            for i in ntl.range(steps, num_stages=stages if halves == 1 else None):
                column = first + i * 128
                scaled = column + (halves - 1) * 128

                if halves == 1:
                    upper_scales = scale_a.source[upper_rows, scaled // ak]
                    b_scales = scale_b.source[b_rows, scaled // bk]

                weights, inputs = b_tiles.load([left, column]), a_tiles.load([top, column])
                upper += ntl.dot(inputs, weights.T) * scaling.product(upper_scales, b_scales)

                if halves == 2:
                    upper_scales = scale_a.source[upper_rows, scaled // ak]
                    inputs = a_tiles.load([top + height, column])
                    lower += ntl.dot(inputs, weights.T) * scaling.product(lower_scales, b_scales)
                    lower_scales = scale_a.source[lower_rows, scaled // ak]
                    b_scales = scale_b.source[b_rows, scaled // bk]

            if has_bias:
                shift = ntl.cast(bias.source[0, columns[None, :]], ntl.float32)
                upper, lower = upper + shift, lower + shift

            y[j, 0] = upper

            if halves == 2:
                y[j, 1] = lower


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
    splits: int,
    persistent: bool,
    prefetch: int,
) -> Pair:
    """`a` and `b` are descriptors with tiles of `[block_m, 128]` and `[block_n, 128]`."""
    (am, ak), (bn, bk) = block_a, block_b
    tensors = (
        Tensor(shape=(splits, None, n), name="y"),
        Tensor(shape=(1, n), name="bias"),
        Tensor(shape=(None, -(-k // ak)), other=0, name="scale_a"),
        Tensor(shape=(-(-n // bn), -(-k // bk)), other=0, name="scale_b"),
        *(Tensor(0, name=name) for name in ("programs", "band", "a", "b")),
        *constants(am=am, ak=ak, bn=bn, bk=bk, steps=-(-k // (128 * splits))),
        *constants(persistent=persistent, has_bias=has_bias, stages=prefetch),
    )
    tiles = {"block_m": block_m, "block_n": block_n, "halves": halves}

    return functools.partial(arrangement, **tiles, persistent=persistent), application, tensors
