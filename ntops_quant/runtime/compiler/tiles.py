"""Lowers the tiles of a product loop to loads and stores, for all of their rows or for a part."""

import ast
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ninetoothed import Symbol, Tensor

from ntops_quant.language.indices import FILLED, ONCE
from ntops_quant.runtime.compiler import device, masks
from ntops_quant.runtime.compiler.front import NTL, Program, called, parse, verbatim
from ntops_quant.runtime.compiler.generate import Generator, decode, distance
from ntops_quant.runtime.compiler.product_loop import ProductLoop, assigns_locals, stored, tile_read

INDEX, LANE = "ninetoothed_index_", "ninetoothed_lane_"  # In the grid, and in a tile.
_LANES = re.compile(rf"{LANE}\d")


class Part(NamedTuple):
    """A run of a tile's rows."""

    first: int
    size: int


class Place(NamedTuple):
    """Where a tile lies in its source, in terms of `INDEX` and `LANE`."""

    tensor: Tensor
    shape: tuple[int, ...]
    offsets: list[str]
    conditions: list[str]


def cut(rows: Part, most: int) -> list[Part]:
    """Cut a run of rows into powers of two of at `most` rows, the largest first."""
    if not rows.size:
        return []

    size = 1 << min(most, rows.size).bit_length() - 1

    return [Part(rows.first, size), *cut(Part(rows.first + size, rows.size - size), most)]


def versions(count: str, tallest: int, heights: Sequence[int]) -> dict[int, str]:
    """Return each height's `if`, which holds where it is the lowest that has `count` rows."""
    ladder = sorted({tallest, *(height for height in heights if height < tallest)})

    return {
        height: f"if ({count} <= {height}) & ({count} > {below}):"
        for below, height in itertools.pairwise([0, *ladder])
    }


def fits_one_grid(program: Program) -> bool:
    """Say whether the tiles are static, and each tensor has a tile for each program."""
    arranged = [tensor for tensor in program.tensors.values() if tensor.ndim]

    def static(shape: Sequence[object]) -> list[object]:
        return [size if isinstance(size, int) else None for size in shape]

    return all(
        static(tensor.shape) == static(program.first.shape)
        and tensor.innermost() is not tensor
        and None not in static(tensor.innermost().shape)
        for tensor in arranged
    )


def indices(program: Program, number: str, band: int) -> list[str]:
    """Return the statements that find tile `number` in the grid.

    The tiles go across `band` rows of the grid at a time, so that those in flight share L2's data.
    """
    down, *others = program.first.shape
    across, rest = math.prod(others), "ninetoothed_rest"
    order = f"{device.__name__}.in_bands({number}, {down}, {across}, {band})"
    lines = [
        f"{INDEX}0, {rest} = "
        + (order if band > 1 else f"{number} // ({across}), {number} % ({across})")
    ]

    for axis, size in enumerate(others, 1):
        lines += [f"{INDEX}{axis} = {rest} // ({math.prod(others[axis:])}) % ({size})"]

    return lines


def place(program: Program, loop: ProductLoop, node: ast.expr) -> Place:
    """Locate the tile that `node` reads. If it is transposed, so are the lanes."""
    name, levels, flipped = tile_read(node, program)  # type: ignore[misc]
    tensor = program.tensors[name]
    shape = tensor.innermost().shape[:: -1 if flipped else 1]
    lanes = [Symbol(f"{LANE}{axis}") for axis in range(len(shape))]
    grid = [Symbol(f"{INDEX}{axis}") for axis in range(tensor.ndim)]
    offsets, mask = Generator._generate_offsets_and_mask(
        tensor, [*grid, *map(Symbol, map(parse, levels)), *lanes[:: -1 if flipped else 1]]
    )

    ranges: dict[str, masks.Range] = {loop.counter: (0, loop.steps - 1)}
    ranges |= {f"{LANE}{axis}": (0, size - 1) for axis, size in enumerate(shape)}
    ranges |= {
        f"{INDEX}{axis}": (0, size - 1 if isinstance(size, int) else 2**31 - 1)
        for axis, size in enumerate(tensor.shape)
    }
    fold = _Folder(ranges).visit
    given = {
        ast.unparse(fold((i < size)._node)) for i, size in zip(grid, tensor.shape, strict=True)
    }
    conditions = [text for text in masks.needed(fold(mask._node), ranges) if text not in given]

    # What no step changes comes first, so that the compiler takes it out of the loop.
    conditions.sort(key=lambda text: bool(re.search(rf"(?<![\w.]){loop.counter}\b", text)))

    return Place(tensor, shape, [ast.unparse(fold(offset._node)) for offset in offsets], conditions)


def filled(program: Program, loop: ProductLoop) -> str | None:
    """Return how many rows a program's results have, if the rows of each are one segment's."""

    def count(output: str | None) -> str | None:
        offsets = place(program, loop, parse(output)).offsets if output else []
        calls = (node for text in offsets for node in ast.walk(parse(text)))

        return next((ast.unparse(node) for node in calls if called(node) == FILLED), None)

    counts = {count(stored(s, program)) for s in loop.epilogue if not assigns_locals(s, program)}

    return counts.pop() if len(counts) == 1 else None


class Lowering(Generator):
    """`arange(axis, size)` spells the indices along one axis of a tile."""

    def __init__(
        self, program: Program, loop: ProductLoop, arange: Callable[[int, int], str]
    ) -> None:
        super().__init__(program)
        self._program, self._loop, self._arange = program, loop, arange
        self._place = functools.cache(lambda text: place(program, loop, parse(text)))
        self._part: Part | None = None
        self._read: Callable[[Place], str] = self.read

    def lower(
        self, node: ast.AST, part: Part | None, read: Callable[[Place], str] | None = None
    ) -> str:
        """Spell an expression or statement, with `read` in place of the plain `Lowering.read`."""
        self._part, self._read = part, read or self.read

        return ast.unparse(self.visit(ast.parse(ast.unparse(node)).body[0]))

    def read(self, where: Place) -> str:
        return self.widened(where, self.load(where))

    def load(self, where: Place, part: Part | None = None) -> str:
        """Load a tile as it is stored. A single row or column is loaded as a vector."""
        self._part = part or self._part

        return f"{NTL}.load({self._address(where)}, other={self._generate_other(where.tensor)})"

    def address(self, where: Place, part: Part) -> str:
        """Spell the pointers and the mask of a part of a tile, as the arguments of a call."""
        self._part = part

        return self._address(where)

    def widened(self, where: Place, loaded: str) -> str:
        axes = _long_axes(where)
        spread = _spread(where, axes[0]) if len(axes) == 1 else ""

        return str(decode(where.tensor, "nq_loaded")).replace("nq_loaded", loaded) + spread

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Assign) and tile_read(node.targets[0], self._program):
            where = self._place(ast.unparse(node.targets[0]))
            value = ast.unparse(self.visit(node.value))

            return ast.Expr(verbatim(f"{NTL}.store({self._address(where, True)}, value={value})"))

        if isinstance(node, ast.expr) and tile_read(node, self._program):
            return verbatim(self._read(self._place(ast.unparse(node))))

        return super().visit(node)

    def _address(self, where: Place, whole: bool = False) -> str:
        source, vectors, spreads = where.tensor.source, {}, []
        conditions = list(where.conditions)

        for axis in _long_axes(where):
            size = where.shape[axis]
            vector = self._arange(axis, 1 << (size - 1).bit_length())

            if axis == 0 and self._part and size == self._loop.height:
                vector = f"{self._part.first} + " * (self._part.first > 0)
                vector += self._arange(axis, self._part.size)
            elif size & size - 1:
                conditions.append(f"{LANE}{axis} < {size}")

            spread = _spread(where, axis) if whole or len(_long_axes(where)) > 1 else ""
            vectors[f"{LANE}{axis}"] = f"({vector})"
            spreads.append((f"{LANE}{axis}", spread))

        offsets = [Symbol(verbatim(_spread_lanes(text, *spreads))) for text in where.offsets]
        mask = masks.all_of(_spread_lanes(text, *spreads) for text in conditions)
        text = f"{source.pointer_string()} + {distance(source, offsets)}, mask={mask}"

        return _LANES.sub(lambda lane: vectors.get(lane[0], lane[0]), text)


@functools.lru_cache(1024)
def _spread_lanes(text: str, *pairs: tuple[str, str]) -> str:
    """Spread each lane along its axis. What is computed `once` from one lane stays a vector."""
    spreads = dict(pairs)

    class Spread(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return parse(node.id + spreads.get(node.id, ""))

        def visit_Call(self, node: ast.Call) -> ast.AST:
            call = ast.unparse(node) if called(node) == ONCE else ""

            if len(used := spreads.keys() & _LANES.findall(call)) == 1:
                return verbatim(call + spreads[used.pop()])

            return self.generic_visit(node)

    return ast.unparse(Spread().visit(parse(text)))


class _Folder(ast.NodeTransformer):
    """Drops the terms that `expand` and tiles of one leave, so that equal sizes read the same."""

    def __init__(self, ranges: Mapping[str, masks.Range]) -> None:
        self._greatest = {name: bounds[1] for name, bounds in ranges.items()} | {"0": 0}
        self._folded: dict[ast.AST, ast.AST] = {}

    def visit(self, node: ast.AST) -> Any:
        """NineToothed's expressions share their nodes, so each is folded once, and as a copy."""
        if node not in self._folded:
            fields = {k: v[:] if isinstance(v, list) else v for k, v in ast.iter_fields(node)}
            self._folded[node] = super().visit(type(node)(**fields))

        return self._folded[node]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)

        return ast.Name(ast.unparse(node), ast.Load()) if called(node) == ONCE else node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(0) if self._greatest.get(node.id) == 0 else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        plain = isinstance(node.left, ast.Name | ast.Constant)
        greatest = self._greatest.get(ast.unparse(node.left), math.inf) if plain else math.inf

        match node:
            case (
                ast.BinOp(ast.Constant(0), ast.Mult())
                | ast.BinOp(_, ast.Mult(), ast.Constant(0))
                | ast.BinOp(_, ast.Mod(), ast.Constant(1))
            ):
                return ast.Constant(0)
            case ast.BinOp(left, ast.FloorDiv() | ast.Mod(), ast.Constant(int(n))) if greatest < n:
                return left if isinstance(node.op, ast.Mod) else ast.Constant(0)
            case (
                ast.BinOp(ast.Constant(0), ast.Add(), rest)
                | ast.BinOp(rest, ast.Add(), ast.Constant(0))
                | ast.BinOp(ast.BinOp(rest, ast.Sub(), ast.Constant(1)), ast.Add(), ast.Constant(1))
            ):
                return rest

        return node


def _long_axes(where: Place) -> list[int]:
    """Return the axes along which the addresses differ."""
    return [axis for axis, size in enumerate(where.shape) if size > 1]


def _spread(where: Place, axis: int) -> str:
    return f"[{', '.join(':' if i == axis else 'None' for i in range(len(where.shape)))}]"
