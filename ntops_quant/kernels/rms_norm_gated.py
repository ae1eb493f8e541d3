"""Gated RMSNorm: `y = norm(x + residual) * weight + bias`, gated by `z` before or after.

A program owns one group of `block_rows` rows. A group that fits one chunk is read once; a wider
one is read twice, first for its sum of squares. With `scales`, the rounded result is cast to FP8 in
groups of `quant` before it is stored.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.formats import scaling
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.kernels import groups
from ntops_quant.kernels.device import activation
from ntops_quant.language import Pair, constants, optional


def arrangement(
    y, scales, residual_out, x, z, residual, weight, bias, *scalars, group, block_rows, chunk, quant
):
    def by_group(tensor, unit=1):
        """Along its second axis, `tensor` has one element for every `unit` columns."""
        rest = tensor.shape[2:]
        tensor = tensor.tile((block_rows, -(-group // unit), *rest))
        tensor.dtype = tensor.dtype.tile((block_rows, chunk // unit, *rest))
        tensor.dtype = tensor.dtype.squeeze((0, 2) if rest else 0)

        return tensor.squeeze(2) if rest else tensor

    matrices = [groups.as_rows(tensor) for tensor in (residual_out, x, z, residual)]

    # Loading the weight for each row is cheaper than handing it between threads.
    vectors = [tensor.expand((matrices[1].shape[0], -1)) for tensor in (weight, bias)]

    # A third axis keeps the FP8 store from changing which thread loads what, and so the sum.
    y = by_group(groups.split(y, quant), quant) if quant else by_group(y)

    return y, by_group(scales, quant or 1), *map(by_group, matrices + vectors), *scalars


def application(
    y, scales, residual_out, x, z, residual, weight, bias, eps, group, act, gate_first, pow2, native
):
    squares = ntl.zeros((x.dtype.shape[0], 1), dtype=ntl.float32)

    if x.shape[0] > 1:
        for i in range(x.shape[0]):
            part = scaling.widen(x[i])

            if residual is not None:
                part += scaling.widen(residual[i])

            if z is not None and gate_first:
                part *= activation.gate(z[i], act)

            squares += ntl.sum(part * part, 1, keep_dims=True)

    for i in range(x.shape[0]):
        # All loads come first, so that they are in flight together.
        h, gates, skip, scale, shift = x[i], z[i], residual[i], weight[i], bias[i]
        h = scaling.widen(h)

        if residual is not None:
            h += scaling.widen(skip)
            residual_out[i] = h

        if z is not None and gate_first:
            h *= activation.gate(gates, act)

        if x.shape[0] == 1:
            squares = ntl.sum(h * h, 1, keep_dims=True)

        h = h * ntl.rsqrt(squares / group + eps)

        if weight is not None:
            h *= scaling.widen(scale)

        if bias is not None:
            h += scaling.widen(shift)

        if z is not None and not gate_first:
            h *= activation.gate(gates, act)

        if scales is not None:
            rounded = ntl.reshape(ntl.cast(h, x.dtype.dtype), y.dtype.shape)
            factors = fp8.fp8_scale(scaling.amax(rounded), 1e-10, "e4m3", pow2)
            y[i] = fp8.quantize_fp8(rounded, factors[:, :, None], True, "e4m3", native)
            scales[i] = scaling.encode_scale(factors, scales.dtype.dtype)
        else:
            y[i] = h


def premake(
    *,
    leading: int,
    width: int,
    group: int,
    block_rows: int,
    chunk: int,
    act: str,
    gate_first: bool,
    quant: int,
    pow2: bool,
    native: bool,
) -> Pair:
    """Rows are spread over `leading` axes. `residual_out` comes with `residual`."""
    tensors = (
        groups.rows("y", width),
        optional(groups.rows("scales", -(-width // (quant or 1)))),
        optional(groups.rows("residual_out", width, leading)),
        groups.rows("x", width, leading),
        *(optional(groups.rows(name, width, leading)) for name in ("z", "residual")),
        *(optional(Tensor(shape=(1, width), other=0, name=name)) for name in ("weight", "bias")),
        Tensor(0, name="eps"),
        *constants(group=group, act=act, gate_first=gate_first, pow2=pow2, native=native),
    )
    tiles = {"group": group, "block_rows": block_rows, "chunk": chunk, "quant": quant}

    return functools.partial(arrangement, **tiles), application, tensors
