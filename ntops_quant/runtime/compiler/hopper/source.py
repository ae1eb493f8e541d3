"""Writes a product loop as a Gluon pipeline.

One warp loads by TMA into a ring of stages. Each of the warpgroups waits for a stage, multiplies its
own parts of 64 rows by asynchronous `wgmma`, and hands the stage back. While one applies the
factor, another's product runs. Each program stays on its SM and takes one tile after another.
"""

import ast
import re
import textwrap
from typing import NamedTuple

from ntops_quant.runtime.compiler import tiles
from ntops_quant.runtime.compiler.front import NTL, names
from ntops_quant.runtime.compiler.hopper.form import ROWS, Form, replaced
from ntops_quant.runtime.compiler.schedules import Pipeline
from ntops_quant.runtime.compiler.tiles import INDEX, Part, Place

_HEADER = """
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from ntops_quant.runtime.compiler.hopper import device as nq_device
"""

# For each number of warpgroups: the registers of a thread on average, of one that multiplies, and
# of one that loads.
REGISTERS = {1: (128, 216, 40), 2: (168, 232, 40), 3: (128, 160, 32)}


class Variant(NamedTuple):
    """What depends on a launch's tensors."""

    schedule: Pipeline
    itemsize: int  # Of the operands.
    rows: int  # How many of a tile's rows are loaded.
    columns: tuple[int, ...]  # Those of the form's that come by TMA. The threads load the others.
    stored: int  # How many of the result's columns go by TMA at a time. With 0, the threads store.


def slab(rows: int) -> int:
    """Return the height of one copy: a box's sizes are powers of two."""
    return rows & -rows


def write(form: Form, variant: Variant, tag: str, leads: bool) -> tuple[str, list[str]]:
    """Return a module with the kernel, and the names of the kernel's parameters."""
    return _Writer(form, variant, leads).module(tag)


class _Writer:
    def __init__(self, form: Form, variant: Variant, leads: bool) -> None:
        self._leads = leads
        self._form, self._variant, self._loop = form, variant, form.loop
        self._groups, self._steps, self._stages, self._band = variant.schedule
        self._turns = form.loop.steps // self._steps
        self._tiles = tiles.Lowering(
            form.program,
            form.loop,
            lambda axis, size: f"gl.arange(0, {size}, gl.SliceLayout({1 - axis}, nq_mma))",
        )

    def module(self, tag: str) -> tuple[str, list[str]]:
        bodies = {f"multiply_{group}": self._multiply(group) for group in range(self._groups)}
        bodies["load"] = self._load()
        setup = self._setup(tag)
        used = names(ast.parse("\n".join(line for body in bodies.values() for line in body)))
        scalars = {t.source.name for t in self._form.program.tensors.values() if not t.ndim}
        pattern = r"ninetoothed_\w+_(pointer|size_\d+|stride_\d+)|nq_tiles|nq_\w+_source"
        parameters = sorted(name for name in used if name in scalars or re.fullmatch(pattern, name))
        shared = sorted(name for name in used if re.fullmatch(r"nq_\w+_(ring|parts)", name))
        passed = ", ".join(parameters + shared)
        _, multiplying, loading = REGISTERS[self._groups]
        others = self._groups - 1
        setup += [
            f"gl.warp_specialize([{', '.join(f'(nq_{name}, ({passed}))' for name in bodies)}],"
            f" {[4] * others + [1]}, {[multiplying] * others + [loading]})"
        ]
        counts = [n for n in parameters if n in scalars or re.search(r"_size_\d+$|^nq_tiles$", n)]
        functions = [
            *(_function("", f"nq_{name}({passed})", body) for name, body in bodies.items()),
            _function(
                f"(do_not_specialize={counts})",
                f"{self._form.program.name}({', '.join(parameters)})",
                setup,
            ),
        ]
        text = "\n".join([_HEADER, self._form.program.imports, *functions])

        return text.replace(NTL, "triton.language") + "\n", parameters

    def _setup(self, tag: str) -> list[str]:
        slots, height = self._stages * self._steps, self._loop.height
        parts = slots * height // ROWS
        lines = [
            f"nq_left_ring = nq_device.ring(nq_left_source, {slots * height // slab(self._variant.rows)})",
            f"nq_left_parts = nq_left_ring._reinterpret(nq_left_source.dtype, [{parts}, {ROWS}, {self._form.depth}], nq_left_source.layout)",
            f"nq_right_ring = nq_device.ring(nq_right_source, {slots})",
            f"nq_full_ring = nq_device.barriers({self._stages}, 1)",
            f"nq_empty_ring = nq_device.barriers({self._stages}, {4 * self._groups})",
        ]

        for i in self._variant.columns:
            lines += [
                f"nq_column{i}_ring = nq_device.ring(nq_column{i}_source, {slots * height // slab(height)})",
                f"nq_column{i}_parts = nq_device.as_vectors(nq_column{i}_ring, {parts}, {ROWS})",
            ]

        if self._variant.stored:
            lines += [f"nq_output_ring = nq_device.ring(nq_output_source, {self._groups})"]

        return [*lines, "hopper.fence_async_shared()", f"nq_device.assembly('// {tag}')"]

    def _load(self) -> list[str]:
        form, rows, height = self._form, self._variant.rows, self._loop.height
        size = (rows + self._loop.width) * form.depth * self._variant.itemsize
        size += height * 4 * len(self._variant.columns)
        turn = [
            "mbarrier.wait(nq_empty_ring.index(nq_stage), nq_phase ^ 1)",
            "nq_ready = nq_full_ring.index(nq_stage)",
            f"mbarrier.expect(nq_ready, {size * self._steps})",
        ]

        for step in range(self._steps):
            copies = [("right", form.right.coordinates(), self._slot(step, 1))]

            for first in range(0, rows, slab(rows)):
                slot = self._slot(step, height // slab(rows), first // slab(rows))
                copies += [("left", form.left.coordinates(first), slot)]

            for i in self._variant.columns:
                for first in range(0, height, slab(height)):
                    slot = self._slot(step, height // slab(height), first // slab(height))
                    copies += [(f"column{i}", form.columns[i][1].coordinates(0, first), slot)]

            turn += (
                f"tma.async_copy_global_to_shared(nq_{name}_source, {self._at(at, step)}, nq_ready,"
                f" nq_{name}_ring.index({slot}))"
                for name, at, slot in copies
            )

        return self._each_tile([], turn, [])

    def _multiply(self, group: int) -> list[str]:
        loop, count = self._loop, self._loop.height // (ROWS * self._groups)
        parts = [Part((group * count + i) * ROWS, ROWS) for i in range(count)]
        ahead: dict[tuple[str, int], str] = {}  # The loads that run a turn before their use.
        issues, additions = [], []

        for step in range(self._steps):
            for i, part in enumerate(parts):
                issue, addition = self._product(step, part, f"nq_total{i}", ahead)
                issues.append(issue)
                additions.append(addition)

        turn = [f"nq_coming = gl.minimum(nq_turn + 1, {self._turns - 1})"]
        turn += (f"{name} = {name}_next" for name in ahead.values())
        turn += (f"{name}_next = {self._at(*load, 'nq_coming')}" for load, name in ahead.items())
        turn += ["mbarrier.wait(nq_full_ring.index(nq_stage), nq_phase)"]

        # With one part, all of a stage's products are in flight at once. Two take turns.
        for i, (product, addition) in enumerate(additions):
            for issue in issues[i : i + 1] if count == 2 else issues * (i == 0):
                turn += issue

            pending = len(issues) - 1 - i if count == 1 else 0
            turn += [f"{product} = hopper.warpgroup_mma_wait({pending}, [nq_running{i}])"]
            turn += ["nq_device.release(nq_empty_ring.index(nq_stage))"] * (i == len(issues) - 1)
            turn += [addition]

        before = [f"nq_total{i} = nq_zero" for i in range(count)] + ["nq_product = nq_zero"]
        before += (f"{name}_next = {self._at(*load, '0')}" for load, name in ahead.items())
        after = [line for i, part in enumerate(parts) for line in self._epilogue(group, i, part)]
        instruction = [16, loop.width, 32 // self._variant.itemsize]

        return [
            f"nq_mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], {instruction})",
            f"nq_zero = gl.zeros(({ROWS}, {loop.width}), gl.float32, nq_mma)",
            "nq_never = nq_device.never()",
            *self._each_tile(before, turn, after),
            "tma.store_wait(0)",
        ]

    def _product(
        self, step: int, part: Part, total: str, ahead: dict[tuple[str, int], str]
    ) -> tuple[list[str], tuple[str, str]]:
        """Return the lines that start a product, its name once it is done, and its addition."""
        count = self._loop.height // (ROWS * self._groups)
        number = step * count + part.first // ROWS % count
        slot, lines = self._slot(step, self._loop.height // ROWS, part.first // ROWS), []

        def read(where: Place) -> str:
            for i in self._variant.columns:
                if where == self._form.columns[i][0]:
                    name = f"nq_column{i}_{number}"
                    lines.append(
                        f"{name} = nq_column{i}_parts.index({slot}).load(gl.SliceLayout(1, nq_mma))"
                    )

                    return self._tiles.widened(where, name)

            name = ahead.setdefault((self._tiles.load(where), step), f"nq_ahead{len(ahead)}")

            return self._tiles.widened(where, name)

        product = f"nq_product{number}" if count == 1 else "nq_product"
        start = "nq_zero, use_acc=False" if count == 1 else f"{product}, use_acc=nq_never"
        factor = self._loop.factor or ast.Constant(1.0)
        scale = self._at(self._tiles.lower(factor, part, read), step)
        addition = f"{total} = nq_device.add({total}, {product}, {scale})"

        lines.append(
            f"nq_running{number} = hopper.warpgroup_mma(nq_left_parts.index({slot}),"
            f" nq_right_ring.index({self._slot(step, 1)}).permute((1, 0)), {start}, is_async=True)"
        )

        return lines, (product, addition)

    def _epilogue(self, group: int, i: int, part: Part) -> list[str]:
        *statements, store = self._loop.epilogue
        lines = ["nq_device.barrier()"] * (i == 0 and not self._variant.stored)
        lines += [f"{self._loop.total} = nq_total{i}"]
        lines += (self._tiles.lower(statement, part) for statement in statements)

        if not (self._variant.stored and self._form.output):
            return [*lines, self._tiles.lower(store, part)]

        return [
            *lines,
            f"nq_device.store(nq_output_source, {self._form.output.coordinates(part.first)},"
            f" nq_output_ring.index({group}), {self._tiles.lower(store.value, part)}, nq_zero)",  # type: ignore[attr-defined]
        ]

    def _each_tile(self, before: list[str], turn: list[str], after: list[str]) -> list[str]:
        turn = [
            *turn,
            f"nq_stage, nq_phase = nq_device.advance(nq_stage, nq_phase, {self._stages})",
        ]
        body = "\n".join(
            [*before, f"for nq_turn in range({self._turns}):", _indented(turn), *after]
        )
        lines = tiles.indices(self._form.program, "nq_tile", self._band)

        # TMA is slow to fill in rows that do not exist, so the last tile overlaps the one before.
        if self._form.rows:
            top, height = f"{INDEX}0 * {self._loop.height}", self._loop.height
            lines += [f"nq_top = nq_device.within({top}, {self._form.rows} - {height})"]
            body = replaced(body, top, "nq_top")

        return [
            "nq_device.assembly('griddepcontrol.wait;')",  # For the kernel before this one.
            *["nq_device.assembly('griddepcontrol.launch_dependents;')"] * self._leads,
            "nq_stage, nq_phase = 0, 0",
            "for nq_tile in range(gl.program_id(0), nq_tiles, gl.num_programs(0)):",
            _indented([*lines, body]),
        ]

    def _slot(self, step: int, each: int, nth: int = 0) -> str:
        return f"nq_stage * {self._steps * each} + {step * each + nth}"

    def _at(self, text: str, step: int, turn: str = "nq_turn") -> str:
        return tiles.substituted(text, {self._loop.counter: f"{turn} * {self._steps} + {step}"})


def _function(options: str, signature: str, body: list[str]) -> str:
    return f"@gluon.jit{options}\ndef {signature}:\n{_indented(body)}\n"


def _indented(lines: list[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")
