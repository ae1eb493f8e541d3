"""What all of a pipeline's warps have in common: the ring of stages, and the loop over tiles."""

import textwrap
from collections.abc import Callable
from typing import NamedTuple

from ntops_quant.runtime.compiler import tiles
from ntops_quant.runtime.compiler.front import NTL, Program, substituted
from ntops_quant.runtime.compiler.hopper.form import Form, replaced
from ntops_quant.runtime.compiler.product_loop import ProductLoop
from ntops_quant.runtime.compiler.schedules import Pipeline
from ntops_quant.runtime.compiler.tiles import INDEX

WAIT = "mbarrier.wait(nq_full_ring.index(nq_stage), nq_phase)"


class Variant(NamedTuple):
    """What depends on a launch's tensors."""

    schedule: Pipeline
    itemsize: int  # Of the operands.
    rows: int  # How many of a tile's rows are loaded.
    columns: tuple[int, ...]  # Those of the form's that come through the stages.
    by_tma: frozenset[str]  # Of "left", "column<i>" and "output". Threads move the others.
    stored: int  # How many of the result's columns go through shared memory at a time.

    @property
    def copied(self) -> list[str]:
        """The tiles that the loading warps' threads copy."""
        staged = "left", *(f"column{i}" for i in self.columns)

        return [name for name in staged if name not in self.by_tma]


def slab(rows: int) -> int:
    """Return the height of one copy: a box's sizes are powers of two."""
    return rows & -rows


def indented(lines: list[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def lowering(program: Program, loop: ProductLoop, layout: str, rank: int = 2) -> tiles.Lowering:
    """Return what spells the loads and stores of tiles that the threads hold in `layout`."""

    def arange(axis: int, size: int) -> str:
        along = f"gl.SliceLayout({1 - axis}, {layout})" if rank == 2 else layout

        return f"gl.arange(0, {size}, {along})"

    return tiles.Lowering(program, loop, arange)


def advance(stages: int) -> str:
    return f"nq_stage, nq_phase = nq_device.advance(nq_stage, nq_phase, {stages})"


def each_stage(body: list[str], iterations: int, stages: int) -> list[str]:
    return [f"for nq_iteration in range({iterations}):", indented([*body, advance(stages)])]


def each_tile(body: list[str], hoisting: bool = True) -> list[str]:
    """What LLVM hoists out of this loop takes registers throughout."""
    numbers = "gl.program_id(0), nq_tiles, gl.num_programs(0)"
    loop = f"range({numbers})" if hoisting else f"{NTL}.range({numbers}, disable_licm=True)"

    return ["nq_stage, nq_phase = 0, 0", f"for nq_tile in {loop}:", indented(body)]


def first_of_run(program: Program, number: str, schedule: Pipeline) -> list[str]:
    """Find a tile in the grid, or the first tile of a run."""
    if schedule.run > 1:
        return tiles.indices(program, f"({number} * {schedule.run})", 1)

    return tiles.indices(program, number, schedule.band)


def each_of_run(program: Program, run: int, body: list[str]) -> list[str]:
    """What does not depend on the column is hoisted out of this loop."""
    if run == 1:
        return body

    column = f"{INDEX}{program.first.ndim - 1}"
    inner = indented([f"{column} = nq_first + nq_nth", *body])

    return [f"nq_first = {column}", f"for nq_nth in range({run}):", inner]


def filling(fill: Callable[[bool], list[str]], schedule: Pipeline, iterations: int) -> list[str]:
    """Wait for an empty stage, and `fill` it with or without the left operand.

    If a step always meets the same stage, a run's later tiles find the left operand there.
    """
    lines = [
        "mbarrier.wait(nq_empty_ring.index(nq_stage), nq_phase ^ 1)",
        "nq_ready = nq_full_ring.index(nq_stage)",
    ]

    if schedule.run == 1 or schedule.stages % iterations:
        return lines + fill(True)

    fresh = f"if nq_nth < {schedule.stages // iterations}:"

    return [*lines, fresh, indented(fill(True)), "else:", indented(fill(False))]


class Writer:
    def __init__(self, form: Form, variant: Variant) -> None:
        self._form, self._variant, self._loop = form, variant, form.loop
        self._groups, self._steps, self._stages = variant.schedule[:3]
        self._iterations = form.loop.steps // self._steps

    def _lowering(self, layout: str, rank: int = 2) -> tiles.Lowering:
        return lowering(self._form.program, self._loop, layout, rank)

    def _each_stage(self, body: list[str]) -> list[str]:
        return each_stage(body, self._iterations, self._stages)

    def _each_tile(self, body: list[str]) -> list[str]:
        lines = self._indices("nq_tile")
        body = each_of_run(self._form.program, self._variant.schedule.run, body)

        # TMA is slow to fill in rows that do not exist, so the last tile overlaps the one before.
        if self._form.rows:
            top, height = f"{INDEX}0 * {self._loop.height}", self._loop.height
            lines += [f"nq_top = nq_device.within({top}, {self._form.rows} - {height})"]
            body = [replaced("\n".join(body), top, "nq_top")]

        return each_tile([*lines, *body])

    def _indices(self, number: str) -> list[str]:
        return first_of_run(self._form.program, number, self._variant.schedule)

    def _if_filled(self, row: int, body: list[str]) -> list[str]:
        """Run `body` unless the tile's segment ends before `row`."""
        return [f"if {self._form.filled} > {row}:", indented(body)] if self._form.filled else body

    def _slot(self, step: int, each: int, nth: int = 0) -> str:
        return f"nq_stage * {self._steps * each} + {step * each + nth}"

    def _at(self, text: str, step: int, iteration: str = "nq_iteration") -> str:
        return substituted(text, {self._loop.counter: f"{iteration} * {self._steps} + {step}"})
