"""Grouped GEMM of 16-bit activations and MXFP4 weights: `y[m] = x[m] @ W[e(m)].T + bias[e(m)]`.

A program owns `block_n` output columns for up to `block_m` rows of one expert, which it finds from
`ends` by itself. The weights are the left operand: they are decoded in registers and stay there,
and a few tokens fill the narrow side of the tensor core.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Symbol, Tensor

from ntops_quant.kernels import mxfp4_tile, register_dot, scaling, segments
from ntops_quant.kernels.pair import Pair, constants, indexed


def arrangement(words, scales, tops, bias, ends, x, y, tiles, *flags, block_n, block_k):
    def by_expert_and_step(tensor, chunks, size):
        tensor = tensor.tile((1, chunks, size))
        tensor.dtype = tensor.dtype.squeeze(0)
        tensor = tensor.tile((-1, -1, 1))
        tensor.dtype = tensor.dtype.squeeze(2)

        return tensor.squeeze(0).expand((Symbol(tiles.name), -1))

    def by_expert(tensor):
        tensor = tensor.tile((1, block_n))
        tensor.dtype = tensor.dtype.squeeze(0)
        tensor = tensor.tile((-1, 1))
        tensor.dtype = tensor.dtype.squeeze(1)

        return tensor.expand((Symbol(tiles.name), -1))

    return (
        by_expert_and_step(words, block_k // 64, block_n * 8),
        by_expert_and_step(scales, block_k // 64, block_n // 2),
        by_expert(tops),
        by_expert(bias),
        indexed(ends),
        indexed(x),
        indexed(y),
        tiles,
        *flags,
    )


def application(
    words, scales, tops, bias, ends, x, y, tiles,
    block_m, heights, span, uniform, relative, has_bias, ptx,
):  # fmt: skip
    block_n: ntl.constexpr = tops.dtype.shape[0]
    block_k: ntl.constexpr = words.dtype.shape[0] * 64
    tile = ntl.program_id(0) // ((y.source.shape[2] + block_n - 1) // block_n)

    if uniform:
        expert, first, count = segments.locate_uniform(tile, x.source.shape[1], block_m)
        batch = expert
    else:
        index = ntl.arange(0, span)
        expert, first, count = segments.locate(
            tile, ends.source[index - 1], ends.source[index], x.source.shape[1], block_m
        )
        batch = 0

    top, shift, columns = tops[expert], bias[expert], tops[expert].offsets(1)

    # An expert's last tile is rarely full, so it takes the lowest of `heights` that holds its rows.
    for level in ntl.static_range(heights):
        if (count <= block_m >> level) & (count > (block_m >> level + 1) * (level + 1 < heights)):
            rows = ntl.arange(0, block_m >> level)
            rows = ntl.where(rows < count, first + rows, -1)[:, None]
            total = ntl.zeros((block_n, block_m >> level), dtype=ntl.float32)

            for k in range(words.shape[1]):
                register_dot.begin_step(ptx)
                inputs = x.source[batch, rows, k * block_k + ntl.arange(0, block_k)[None, :]]

                if relative:
                    weights = mxfp4_tile.decode_relative(
                        words[expert, k], scales[expert, k], inputs.dtype, ptx
                    )
                else:
                    weights = mxfp4_tile.decode_absolute(words[expert, k], scales[expert, k], top)

                inputs = ntl.trans(ntl.cast(inputs, weights.dtype))
                total = register_dot.accumulate(total, weights, inputs, ptx)

            if relative:
                total *= (scaling.decode_e8m0(top) * 0.5)[:, None]

            if has_bias:
                total += ntl.cast(shift, ntl.float32)[:, None]

            y.source[batch, rows, columns[None, :]] = ntl.trans(total)


def premake(
    *,
    experts: int,
    n: int,
    k: int,
    uniform: bool,
    relative: bool,
    has_bias: bool,
    ptx: bool,
    block_m: int,
    block_n: int,
    block_k: int,
    heights: int,
) -> Pair:
    """`x` is `[E, M, K]` if `uniform`, else `[1, M, K]`. `tiles` bounds the number of row tiles."""
    batch, chunks, slabs = experts if uniform else 1, -(-k // 64), -(-n // 16)
    tensors = (
        Tensor(shape=(experts, chunks, slabs * 128), other=0, name="words"),
        Tensor(shape=(experts, chunks, slabs * 8), other=0, name="scales"),
        Tensor(shape=(experts, n), name="tops"),
        Tensor(shape=(experts, n), name="bias"),
        Tensor(shape=(experts,), other=0, name="ends"),
        Tensor(shape=(batch, None, k), other=0, name="x"),
        Tensor(shape=(batch, None, n), name="y"),
        Tensor(0, name="tiles"),
        *constants(block_m=block_m, heights=heights, span=1 << (experts - 1).bit_length()),
        *constants(uniform=uniform, relative=relative, has_bias=has_bias, ptx=ptx),
    )

    return functools.partial(arrangement, block_n=block_n, block_k=block_k), application, tensors
