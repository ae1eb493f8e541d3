"""Finds the tiles that TMA can copy: rectangles of their source, masked only by its bounds."""

import ast
from typing import NamedTuple

import torch

from ntops_quant.language import locating
from ntops_quant.runtime.compiler import masks
from ntops_quant.runtime.compiler.front import names, parse, substituted
from ntops_quant.runtime.compiler.tiles import LANE, Place
from ntops_quant.runtime.compiler.tma import fits_descriptor

_LANES = {f"{LANE}{axis}" for axis in range(3)}
_ROW = f"{locating.__name__}.row"
_OUTSIDE = 1 << 30  # TMA reads zeros there, and writes nothing.
_RUN = 128  # No side of a box may be longer than twice this.


class Box(NamedTuple):
    name: str  # The source's.
    dims: tuple[int, ...]  # Of the source: any that pick a matrix, its strided and contiguous one.
    origin: tuple[str, ...]
    conditions: list[str]  # Unless they all hold, the whole tile is masked.
    run: int = 0  # If the contiguous dimension is described as two, the size of the second.

    def coordinates(self, down: int = 0, across: int = 0) -> str:
        *matrix, top, left = self.origin
        outer, inner = f"{top} + {down}", f"{left} + {across}"

        if self.conditions:
            outer = f"gl.where({masks.all_of(self.conditions)}, {outer}, -{_OUTSIDE})"

        last = f"({inner}) // {self.run}, 0" if self.run else inner

        return f"[{', '.join([*matrix, outer, last])}]"

    def fits(self, tensor: torch.Tensor) -> bool:
        return fits_descriptor(tensor, self.dims)


def box(where: Place, contiguous: int) -> Box | None:
    """`contiguous` is the axis of the tile along which the source must be."""
    source = where.tensor.source
    origins = [_origin(offset) for offset in where.offsets]
    along = [[d for d, o in enumerate(where.offsets) if f"{LANE}{a}" in o] for a in (0, 1)]
    inner, outer = along[contiguous], along[1 - contiguous]

    # A single row or column may lie anywhere along one more dimension.
    if not outer and where.shape[1 - contiguous] == 1:
        others = [d for d in range(source.ndim) if d not in inner]
        outer = [d for d in others if source.shape[d] != 1] or others[:1]

    if len(inner) != 1 or len(outer) != 1 or inner == outer or None in origins or source.other:
        return None

    dims = (
        *(d for d in range(source.ndim) if d not in outer + inner and source.shape[d] != 1),
        *outer,
        *inner,
    )
    conditions = _beyond_bounds(where, dims)

    if conditions is None or not _is_aligned(parse(origins[dims[-1]])):
        return None

    return Box(source.name, dims, tuple(str(origins[d]) for d in dims), conditions)


def whole_box(where: Place) -> Box | None:
    """Return the box of a tile that has an axis for each but the first of its source's."""
    source, dims = where.tensor.source, tuple(range(len(where.offsets)))
    lanes = [f"{LANE}{axis}" for axis in range(len(where.shape))]
    origin = tuple(substituted(text, dict.fromkeys(lanes, "0")) for text in where.offsets)
    conditions, run = _beyond_bounds(where, dims), _RUN * (where.shape[-1] > 2 * _RUN)

    if (
        conditions is None
        or source.other
        or len(lanes) != len(dims) - 1
        or None in map(_origin, where.offsets)
        or source.shape[-1] % (run or 4)
    ):
        return None

    return Box(source.name, dims, origin, conditions, run)


def _beyond_bounds(where: Place, dims: tuple[int, ...]) -> list[str] | None:
    """Return the conditions that TMA does not check, if each holds for all of the tile or none."""
    source = where.tensor.source
    bounds = {
        text
        for d in dims
        for text in (f"{where.offsets[d]} >= 0", f"{where.offsets[d]} < {source.shape[d]}")
    }
    conditions = [text for text in where.conditions if text not in bounds]

    return None if any(names(parse(text)) & _LANES for text in conditions) else conditions


def segment_box(where: Place) -> Box | None:
    """Return a rectangle that starts with a segment's rows. Its reader must ignore the rest."""
    tiles = [d for d, offset in enumerate(where.offsets) if LANE in offset]
    *others, rows, columns = where.offsets

    match parse(rows):
        case ast.Call(args=[ast.Call(function, [ast.Name(), first, _])]) if (
            ast.unparse(function) == _ROW and set(others) <= {"0"} and (left := _origin(columns))
        ):
            return Box(where.tensor.source.name, tuple(tiles), (ast.unparse(first), left), [])

    return None


def _origin(offset: str) -> str | None:
    """If `offset` is a lane plus what is the same for all lanes, return that."""
    match parse(offset):
        case ast.BinOp(rest, ast.Add(), ast.Name(lane)) if lane in _LANES:
            offset = ast.unparse(rest)
        case ast.Name(lane):
            offset = substituted(lane, dict.fromkeys(_LANES, "0"))

    return None if names(parse(offset)) & _LANES else offset


def _is_aligned(origin: ast.expr) -> bool:
    match origin:
        case ast.Constant(int(step)) | ast.BinOp(_, ast.Mult(), ast.Constant(int(step))):
            return step % 16 == 0

    return False
