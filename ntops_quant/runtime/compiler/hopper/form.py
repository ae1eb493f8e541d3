"""Decides whether the Hopper back end can take a pair, and finds the tiles that it will move."""

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ntops_quant.runtime.compiler import product_loop, tiles
from ntops_quant.runtime.compiler.front import Program, names, parse
from ntops_quant.runtime.compiler.hopper.boxes import Box, box, segment_box
from ntops_quant.runtime.compiler.product_loop import ProductLoop, tile_read
from ntops_quant.runtime.compiler.schedules import Pipeline
from ntops_quant.runtime.compiler.tiles import INDEX, LANE, Place
from ntops_quant.runtime.fallbacks import require

ROWS = 64  # Of one `wgmma`.


class Tile(NamedTuple):
    """A tile that is kept in shared memory. Without a `box`, threads must move it."""

    place: Place
    box: Box | None

    @property
    def name(self) -> str:
        return self.place.tensor.source.name


class Form(NamedTuple):
    program: Program
    loop: ProductLoop
    depth: int  # Of a step.
    left: Tile
    rights: list[Box]
    columns: list[Tile]  # The factors' tiles of one value for each row.
    output: Tile
    filled: str | None  # How many rows a tile has, if they are a segment's.

    # The output's number of rows, if every tile depends on the grid's row only by its own rows.
    # Then a tile may start at any row, and rows past the end need not be loaded.
    rows: str | None


def of(program: Program, schedule: Pipeline) -> Form:
    loop, groups = product_loop.find(program), schedule.groups
    operands = [loop.left, *(term.right for term in loop.terms)]
    scales = [term.factor for term in loop.terms if term.factor]
    require(tiles.fits_one_grid(program), "tiles of constant size, on one grid")
    require(
        not loop.step and all(tile_read(operand, program) for operand in operands),
        "operands that are tiles of the parameters, and no other statement in the loop",
    )
    require(all(product_loop.keeps_rows(x, program, set()) for x in scales), "elementwise factors")
    require(
        product_loop.is_rowwise(loop, program),
        "an epilogue of assignments that calls only elementwise and `@rowwise` functions",
    )

    def places(nodes: Iterable[ast.AST]) -> list[Place]:
        return [tiles.place(program, loop, x) for node in nodes for x in reads(node, program)]

    (left, *rights), factors = places(operands), places(scales)
    output = tiles.place(program, loop, parse(next(iter(program.tensors))))
    inputs = [left, *rights, *factors, *places(s.value for s in loop.epilogue)]  # type: ignore[attr-defined]
    outputs = [program.tensors[x] for s in loop.epilogue if (x := product_loop.stored(s, program))]
    boxes = [found for right in rights if (found := box(right, 0))]

    require(
        len(boxes) == len(rights)
        and not any(hasattr(where.tensor.source, "decode") for where in (left, *rights))
        and not left.tensor.source.other,
        "operands that are multiplied as stored, with `other=0`, and rectangles as the right ones",
    )
    require(
        left.shape[0] == loop.height
        and {right.shape[1] for right in rights} == {loop.width}
        and output.shape == (loop.height, loop.width)
        and all(t is output.tensor or t.innermost().shape == (loop.height, 1) for t in outputs),
        "a result of the totals' shape, and only columns as further results",
    )
    require(
        loop.height % (ROWS * groups) == 0
        and loop.height * len(rights) <= 2 * ROWS * groups
        and loop.width in (16, 32, 64, 128),
        f"one or two totals of {ROWS} rows for each warpgroup, and 16, 32, 64 or 128 columns",
    )
    require(loop.steps % schedule.steps == 0, "a loop that fills whole stages")
    require(not any(t.constexpr for t in program.tensors.values()), "no `constexpr` tensor")

    # By their addresses, since several factors may read one column.
    columns = {(id(p.tensor), *p.offsets): p for p in factors if p.shape == (loop.height, 1)}
    require_runs(program, schedule.run, [left, *columns.values()])
    in_place = any(where.tensor is tensor for where in inputs for tensor in outputs)
    row = f"{INDEX}0 * {loop.height} + {LANE}0"
    movable = row in output.offsets and row in left.offsets and len(outputs) == 1 and not in_place
    movable &= not any(
        f"{INDEX}0" in names(parse(replaced(text, row, "0")))
        for where in (*inputs, output)
        for text in (*where.offsets, *where.conditions)
    )

    # Beside three warpgroups, the loading warps have no registers for each row's address.
    filled = tiles.filled(program, loop)
    whole = segment_box(left) if filled and (schedule.whole_tiles or groups == 3) else None

    return Form(
        program,
        loop,
        left.shape[1],
        Tile(left, whole) if whole else _tile(left, 1),
        boxes,
        [_tile(where, 0) for where in columns.values() if not where.tensor.source.other],
        _tile(output, 1),
        filled,
        str(output.tensor.source.shape[output.offsets.index(row)]) if movable else None,
    )


def _tile(where: Place, contiguous: int) -> Tile:
    found = box(where, contiguous)

    return Tile(where, found if found and len(found.dims) == 2 else None)


def replaced(source: str, old: str, new: str) -> str:
    """Replace each sum or product that is spelled `old`."""

    class Replace(ast.NodeTransformer):
        def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
            return parse(new) if ast.unparse(node) == old else self.generic_visit(node)

    return ast.unparse(Replace().visit(ast.parse(source)))


def require_runs(program: Program, run: int, kept: list[Place]) -> None:
    """The tiles of a run lie side by side in the grid, and all read the `kept` places."""
    *_, across = program.first.shape
    column = f"{INDEX}{program.first.ndim - 1}"
    moves = any(column in text for where in kept for text in (*where.offsets, *where.conditions))
    require(
        run == 1 or (isinstance(across, int) and across % run == 0 and not moves),
        "whole runs of tiles, which share their left operand and their factors' columns",
    )


def reads(node: ast.AST, program: Program) -> Iterator[ast.expr]:
    if isinstance(node, ast.expr) and tile_read(node, program):
        yield node
    elif not isinstance(node, ast.Attribute):
        for child in ast.iter_child_nodes(node):
            yield from reads(child, program)
