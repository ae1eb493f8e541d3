"""The grouped GEMM of 16-bit rows and packed weights: `y[m] = x[m] @ W[e(m)].T + bias[e(m)]`.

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
    y, x, codes, scales, zeros, row_scales, bias, alpha, limit, width, decode, rescale, activate,
    input_weights, route_weights, x_rows, y_rows, *tables,
    routing, repeat, block_n, block_k, steps, group,
):  # fmt: skip
    (_, parts, n), splits, most = row_scales.shape, y.shape[-2], routing.most
    across, runs = -(-parts * n // block_n), routing.segments(y.shape[-3], *tables)

    if routing.kind == "uniform":
        x, y = x.flatten(end_dim=2), y.flatten(end_dim=2)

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

    x = by_step(runs.rows(gathered(repeated(x, repeat), x_rows)), (1, most, block_k), 2)

    return (
        by_rows(y, y_rows, block_n * y.shape[-1] // (parts * n)),
        x.permute((0, 2, 1)).expand((-1, -1, across)),
        packed(codes, 64),
        packed(scales, group),
        packed(zeros, group),
        by_output(row_scales).expand((-1, splits, -1)),
        by_output(bias).pad(((0, 0), (0, splits - 1), (0, 0))),  # The first split alone adds it.
        by_route(input_weights, x_rows),
        by_route(route_weights, y_rows),
        *(alpha, limit, width, decode, rescale, activate),
    )


def application(
    y, x, codes, scales, zeros, row_scales, bias, input_weights, route_weights, alpha, limit,
    width, decode, rescale, activate,
):  # fmt: skip
    total = ntl.zeros((y.shape[0], width), dtype=ntl.float32)

    for k in range(x.shape[0]):
        total += ntl.dot(x[k], decode(codes[k], scales[k], zeros[k], row_scales).T)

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
    parts: int,
    block_n: int,
    block_k: int,
    splits: int,
) -> Pair:
    """`x` is `[M, K]` and `y` is `[M, splits, outputs]`. "uniform" rows have an axis of experts.

    Each row of `x` stands for `repeat` rows. `activate` may join pairs of the `n` sums, which lie
    side by side or in two `parts`.
    """
    experts = routing.experts
    rows = (experts, None) if routing.kind == "uniform" else (None,)

    def packed(name: str, columns: int, words: int) -> Tensor:
        sizes = experts, -(-k // columns), parts, -(-n // 16) // parts * words

        return contiguous(Tensor(shape=sizes, other=0, name=name))

    tensors = (
        Tensor(shape=(*rows, splits, outputs), name="y"),
        decoded(Tensor(shape=(*rows, k), other=0, name="x"), decoder.widen),
        packed("codes", 64, 128),
        packed("scales", decoder.group, decoder.scale_words),
        optional(packed("zeros", decoder.group, 8)),
        optional(Tensor(shape=(experts, parts, n // parts), name="row_scales")),
        optional(Tensor(shape=(experts, parts, n // parts), other=0, name="bias")),
        *(Tensor(0, name=name) for name in ("alpha", "limit")),
        *constants(
            width=block_n, decode=decoder.decode, rescale=decoder.rescale, activate=activate
        ),
        *routing.by_row(),
        *routing.tables(),
    )
    tiles = {"block_n": block_n, "block_k": block_k, "steps": -(-k // (block_k * splits))}
    options = {"routing": routing, "repeat": repeat, "group": decoder.group, **tiles}

    return functools.partial(arrangement, **options), application, tensors
