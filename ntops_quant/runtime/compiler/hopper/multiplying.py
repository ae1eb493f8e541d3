"""Writes the code of a warpgroup that multiplies.

It keeps one or two totals of 64 rows: for two parts of a tile's rows, or for two terms.
"""

import ast

from ntops_quant.language.indices import ONCE
from ntops_quant.runtime.compiler import product_loop
from ntops_quant.runtime.compiler.front import parse
from ntops_quant.runtime.compiler.hopper.form import ROWS, Form
from ntops_quant.runtime.compiler.hopper.writer import WAIT, Variant, Writer, indented
from ntops_quant.runtime.compiler.tiles import Part, Place, place

_RELEASE = "nq_device.release(nq_empty_ring.index(nq_stage))"


class Multiplying(Writer):
    def __init__(self, form: Form, variant: Variant, group: int) -> None:
        super().__init__(form, variant)
        count = self._loop.height // (ROWS * self._groups)
        self._group, self._tiles = group, self._lowering("nq_mma")
        self._parts = [Part((group * count + i) * ROWS, ROWS) for i in range(count)]
        self._sums = [(part, j) for part in self._parts for j in range(len(self._loop.terms))]
        self._at_once = len(self._sums) * self._loop.width * self._steps <= 256 and (
            len(self._sums) == 1 or self._loop.width < 128
        )
        self._early: dict[str, None] = {}  # The epilogue's loads that run before the loop.
        self._ahead: dict[tuple[str, int], str] = {}  # The loads that run an iteration early.

    def lines(self) -> list[str]:
        iteration, width = self._iteration(), self._loop.width
        body = ["nq_product, nq_total0 = nq_zero, nq_zero"]
        body += ["nq_total1 = nq_device.other_zeros(nq_zero, nq_never)"] * (len(self._sums) > 1)
        body += (f"{name}_next = {self._at(*load, '0')}" for load, name in self._ahead.items())
        epilogue = [line for part in self._parts for line in self._epilogue(part)]

        # Values that change threads may pass through shared memory, from which each warp must have
        # read the last tile's. `nq_device.store` begins with a barrier of its own.
        if "output" not in self._variant.by_tma or not self._is_elementwise():
            epilogue.insert(0, "nq_device.barrier()")

        body += [*self._early, *self._each_stage(iteration), *epilogue]
        body = self._if_filled(self._parts[0].first, body)

        # A warpgroup without rows only hands the stages back.
        if self._form.filled and self._group:
            body += ["else:", indented(self._if_filled(0, self._each_stage([WAIT, _RELEASE])))]

        instruction, lanes = [16, width, 32 // self._variant.itemsize], [256 // width, width // 8]

        return [
            f"nq_mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], {instruction})",
            f"nq_rows: gl.constexpr = gl.BlockedLayout([1, 8], {lanes}, [4, 1], [1, 0])",
            "nq_line: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])",
            f"nq_zero = gl.zeros(({ROWS}, {width}), gl.float32, nq_mma)",
            "nq_never = nq_device.never()",
            *self._each_tile(body),
            "tma.store_wait(0)",
        ]

    def _iteration(self) -> list[str]:
        products = [
            self._product(step, i) for step in range(self._steps) for i in range(len(self._sums))
        ]
        lines = [f"nq_next = gl.minimum(nq_iteration + 1, {self._iterations - 1})"]
        lines += (f"{name} = {name}_next" for name in self._ahead.values())
        loads = [f"{x}_next = {self._at(*load, 'nq_next')}" for load, x in self._ahead.items()]

        # `cp.async` writes in the generic proxy, and `wgmma` reads in the async proxy. The fence
        # between them waits for the warp's loads. So those start right after the first product,
        # and a barrier of the warp keeps the assembler from moving them down to the next fence.
        if "left" in self._variant.copied:
            lines += [WAIT, "hopper.fence_async_shared()"]
            products[0][0].extend([*loads, "nq_device.assembly('bar.warp.sync -1;')"])
        else:
            lines += [*loads, WAIT]

        # A stage's products are all in flight at once if they fit the registers, or else singly.
        lines += (line for start, _, _ in products for line in start * self._at_once)

        for i, (start, product, addition) in enumerate(products):
            later = len(products) - 1 - i
            lines += start * (not self._at_once)
            lines += [
                f"{product} = hopper.warpgroup_mma_wait({later * self._at_once}, [nq_running{i}])"
            ]
            lines += [_RELEASE] * (not later)
            lines += [addition]

        return lines

    def _product(self, step: int, nth: int) -> tuple[list[str], str, str]:
        """Return the lines that start a product, its name once it is done, and its addition."""
        part, term = self._sums[nth]
        number, total = step * len(self._sums) + nth, f"nq_total{nth}"
        slot, lines = self._slot(step, self._loop.height // ROWS, part.first // ROWS), []

        def read(where: Place) -> str:
            for i in self._variant.columns:
                if where == self._form.columns[i].place:
                    name, vector = f"nq_column{i}_{number}", f"nq_column{i}_parts.index({slot})"
                    lines.append(f"{name} = {vector}.load(gl.SliceLayout(1, nq_mma))")

                    return self._tiles.widened(where, name)

            name = f"nq_ahead{len(self._ahead)}"

            return self._tiles.widened(
                where, self._ahead.setdefault((self._tiles.load(where), step), name)
            )

        product = f"nq_product{number}" if self._at_once else "nq_product"
        start = "nq_zero, use_acc=False" if self._at_once else f"{product}, use_acc=nq_never"
        factor = self._loop.terms[term].factor or ast.Constant(1.0)
        scale = self._at(self._tiles.lower(factor, part, read), step)
        lines.append(
            f"nq_running{number} = hopper.warpgroup_mma(nq_left_parts.index({slot}),"
            f" nq_right{term}_parts.index({self._slot(step, 1)}).permute((1, 0)),"
            f" {start}, is_async=True)"
        )

        return lines, product, f"{total} = nq_device.add({total}, {product}, {scale})"

    def _epilogue(self, part: Part) -> list[str]:
        program, (output, box) = self._form.program, self._form.output
        terms = enumerate(self._loop.terms)
        lines = [f"{term.total} = nq_total{self._sums.index((part, j))}" for j, term in terms]

        # A column takes few registers, and its load may wait for others, as that of gathered rows.
        # A row, such as a bias, would take too many, so it only comes as far as L1.
        def read(where: Place) -> str:
            if where.shape[0] == 1 < where.shape[1]:
                address = self._lowering("nq_line", 1).address(where, part)
                self._early[f"nq_device.prefetch({address}, cache='L1')"] = None

            if where.shape[1] > 1:
                return self._tiles.read(where)

            loaded = f"{ONCE}({self._tiles.load(where)})"
            self._early[f"_ = {loaded}"] = None

            return self._tiles.widened(where, loaded)

        for statement in self._loop.epilogue:
            if not (name := product_loop.stored(statement, program)):
                lines += [self._tiles.lower(statement, part, read)]
                continue

            value = self._tiles.lower(statement.value, part, read)  # type: ignore[attr-defined]

            if name != next(iter(program.tensors)):
                address = self._tiles.address(place(program, self._loop, parse(name)), part)
                lines += [f"nq_device.store_column({value}, {address})"]
            elif box and "output" in self._variant.by_tma:
                at, buffer = box.coordinates(part.first), f"nq_output_ring.index({self._group})"
                lines += [f"nq_device.store(nq_output_source, {at}, {buffer}, {value}, nq_zero)"]
            else:
                layout = "nq_rows" if self._variant.stored else "nq_mma"
                address = self._lowering(layout).address(output, part)
                lines += [f"nq_device.scatter({value}, nq_zero, {layout}, {address})"]

        return lines

    def _is_elementwise(self) -> bool:
        """Say whether the epilogue calls no device function, and stores only its result."""
        program, epilogue = self._form.program, self._loop.epilogue

        return sum(bool(product_loop.stored(s, program)) for s in epilogue) == 1 and all(
            product_loop.keeps_rows(s.value, program, set())  # type: ignore[attr-defined]
            for s in epilogue
        )
