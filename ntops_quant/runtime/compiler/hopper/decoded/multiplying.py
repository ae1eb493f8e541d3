"""Writes the code of the warps that decode and multiply.

They compute the transposed product, so that the decoded weights go from registers into `wgmma`.
"""

import ast
import math

from ntops_quant.language.indices import ONCE
from ntops_quant.runtime.compiler import product_loop
from ntops_quant.runtime.compiler.front import parse
from ntops_quant.runtime.compiler.hopper.decoded.form import Form
from ntops_quant.runtime.compiler.hopper.writer import (
    WAIT,
    advance,
    each_of_run,
    each_stage,
    indented,
    lowering,
)
from ntops_quant.runtime.compiler.schedules import Pipeline
from ntops_quant.runtime.compiler.tiles import Lowering, Part, Place, cut, place, versions

_OTHER_REGISTERS = 32  # What a thread needs besides its totals and its decoded weights.


def tile(form: Form, schedule: Pipeline, itemsize: int, registers: int) -> list[str]:
    """A segment's last tile takes the lowest version of the loop that holds its rows."""
    lines = []

    for height, test in versions(form.filled, form.loop.height, schedule.heights).items():
        lines += [test, indented(_Version(form, schedule, itemsize, registers, height).lines())]

    return lines


class _Version:
    """The loop and the epilogue for `height` rows. Each part of them has a `wgmma` and a total."""

    def __init__(
        self, form: Form, schedule: Pipeline, itemsize: int, registers: int, height: int
    ) -> None:
        self._form, self._schedule, self._itemsize = form, schedule, itemsize
        self._registers = registers
        self._loop, self._term, self._warps = form.loop, form.loop.terms[0], 4 * schedule.groups
        self._parts = [
            part
            for first, size in form.slabs
            for part in cut(Part(first, max(min(size, height - first), 0)), schedule.part)
        ]
        self._early: dict[str, None] = {}  # The loads that run before the loop.

    def lines(self) -> list[str]:
        width, warps, start = self._loop.width, self._warps, []
        lanes = min(self._form.output.shape[1] // 8, 32)

        for size in sorted({part.size for part in self._parts}):
            shapes = [3, 0], [warps, 1], [16, size, 32 // self._itemsize]
            start += [
                f"nq_mma{size}: gl.constexpr = gl.NVMMADistributedLayout{shapes}",
                f"nq_zero{size} = gl.zeros(({width}, {size}), gl.float32, nq_mma{size})",
                f"nq_sums{size}: gl.constexpr = gl.permute(nq_zero{size}, (1, 0)).type.layout",
            ]

        totals = [f"nq_total{first} = nq_zero{size}" for first, size in self._parts]
        loop = self._scaled_loop(factor) if (factor := self._term.factor) else self._plain_loop()
        epilogue = [line for part in self._parts for line in self._epilogue(part)]
        rows, column = ([1, 8], [32 // lanes, lanes], [warps, 1]), ([1, 1], [32, 1], [warps, 1])
        body = [*totals, *(f"_ = {load}" for load in self._early), *loop, *epilogue]

        return [
            f"nq_rows: gl.constexpr = gl.BlockedLayout{(*rows, [1, 0])}",
            f"nq_column: gl.constexpr = gl.BlockedLayout{(*column, [0, 1])}",
            *start,
            *each_of_run(self._form.program, self._schedule.run, body),
        ]

    def _plain_loop(self) -> list[str]:
        """Within a run of steps, each decodes its weights while the last one's products run.

        `ptxas` would serialise all products if they ran on into the loop's next iteration.
        """
        steps, stages = self._loop.steps, self._schedule.stages
        totals = ", ".join(f"nq_total{part.first}" for part in self._parts)
        products = [
            f"nq_total{part.first} = hopper.warpgroup_mma({self._operands(part)},"
            f" nq_total{part.first}, is_async=True)"
            for part in self._parts
        ]
        first = [*self._decoded(), *products]
        later = [f"nq_last = nq_stage; {advance(stages)}", *first]
        later += [f"nq_device.await_earlier({len(products)})", self._release("nq_last")]
        end = [f"{totals} = hopper.warpgroup_mma_wait(0, [{totals}])", self._release("nq_stage")]

        def run(count: int) -> list[str]:
            return first + later * (count - 1) + end

        # Longer runs gain about 1% each, and take longer to compile.
        length = next((n for n in (5, 4, 3) if steps % n == 0), 4) if self._overlaps else 1
        rest = [*run(steps % length), advance(stages)] if steps % length else []

        return rest + each_stage(run(length), steps // length, stages)

    @property
    def _overlaps(self) -> bool:
        """Say whether two steps' weights fit the registers. A low tile is not worth the code."""
        rows, each = sum(self._parts[-1]), self._loop.width / (32 * self._warps)
        needed = each * (rows + 2 * self._form.left.shape[1] * self._itemsize / 4)

        return needed + _OTHER_REGISTERS <= self._registers and 4 * rows > self._loop.height

    def _scaled_loop(self, factor: ast.expr) -> list[str]:
        """A product has registers of its own, so there is room for one at a time."""
        step = self._decoded()

        for part in self._parts:
            total, product = f"nq_total{part.first}", f"nq_product{part.first}"
            step += [
                f"{product} = hopper.warpgroup_mma({self._operands(part)}, nq_zero{part.size},"
                " use_acc=False, is_async=True)",
                f"nq_factor{part.size} = {self._factor(factor, part)}",
                f"{product} = hopper.warpgroup_mma_wait(0, [{product}])",
                *[self._release("nq_stage")] * (part == self._parts[-1]),
                f"{total} = nq_device.add({total}, {product}, nq_factor{part.size})",
            ]

        return each_stage(step, self._loop.steps, self._schedule.stages)

    def _decoded(self) -> list[str]:
        """Wait for the stage, and decode its words."""
        part, right = self._parts[0], product_loop.transposed(self._term.right)
        weights = self._sums(part).lower(right, None, lambda where: self._read(where, part))

        # `cp.async` writes in the generic proxy, and `wgmma` reads in the async proxy.
        return [
            WAIT,
            *["hopper.fence_async_shared()"] * (not self._form.box),
            f"nq_weights = nq_device.as_left({weights}, nq_mma{part.size})",
        ]

    def _operands(self, part: Part) -> str:
        rows = self._rows("left", part, "nq_stage")

        return f"nq_device.as_left(nq_weights, nq_mma{part.size}), {rows}.permute((1, 0))"

    def _factor(self, node: ast.expr, part: Part) -> str:
        """Spell a factor of the transposed product. Its operands are numbers, columns and rows."""
        if isinstance(node, ast.BinOp):
            left, right = (parse(self._factor(side, part)) for side in (node.left, node.right))

            return ast.unparse(ast.BinOp(left, node.op, right))

        value = self._sums(part).lower(node, part, lambda where: self._read(where, part))

        return f"nq_device.as_factor({value}, nq_mma{part.size})"

    def _release(self, stage: str) -> str:
        return f"nq_device.release(nq_empty_ring.index({stage}), {self._warps})"

    def _epilogue(self, part: Part) -> list[str]:
        program, output, sums = self._form.program, self._form.output, self._sums(part)
        lines = [
            "nq_device.barrier()",  # Values that change threads may pass through shared memory.
            f"{self._term.total} = gl.permute(nq_total{part.first}, (1, 0))",
        ]

        def lowered(node: ast.AST) -> str:
            return sums.lower(node, part, lambda where: self._read(where, part))

        for statement in self._loop.epilogue:
            if not (name := product_loop.stored(statement, program)):
                lines += [lowered(statement)]
                continue

            value = lowered(statement.value)  # type: ignore[attr-defined]

            if name != next(iter(program.tensors)):
                address = sums.address(place(program, self._loop, parse(name)), part)
                lines += [f"nq_device.store_column({value}, {address})"]
                continue

            buffer = _sliced("nq_result_ring.index(0)", Part(0, part.size), self._form.slabs[0])
            address = lowering(program, self._loop, "nq_rows").address(output, part)
            lines += [f"nq_result = nq_device.transposed_through({buffer}, {value}, nq_rows)"]
            lines += [f"nq_device.scatter(nq_result, nq_result, nq_rows, {address})"]

        return lines

    def _read(self, where: Place, part: Part) -> str:
        form, sums = self._form, self._sums(part)
        words = [found for found, _ in form.words]

        if where in words:
            slot = f"nq_words{words.index(where)}_parts.index(nq_stage)"
            layout = _fragments(where, self._loop.width, self._warps)

            return f"{slot}.load({layout}).reshape({list(where.shape)})"

        if where in form.columns:
            slot = self._rows(f"column{form.columns.index(where)}_", part, "nq_stage")

            return sums.widened(where, f"{slot}.load(gl.SliceLayout(1, nq_sums{part.size}))")

        if min(where.shape) > 1:
            return sums.read(where)

        # A row takes few registers, and so does a column until it is used.
        column = lowering(form.program, self._loop, "nq_column")
        load = sums.load(where) if where.shape[0] == 1 else column.load(where, part)
        self._early[loaded := f"{ONCE}({load})"] = None

        return sums.widened(where, loaded)

    def _rows(self, ring: str, part: Part, slot: str) -> str:
        i, slab = next((i, x) for i, x in enumerate(self._form.slabs) if part.first < sum(x))

        return _sliced(f"nq_{ring}{i}_ring.index({slot})", part, slab)

    def _sums(self, part: Part) -> Lowering:
        return lowering(self._form.program, self._loop, f"nq_sums{part.size}")


def _sliced(memory: str, part: Part, slab: Part) -> str:
    return memory + f".slice({part.first - slab.first}, {part.size})" * (part.size < slab.size)


def _fragments(where: Place, width: int, warps: int) -> str:
    """Spell the layout in which each thread holds the words of its rows of `wgmma`'s left operand.

    A warp has 16 rows in 8 lines. The 4 lanes of a line share out its words, or all take a few.
    """
    size, line = math.prod(where.shape), math.prod(where.shape[1:]) * 2 // width
    own, bits = line // 4 if line >= 16 else line, [1 << i for i in range(size.bit_length() - 1)]
    lanes = [own * (own < line), 2 * own * (own < line), line, 2 * line, 4 * line]
    slabs = [bit for bit in bits if 8 * line <= bit < 8 * line * warps]
    registers = [bit for bit in bits if bit not in lanes + slabs]
    bases = ([[step] for step in steps] for steps in (registers, lanes, slabs))

    return f"gl.DistributedLinearLayout({', '.join(map(str, bases))}, [], [{size}])"
