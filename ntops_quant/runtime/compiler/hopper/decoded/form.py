"""Decides whether the pipeline for decoded operands can take a pair, and finds its tiles."""

import ast
import math
from collections.abc import Iterable
from typing import NamedTuple

from ntops_quant.runtime.compiler import product_loop, tiles
from ntops_quant.runtime.compiler.front import Program, names, parse
from ntops_quant.runtime.compiler.hopper.boxes import Box, segment_box, whole_box
from ntops_quant.runtime.compiler.hopper.form import ROWS, reads, require_runs
from ntops_quant.runtime.compiler.product_loop import ProductLoop
from ntops_quant.runtime.compiler.schedules import Pipeline
from ntops_quant.runtime.compiler.tiles import Part, Place
from ntops_quant.runtime.fallbacks import require

_SLAB = 128  # The most rows of the left operand that are loaded, or left out, together.


class Form(NamedTuple):
    program: Program
    loop: ProductLoop
    left: Place
    box: Box | None  # The left operand's. Without one, threads copy it.
    words: list[tuple[Place, Box]]  # What each step decodes.
    columns: list[Place]  # The factor's tiles of one value for each row.
    output: Place
    filled: str  # How many rows a tile has.

    @property
    def slabs(self) -> list[Part]:
        """The runs of rows that each have a ring in shared memory."""
        return tiles.cut(Part(0, self.loop.height), _SLAB)

    @property
    def copies(self) -> bool:
        """Whether the loading warps' threads copy anything."""
        return bool(self.columns) or not self.box

    def stage_bytes(self, itemsize: int) -> int:
        words = sum(math.prod(where.shape) for where, _ in self.words)

        return math.prod(self.left.shape) * itemsize + 4 * (
            words + len(self.columns) * self.loop.height
        )


def decodes(program: Program) -> bool:
    """Say whether a product loop's right operand is computed."""
    return not product_loop.tile_read(product_loop.find(program).terms[0].right, program)


def of(program: Program, schedule: Pipeline) -> Form:
    loop = product_loop.find(program)
    term, *others = loop.terms
    require(tiles.fits_one_grid(program), "tiles of constant size, on one grid")
    require(
        not others and product_loop.tile_read(loop.left, program),
        "a plain left operand and one product, beside a decoded operand",
    )
    require(product_loop.is_rowwise(loop, program), "an elementwise or `@rowwise` epilogue")

    def stepping(nodes: Iterable[ast.expr | None]) -> list[Place]:
        found = {ast.unparse(x): x for node in nodes if node for x in reads(node, program)}

        return [tiles.place(program, loop, x) for x in found.values() if loop.counter in names(x)]

    left, *rest = stepping([loop.left, term.right, term.factor])
    columns = [where for where in rest if where.shape == (loop.height, 1)]
    words = [(x, box) for x in rest if x not in columns and (box := whole_box(x))]
    require(
        len(words) + len(columns) == len(rest) and not hasattr(left.tensor.source, "decode"),
        "a left operand that is multiplied as stored, and boxes of words to decode",
    )
    require(
        schedule.steps == 1
        and loop.height % 8 == 0
        and loop.width in (ROWS * schedule.groups, 2 * ROWS * schedule.groups)
        and loop.height * loop.width <= 144 * 128 * schedule.groups,
        f"one step in a stage, and {ROWS} or {2 * ROWS} columns for each warpgroup, whose total"
        " fits its registers",
    )
    require_runs(program, schedule.run, [left, *columns])
    output = tiles.place(program, loop, parse(next(iter(program.tensors))))
    filled = tiles.filled(program, loop) or f"gl.to_tensor({loop.height})"

    return Form(program, loop, left, segment_box(left), words, columns, output, filled)
