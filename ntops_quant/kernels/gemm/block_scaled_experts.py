"""The block-scaled GEMM by expert, and its gated form for an expert layer's first projection.

A program owns a tile of one expert's rows and `block_n` of its outputs, for one of `splits` runs of
K. The rows of `a` and `y` are sorted by expert, unless `x_rows` and `y_rows` say where each lies.
"""

import functools
from typing import Any

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.formats import scaling
from ntops_quant.kernels.gemm import block_scaled
from ntops_quant.kernels.gemm.routing import Routing
from ntops_quant.language import (
    Pair,
    block_scales,
    constants,
    decoded,
    gathered,
    named,
    optional,
    repeated,
)
from ntops_quant.language.functions import DeviceFunction


class _Tiling:
    """Each method gives a tensor one tile, or one run of steps, for each program."""

    def __init__(
        self, y, input_weights, route_weights, x_rows, y_rows, *tables,
        routing, repeat, blocks, block_n, step, steps, splits,
    ):  # fmt: skip
        self._blocks, self._height, self._width, self._step = blocks, routing.most, block_n, step
        self._x_rows, self._y_rows, self._repeat = x_rows, y_rows, repeat
        self._across, self._each, self._splits = -(-y.shape[-1] // block_n), steps, splits
        rows = y.shape[0] // routing.experts if routing.kind == "uniform" else y.shape[0]
        self._runs = routing.segments(rows, *tables)
        self.input_weights = self._rows(input_weights.flatten().unsqueeze(1), x_rows, 1)
        self.route_weights = self._rows(route_weights.flatten().unsqueeze(1), y_rows, 1)

    def rows(self, tensor, width):
        return self._rows(tensor, self._y_rows, width)

    def left(self, *tensors):
        tensors = (repeated(t, self._repeat) if self._repeat > 1 else t for t in tensors)
        a, scales = (self._runs.rows(gathered(tensor, self._x_rows)) for tensor in tensors)

        a, scales = self._steps(a, scales, self._blocks[0], self._height)

        return a, *block_scaled.by_reach(scales, self._blocks[0])

    def right(self, b, scales, bias):
        b, scales = self._steps(*map(self._runs.experts, (b, scales)), self._blocks[1], self._width)
        bias = self._runs.experts(bias).unsqueeze(1).tile((1, 1, self._width))
        bias.dtype = bias.dtype.squeeze(0)
        bias = bias.pad(((0, 0), (0, self._splits - 1), (0, 0)))  # The first split alone adds it.

        return b, *block_scaled.by_reach(scales, self._blocks[1]), bias

    def _rows(self, tensor, order, width):
        tensor = self._runs.rows(gathered(tensor, order))
        tensor = tensor if tensor.ndim == 4 else tensor.unsqueeze(2)  # The axis of splits.
        tensor = tensor.tile((1, self._height, 1, width))
        tensor.dtype = tensor.dtype.squeeze((0, 2))

        return self._spread(tensor.squeeze(1))

    def _steps(self, matrices, scales, block, rows):
        tiles = matrices.tile((1, rows, self._step))

        if self._step < 32:  # An FP8 `dot` takes no less.
            tiles.dtype = tiles.dtype.pad(((0, 0), (0, 0), (0, 32 - self._step)))

        for tensor in (tiles, block_scales(scales, block, matrices.shape, (rows, self._step))):
            tensor.dtype = tensor.dtype.squeeze(0)
            tensor = tensor.tile((1, 1, self._each))
            tensor.dtype = tensor.dtype.squeeze((0, 1))

            yield self._spread(tensor.permute((0, 2, 1)))

    def _spread(self, tensor):
        sizes = zip(tensor.shape[1:], (self._splits, self._across), strict=True)

        return tensor.expand((-1, *(wanted if size == 1 else -1 for size, wanted in sizes)))


def arrangement(y, a, scale_a, b, scale_b, bias, cast, activate, *tables, **options):
    tiling = _Tiling(y, *tables, **options)

    return (
        tiling.rows(y, options["block_n"]),
        *tiling.left(a, scale_a),
        *tiling.right(b, scale_b, bias),
        *(tiling.input_weights, tiling.route_weights, cast, activate),
    )


def arrangement_gated(
    y, scale_y, a, scale_a, gate, scale_gate, bias_gate, up, scale_up, bias_up,
    alpha, limit, activate, cast, *tables, **options,
):  # fmt: skip
    tiling = _Tiling(y, *tables, **options)

    return (
        *(tiling.rows(y, options["block_n"]), tiling.rows(scale_y, 1), *tiling.left(a, scale_a)),
        *tiling.right(gate, scale_gate, bias_gate),
        *tiling.right(up, scale_up, bias_up),
        *(tiling.input_weights, alpha, limit, activate, cast),
    )


@named("fp8_gated_gemm")
def application_gated(
    y, scale_y, a, scale_a, row_scale_a, gate, scale_gate, row_scale_gate, bias_gate,
    up, scale_up, row_scale_up, bias_up, input_weights, alpha, limit, activate, cast,
):  # fmt: skip
    g = ntl.zeros(y.shape, dtype=ntl.float32)
    u = ntl.zeros(y.shape, dtype=ntl.float32)

    for k in range(a.shape[0]):
        g += ntl.dot(a[k], gate[k].T) * (scale_a[k] * scale_gate[k].T)
        u += ntl.dot(a[k], up[k].T) * (scale_a[k] * scale_up[k].T)

    if row_scale_a is not None:
        g *= row_scale_a[0]
        u *= row_scale_a[0]

    if row_scale_gate is not None:
        g *= row_scale_gate[0].T
        u *= row_scale_up[0].T

    if input_weights is not None:
        g *= ntl.cast(input_weights, ntl.float32)
        u *= ntl.cast(input_weights, ntl.float32)

    if bias_gate is not None:
        g += ntl.cast(bias_gate, ntl.float32)
        u += ntl.cast(bias_up, ntl.float32)

    values = activate(g, u, alpha, limit)

    if cast is not None:
        values, scales = cast(values)
        scale_y = scales

    y = values


def premake(
    *,
    n: int,
    k: int,
    routing: Routing,
    repeat: int,
    blocks: tuple[tuple[int, int], tuple[int, int]],
    decoders: tuple[DeviceFunction | None, DeviceFunction | None],
    gated: bool,
    activate: DeviceFunction | None,
    cast: DeviceFunction | None,
    block_n: int,
    step: int,
    splits: int,
) -> Pair:
    """The weights are `[E, N, K]`, and each row of `a` stands for `repeat` rows.

    With several `splits`, `y` is `[M, splits, N]`.

    If it is `gated`, `cast` is for the results: a tile's row is one group. If not, `cast` and
    `decoders` are as in `block_scaled.premake`.
    """
    experts, ((_, ak), (bn, bk)) = routing.experts, blocks

    def scales(name: str, *sizes: int | None) -> Tensor:
        return decoded(Tensor(shape=sizes, other=0, name=name), scaling.decode_scale)

    def weights(name: str) -> tuple[Tensor, ...]:
        return (
            decoded(Tensor(shape=(experts, n, k), other=0.0, name=name), decoders[1]),
            scales(f"scale_{name}", experts, -(-n // bn), -(-k // bk)),
            optional(Tensor(shape=(experts, n), other=0, name=f"bias_{name}")),
        )

    y = Tensor(shape=(None, splits, n) if splits > 1 else (None, n), name="y")
    a = decoded(Tensor(shape=(None, k), other=0.0, name="a"), decoders[0])
    scale_a = optional(scales("scale_a", None, -(-k // ak)))
    tables = *routing.by_row(), *routing.tables()
    options: dict[str, Any] = {"routing": routing, "repeat": repeat, "blocks": blocks}
    options |= {"block_n": block_n, "step": step}
    options |= {"steps": -(-k // (step * splits)), "splits": splits}

    if not gated:
        tensors = y, a, scale_a, *weights("b"), *constants(cast=cast, activate=activate), *tables

        return functools.partial(arrangement, **options), block_scaled.application, tensors

    tensors = (
        *(y, optional(Tensor(shape=(None, -(-n // block_n)), name="scale_y"))),
        *(a, scale_a, *weights("gate"), *weights("up")),
        *(Tensor(0, name=name) for name in ("alpha", "limit")),
        *constants(activate=activate, cast=cast),
    )

    return functools.partial(arrangement_gated, **options), application_gated, tensors + tables
