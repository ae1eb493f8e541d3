"""Gated RMSNorm: `y = norm(x + residual) * weight + bias`, gated by `z` before or after.

A program owns one group of `block_rows` rows. A group that fits one chunk is read once; a wider
one is read twice, first for its sum of squares.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.kernels import activation
from ntops_quant.kernels.pair import Pair, constants


def arrangement(y, residual_out, x, z, residual, weight, bias, *scalars, group, block_rows, chunk):
    def by_group(tensor):
        tensor = tensor.tile((block_rows, group))
        tensor.dtype = tensor.dtype.tile((block_rows, chunk)).squeeze(0)

        return tensor

    matrices = [tensor.flatten(end_dim=-1) for tensor in (y, residual_out, x, z, residual)]

    # Loading the weight for each row is cheaper than handing it between threads.
    vectors = [tensor.expand((matrices[0].shape[0], -1)) for tensor in (weight, bias)]

    return *map(by_group, matrices + vectors), *scalars


def application(
    y, residual_out, x, z, residual, weight, bias, eps, group, act, gate, has_residual, has_bias
):
    squares = ntl.zeros((x.dtype.shape[0], 1), dtype=ntl.float32)

    if x.shape[0] > 1:
        for i in range(x.shape[0]):
            part = ntl.cast(x[i], ntl.float32)

            if has_residual:
                part += ntl.cast(residual[i], ntl.float32)

            if gate == "before":
                part *= activation.gate(z[i], act)

            squares += ntl.sum(part * part, 1, keep_dims=True)

    for i in range(x.shape[0]):
        # All loads come first, so that they are in flight together. Unused ones compile away.
        h, gates, skip, scale, shift = x[i], z[i], residual[i], weight[i], bias[i]
        h = ntl.cast(h, ntl.float32)

        if has_residual:
            h += ntl.cast(skip, ntl.float32)
            residual_out[i] = h

        if gate == "before":
            h *= activation.gate(gates, act)

        if x.shape[0] == 1:
            squares = ntl.sum(h * h, 1, keep_dims=True)

        h = h * ntl.rsqrt(squares / group + eps) * ntl.cast(scale, ntl.float32)

        if has_bias:
            h += ntl.cast(shift, ntl.float32)

        if gate == "after":
            h *= activation.gate(gates, act)

        y[i] = h


def premake(
    *,
    leading: int,
    width: int,
    group: int,
    block_rows: int,
    chunk: int,
    act: str,
    gate: str,
    has_residual: bool,
    has_bias: bool,
) -> Pair:
    """`gate` is "before" the norm, "after" it, or "none". Rows are spread over `leading` axes."""
    shape = (*[None] * leading, width)
    tensors = (
        *(
            Tensor(shape=shape, other=0, name=name)
            for name in ("y", "residual_out", "x", "z", "residual")
        ),
        *(Tensor(shape=(1, width), name=name) for name in ("weight", "bias")),
        Tensor(0, name="eps"),
        *constants(group=group, act=act, gate=gate, has_residual=has_residual, has_bias=has_bias),
    )
    tiles = {"group": group, "block_rows": block_rows, "chunk": chunk}

    return functools.partial(arrangement, **tiles), application, tensors
