"""The grouped GEMM of rows and packed 4-bit weights: `y[m] = x[m] @ W[e(m)].T + bias[e(m)]`.

A program owns a tile of one expert's rows and `block_n` of its outputs, for one of `splits` runs of
K. In an expert layer a row stands for a route, which is one of a token's choices of expert.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.formats.operands import Decoder
from ntops_quant.kernels.gemm.routing import Routing
from ntops_quant.language import (
    Pair,
    constants,
    contiguous,
    decoded,
    gathered,
    optional,
    repeated,
)
from ntops_quant.language.functions import DeviceFunction


def arrangement(
    y, y_scales, x, x_scales, token_scales, codes, scales, zeros, row_scales, bias, alpha, limit,
    width, fp8, decode, step_scales, rescale, activate, cast,
    input_weights, route_weights, x_rows, y_rows, *tables,
    routing, repeat, block_n, block_k, steps, group, view,
):  # fmt: skip
    (_, parts, n), splits, most = row_scales.shape, y.shape[-2], routing.most
    across, runs = -(-parts * n // block_n), routing.segments(y.shape[-3], *tables)

    def in_one_run(tensor):
        if routing.kind != "uniform":
            return tensor

        return tensor.squeeze(0) if routing.experts == 1 else tensor.flatten(end_dim=2)

    if view:
        codes, scales = view(codes, scales)

    def by_rows(tensor, rows, width):
        tensor = runs.rows(gathered(tensor, rows)).tile((1, most, 1, width)).squeeze(1)
        tensor.dtype = tensor.dtype.squeeze((0, 2))

        return tensor

    def by_step(tensor, tile, axis):
        tensor = tensor.tile(tile)
        tensor.dtype = tensor.dtype.squeeze(0)
        tensor = tensor.tile([steps if d == axis else 1 for d in range(tensor.ndim)])
        tensor.dtype = tensor.dtype.squeeze(tuple(d for d in range(tensor.ndim) if d != axis))

        return tensor

    # Gate and up rows that lie in two halves are two parts, and a program takes from each alike.
    def packed(tensor, columns):
        if columns % block_k and block_k % columns:
            raise ValueError(
                f"A step must not straddle groups of {columns}; got {block_k} columns."
            )

        size = tensor.shape[3] // -(-n // 16) * block_n // 16 // parts

        # A group that is the whole row may be padded beyond the last step.
        tensor = repeated(runs.experts(tensor), min(-(-columns // block_k), steps * splits), 1)

        return by_step(tensor, (1, -(-block_k // columns), parts, size), 1).squeeze(2)

    def by_output(tensor):
        tensor = runs.experts(tensor).tile((1, parts, block_n // parts))
        tensor.dtype = tensor.dtype.flatten(start_dim=1)

        return tensor

    def by_route(weights, rows):
        return by_rows(weights.flatten().unsqueeze(1).unsqueeze(1), rows, 1).expand(
            (-1, splits, across)
        )

    def left(tensor, width):
        tensor = runs.rows(gathered(repeated(in_one_run(tensor), repeat), x_rows))

        return by_step(tensor, (1, most, width), 2).permute((0, 2, 1)).expand((-1, -1, across))

    token_scales = repeated(in_one_run(token_scales), repeat).unsqueeze(1)

    return (
        by_rows(in_one_run(y), y_rows, block_n * y.shape[-1] // (parts * n)),
        by_rows(y_scales.unsqueeze(1), y_rows, 1),
        left(x, block_k),
        left(x_scales, 1),
        by_rows(token_scales, x_rows, 1).expand((-1, splits, across)),
        packed(codes, 64),
        packed(scales, group),
        packed(zeros, group),
        by_output(row_scales).expand((-1, splits, -1)),
        by_output(bias).pad(((0, 0), (0, splits - 1), (0, 0))),  # The first split alone adds it.
        by_route(input_weights, x_rows),
        by_route(route_weights, y_rows),
        *(alpha, limit, width, fp8, decode, step_scales, rescale, activate, cast),
    )


def application(
    y, y_scales, x, x_scales, token_scales, codes, scales, zeros, row_scales, bias, input_weights,
    route_weights, alpha, limit, width, fp8, decode, step_scales, rescale, activate, cast,
):  # fmt: skip
    total = ntl.zeros((y.shape[0], width), dtype=ntl.float32)

    for k in range(x.shape[0]):
        if not fp8:
            total += ntl.dot(x[k], decode(codes[k], scales[k], zeros[k], row_scales).T)
        else:  # With a factor, even of one, the steps are added up in fp32.
            total += ntl.dot(x[k], decode(codes[k], scales[k], zeros[k], row_scales).T) * (
                (1.0 if x_scales is None else x_scales[k])
                * (1.0 if step_scales is None else step_scales(scales[k]))
            )

    if token_scales is not None:
        total *= token_scales

    if rescale is not None:
        total = rescale(total, row_scales)

    if input_weights is not None:
        total *= ntl.cast(input_weights, ntl.float32)

    if bias is not None:
        total += ntl.cast(bias, ntl.float32)

    if activate is not None:
        total = activate(total, alpha, limit)

    if route_weights is not None:
        total *= ntl.cast(route_weights, ntl.float32)

    if cast is not None:
        total, factors = cast(total)
        y_scales = factors

    y = total


def premake(
    *,
    n: int,
    k: int,
    outputs: int,
    routing: Routing,
    repeat: int,
    decoder: Decoder,
    activate: DeviceFunction | None,
    cast: DeviceFunction | None,
    parts: int,
    block_n: int,
    block_k: int,
    splits: int,
) -> Pair:
    """`x` is `[M, K]` and `y` is `[M, splits, outputs]`. "uniform" rows have an axis of experts.

    Each row of `x` stands for `repeat` rows. `activate` may join pairs of the `n` sums, which lie
    side by side or in two `parts`. An `x` in FP8 has `x_scales` for each step, or `token_scales`.
    `cast` turns each tile of results into one group of FP8 codes.
    """
    experts = routing.experts
    rows = (experts, None) if routing.kind == "uniform" else (None,)

    def packed(name: str, columns: int, words: int) -> Tensor:
        sizes = experts, -(-k // columns), parts, -(-n // 16) // parts * words

        return contiguous(Tensor(shape=sizes, other=None if decoder.view else 0, name=name))

    tensors = (
        Tensor(shape=(*rows, splits, outputs), name="y"),
        optional(Tensor(shape=(None, -(-n // block_n)), name="y_scales")),
        decoded(Tensor(shape=(*rows, k), other=0.0, name="x"), decoder.widen),
        optional(Tensor(shape=(*rows, -(-k // block_k)), other=0, name="x_scales")),
        optional(Tensor(shape=(*rows, 1), other=0, name="token_scales")),
        packed("codes", 64, 128),
        packed("scales", decoder.group, decoder.scale_words),
        optional(packed("zeros", decoder.group, 8)),
        optional(Tensor(shape=(experts, parts, n // parts), name="row_scales")),
        optional(Tensor(shape=(experts, parts, n // parts), other=0, name="bias")),
        *(Tensor(0, name=name) for name in ("alpha", "limit")),
        *constants(width=block_n, fp8=decoder.fp8, decode=decoder.decode),
        *constants(step_scales=decoder.step_scales, rescale=decoder.rescale),
        *constants(activate=activate, cast=cast),
        *routing.by_row(),
        *routing.tables(),
    )
    tiles = {"block_n": block_n, "block_k": block_k, "steps": -(-k // (block_k * splits))}
    options = {"routing": routing, "repeat": repeat, "group": decoder.group, **tiles}
    options["view"] = decoder.view

    return functools.partial(arrangement, **options), application, tensors
