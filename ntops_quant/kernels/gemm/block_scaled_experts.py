"""The block-scaled GEMM by expert, and its gated form for an expert layer's first projection.

A program owns a tile of one expert's rows and `block_n` of its outputs. The rows of `a` and `y` are
sorted by expert, unless `a_rows` and `y_rows` say where each lies.
"""

import functools
from typing import Any

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.formats import scaling
from ntops_quant.kernels.gemm import block_scaled
from ntops_quant.language import (
    Pair,
    block_scales,
    constants,
    decoded,
    gathered,
    is_absent,
    named,
    optional,
    repeated,
    segments,
)
from ntops_quant.language.functions import DeviceFunction


class _Tiling:
    """Each method gives a tensor one tile, or one run of steps, for each program."""

    def __init__(self, y, ends, table, ids, expert_map, *, experts, blocks, tile, alone, warp_size):
        self._blocks, (self._height, self._width, self._step) = blocks, tile
        self._across = -(-y.shape[1] // self._width)

        if not is_absent(table):
            self._runs = segments.by_table(table, self._height)
        elif not is_absent(ends):
            self._runs = segments.by_ends(ends, y.shape[0], self._height, self._height, warp_size)
        else:
            find = segments.one_each if alone else segments.by_routes
            self._runs = find(ids, expert_map, experts, self._height)

    def rows(self, tensor, width):
        return self._spread(self._runs.rows(tensor).tile((1, self._height, width)), 1)

    def columns(self, tensor):
        return self._spread(self._runs.experts(tensor).unsqueeze(1).tile((1, 1, self._width)), 1)

    def left(self, a, scales):
        return self._steps(
            self._runs.rows(a), self._runs.rows(scales), self._blocks[0], self._height
        )

    def right(self, b, scales):
        return self._steps(*map(self._runs.experts, (b, scales)), self._blocks[1], self._width)

    def _steps(self, matrices, scales, block, rows):
        tiles = matrices.tile((1, rows, self._step))

        if self._step < 32:  # An FP8 `dot` takes no less.
            tiles.dtype = tiles.dtype.pad(((0, 0), (0, 0), (0, 32 - self._step)))

        for tensor in (tiles, block_scales(scales, block, matrices.shape, (rows, self._step))):
            tensor.dtype = tensor.dtype.squeeze(0)

            yield self._spread(tensor.tile((1, 1, -1)), 2, (0, 1))

    def _spread(self, tensor, axis, inner=0):
        tensor.dtype = tensor.dtype.squeeze(inner)
        tensor = tensor.squeeze(axis)

        return tensor.expand((-1, self._across)) if tensor.shape[1] == 1 else tensor


def arrangement(y, a, b, scale_a, scale_b, bias, route_weights, y_rows, cast, *routing, **options):
    tiling = _Tiling(y, *routing, **options)
    (a, scale_a), (b, scale_b) = tiling.left(a, scale_a), tiling.right(b, scale_b)
    y = tiling.rows(gathered(y, y_rows), options["tile"][1])
    route_weights = tiling.rows(gathered(route_weights.flatten().unsqueeze(1), y_rows), 1)

    return y, a, b, scale_a, scale_b, tiling.columns(bias), route_weights, cast


def arrangement_gated(
    y, scale_y, a, scale_a, gate, scale_gate, up, scale_up, a_rows, first, second, activate, cast,
    *routing, repeat, **options,
):  # fmt: skip
    tiling = _Tiling(y, *routing, **options)

    return (
        tiling.rows(y, options["tile"][1]),
        tiling.rows(scale_y, 1),
        *tiling.left(*(gathered(repeated(tensor, repeat), a_rows) for tensor in (a, scale_a))),
        *tiling.right(gate, scale_gate),
        *tiling.right(up, scale_up),
        *(first, second, activate, cast),
    )


@named("fp8_gated_gemm")
def application_gated(
    y, scale_y, a, scale_a, gate, scale_gate, up, scale_up, first, second, activate, cast
):
    g = ntl.zeros(y.shape, dtype=ntl.float32)
    u = ntl.zeros(y.shape, dtype=ntl.float32)

    for k in range(a.shape[0]):
        g += ntl.dot(a[k], gate[k].T) * (scale_a[k] * scale_gate[k].T)
        u += ntl.dot(a[k], up[k].T) * (scale_a[k] * scale_up[k].T)

    values = activate(g, u, first, second)

    if cast is not None:
        values, scales = cast(values)
        scale_y = scales

    y = values


def premake(
    *,
    shape: tuple[int, int, int],
    blocks: tuple[tuple[int, int], tuple[int, int]],
    decoders: tuple[DeviceFunction | None, DeviceFunction | None],
    activate: DeviceFunction | None,
    cast: DeviceFunction | None,
    top: int,
    map_size: int,
    alone: bool,
    block_m: int,
    block_n: int,
    step: int,
    warp_size: int,
) -> Pair:
    """The weights are `[E, N, K]`. One of `table`, `ends` and `ids` says whose each row is; by
    `ids`, each route may have a tile `alone`.

    With `activate`, each row of `a` stands for `top` rows, and `cast` is for the results: a tile's
    row is one group. Without, `cast` and `decoders` are as in `block_scaled.premake`.
    """
    (experts, n, k), ((_, ak), (bn, bk)) = shape, blocks

    def scales(name: str, *sizes: int | None) -> Tensor:
        return decoded(Tensor(shape=sizes, other=0, name=name), scaling.decode_scale)

    def weights(name: str) -> tuple[Tensor, Tensor]:
        codes = decoded(Tensor(shape=shape, other=0.0, name=name), decoders[1])

        return codes, scales(f"scale_{name}", experts, -(-n // bn), -(-k // bk))

    y = Tensor(shape=(None, n), name="y")
    a = decoded(Tensor(shape=(None, k), other=0.0, name="a"), decoders[0])
    scale_a = optional(scales("scale_a", None, -(-k // ak)))
    order = optional(Tensor(1, other=-1, name="order"))
    routing = (
        optional(Tensor(shape=(experts,), other=0, name="ends")),
        optional(Tensor(shape=(None, 4), other=0, name="table")),
        optional(Tensor(shape=(None, top), other=-1, name="ids")),
        optional(Tensor(shape=(map_size,), other=-1, name="expert_map")),
    )
    options: dict[str, Any] = {"experts": experts, "blocks": blocks, "warp_size": warp_size}
    options |= {"tile": (block_m, block_n, step), "alone": alone}

    if activate is None:
        b, scale_b = weights("b")
        bias = optional(Tensor(shape=(experts, n), other=0, name="bias"))
        route_weights = optional(Tensor(shape=(None, top), name="route_weights"))
        tensors = y, a, b, scale_a, scale_b, bias, route_weights, order, *constants(cast=cast)

        return (
            functools.partial(arrangement, **options),
            block_scaled.application,
            tensors + routing,
        )

    tensors = (
        *(y, optional(Tensor(shape=(None, -(-n // block_n)), name="scale_y"))),
        *(a, scale_a, *weights("gate"), *weights("up"), order),
        *(Tensor(0, name=name) for name in ("first", "second")),
        *constants(activate=activate, cast=cast),
    )

    return (
        functools.partial(arrangement_gated, repeat=top, **options),
        application_gated,
        tensors + routing,
    )
