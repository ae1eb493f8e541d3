"""Block-scaled FP8 GEMM through pointer loads: few rows, and any strides and block shapes.

A program owns a `block_m` x `block_n` tile of the output for one of `splits` runs of K. The weights
are the left operand, so that a few tokens fill the narrow side of the tensor core.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.formats import fp8, scaling
from ntops_quant.language import Pair, constants, indexed


def arrangement(y, a, b, scale_a, scale_b, bias, *flags, block_m, block_n, step, steps):
    y = y.tile((1, block_m, block_n))
    y.dtype = y.dtype.squeeze(0)
    splits, down, across = y.shape

    def by_split(tensor, rows):
        tensor = tensor.tile((rows, step))

        if step < 32:
            tensor.dtype = tensor.dtype.pad(((0, 0), (0, 32 - step)))  # An FP8 `dot` takes no less.

        tensor = tensor.tile((1, steps))
        tensor.dtype = tensor.dtype.squeeze(0)

        return tensor.permute((1, 0))

    arranged = (
        y,
        by_split(a, block_m).unsqueeze(2).expand((-1, -1, across)),
        by_split(b, block_n).unsqueeze(1).expand((-1, down, -1)),
        bias.tile((1, block_n)).unsqueeze(0).expand((splits, down, -1)),
    )

    # Programs that read the same weights run next to each other.
    y, a, b, bias = (tensor.permute((2, 0, 1)) for tensor in arranged)

    return y, a, b, indexed(scale_a), indexed(scale_b), bias, *flags


def application(
    y, a, b, scale_a, scale_b, bias, am, ak, bn, bk, step, fmt_a, fmt_b, cast, has_bias, stages
):
    total = ntl.zeros((y.shape[1], y.shape[0]), dtype=ntl.float32)
    first = y.offsets(0) * a.shape[0]
    a_rows = y.offsets(1) // am
    b_rows = y.offsets(2) // bn

    if bn % y.shape[1] == 0:
        b_rows = ntl.full((1,), 0, ntl.int32) + ntl.min(y.offsets(2)) // bn

    # Naming the stages here makes Triton prefetch the scales along with the operands.
    for i in ntl.range(a.shape[0], num_stages=stages):
        column = ntl.minimum(ntl.cast((first + i) * step, ntl.uint32), b.source.shape[1] - 1)
        inputs, weights = a[i], b[i]

        if cast == "":
            a_scales = scale_a.source[a_rows, column // ntl.cast(ak, ntl.uint32)]
        else:
            native: ntl.constexpr = weights.dtype != ntl.uint8
            a_scales = fp8.fp8_scale(scaling.amax(inputs), 1e-10, fmt_a, cast == "pow2")
            inputs = fp8.quantize_fp8(inputs, a_scales[:, None], True, fmt_a, native)
            inputs = ntl.cast(inputs, ntl.float8e4nv, bitcast=True) if native else inputs

        b_scales = scale_b.source[b_rows, column // ntl.cast(bk, ntl.uint32)]
        product = ntl.dot(fp8.fp8_operand(weights, fmt_b), fp8.fp8_operand(inputs, fmt_a).T)
        total += product * scaling.product(b_scales, a_scales[None, :])

    total = ntl.trans(total)

    if has_bias:
        total += ntl.cast(bias, ntl.float32)

    y = total


def premake(
    *,
    n: int,
    k: int,
    block_a: tuple[int, int],
    block_b: tuple[int, int],
    fmt_a: str,
    fmt_b: str,
    cast: str,
    has_bias: bool,
    block_m: int,
    block_n: int,
    step: int,
    splits: int,
    prefetch: int,
) -> Pair:
    """No K `step` may straddle two scale blocks. `y` is `[splits, M, N]`.

    With a `cast` of "plain" or "pow2", `a` is 16-bit, and each step casts one group of it to e4m3.
    """
    (am, ak), (bn, bk) = block_a, block_b
    tensors = (
        Tensor(shape=(splits, None, n), name="y"),
        Tensor(shape=(None, k), other=0.0, name="a"),
        Tensor(shape=(n, k), other=0.0, name="b"),
        Tensor(shape=(None, -(-k // ak)), name="scale_a"),
        Tensor(shape=(-(-n // bn), -(-k // bk)), name="scale_b"),
        Tensor(shape=(1, n), name="bias"),
        *constants(am=am, ak=ak, bn=bn, bk=bk, step=step, fmt_a=fmt_a, fmt_b=fmt_b),
        *constants(cast=cast, has_bias=has_bias, stages=prefetch),
    )
    tiles = {"block_m": block_m, "block_n": block_n, "step": step}

    return (
        functools.partial(arrangement, **tiles, steps=-(-k // (step * splits))),
        application,
        tensors,
    )
