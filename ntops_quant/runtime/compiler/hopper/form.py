"""Decides whether the Hopper back end can take a pair, and finds the tiles that it will move."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ntops_quant.language.indices import ONCE
from ntops_quant.runtime.compiler import product_loop, tiles
from ntops_quant.runtime.compiler.front import Program, names, parse
from ntops_quant.runtime.compiler.hopper.boxes import Box, box
from ntops_quant.runtime.compiler.product_loop import ProductLoop, tile_read
from ntops_quant.runtime.compiler.tiles import INDEX, LANE, Place

ROWS = 64  # Of one `wgmma`.


class Form(NamedTuple):
    program: Program
    loop: ProductLoop
    depth: int  # Of a step.
    left: Box
    right: Box
    columns: list[tuple[Place, Box]]  # The factor's tiles of one value for each row.
    output: Box | None

    # The output's number of rows, if every tile depends on the grid's row only by its own rows.
    # Then a tile may start at any row, and rows past the end need not be loaded.
    rows: str | None


def of(program: Program, groups: int, steps: int) -> Form | None:
    loop = product_loop.find(program)

    if not (loop and tiles.fits_one_grid(program) and product_loop.is_rowwise(loop, program)):
        return None

    if not (tile_read(loop.left, program) and tile_read(loop.right, program)):
        return None

    def places(*nodes: ast.AST | None) -> list[Place]:
        reads = (read for node in nodes if node for read in _reads(node, program))

        return [tiles.place(program, loop, read) for read in reads]

    (left, right), factors = places(loop.left, loop.right), places(loop.factor)
    *epilogue, output = places(
        *loop.epilogue[:-1], loop.epilogue[-1].value, parse(next(iter(program.tensors)))
    )  # type: ignore[attr-defined]
    every = [left, right, *factors, *epilogue, output]
    boxes = box(left, 1), box(right, 0)

    if (
        not (boxes[0] and boxes[1])
        or any(hasattr(operand.tensor.source, "decode") for operand in (left, right))
        or (left.shape[0], right.shape[1]) != (loop.height, loop.width)
        or output.shape != (loop.height, loop.width)
        or loop.height not in (ROWS * groups, 2 * ROWS * groups)
        or loop.width not in (16, 32, 64, 128, 256)
        or loop.steps % steps
        or any(ONCE in offset for where in every for offset in where.offsets)
        or any(tensor.constexpr for tensor in program.tensors.values())
        or (loop.factor and not product_loop.keeps_rows(loop.factor, program, set()))
    ):
        return None

    columns = [(p, box(p, 0)) for p in factors if p.shape == (loop.height, 1)]
    in_place = any(where.tensor is output.tensor for where in every[:-1])
    row = f"{INDEX}0 * {loop.height} + {LANE}0"
    movable = row in output.offsets and row in left.offsets and not in_place
    movable &= not any(
        f"{INDEX}0" in names(parse(replaced(text, row, "0")))
        for where in every
        for text in (*where.offsets, *where.conditions)
    )

    return Form(
        program,
        loop,
        left.shape[1],
        boxes[0],
        boxes[1],
        [(where, found) for where, found in columns if found],
        box(output, 1),
        str(output.tensor.source.shape[output.offsets.index(row)]) if movable else None,
    )


def replaced(source: str, old: str, new: str) -> str:
    """Replace each sum or product that is spelled `old`."""

    class Replace(ast.NodeTransformer):
        def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
            return parse(new) if ast.unparse(node) == old else self.generic_visit(node)

    return ast.unparse(Replace().visit(ast.parse(source)))


def _reads(node: ast.AST, program: Program) -> Iterator[ast.expr]:
    if isinstance(node, ast.expr) and tile_read(node, program):
        yield node
    elif not isinstance(node, ast.Attribute):
        for child in ast.iter_child_nodes(node):
            yield from _reads(child, program)
