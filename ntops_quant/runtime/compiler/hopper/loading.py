"""Writes the code of the warps that fill the stages.

Boxes come by TMA, which takes one thread. Any other tile, such as one of gathered rows, is copied
by the threads of four warps with `cp.async`.
"""

from collections.abc import Iterator

from ntops_quant.runtime.compiler.hopper.assembler import EVICT_FIRST
from ntops_quant.runtime.compiler.hopper.form import Tile
from ntops_quant.runtime.compiler.hopper.writer import Writer, filling, slab
from ntops_quant.runtime.compiler.tiles import Part


class Loading(Writer):
    def lines(self) -> list[str]:
        variant = self._variant
        each = 16 // variant.itemsize  # What a thread copies at a time.
        iteration = filling(self._fill, variant.schedule, self._iterations)
        iteration += ["async_copy.mbarrier_arrive(nq_ready, False)"] * bool(variant.copied)

        return [
            f"nq_rows: gl.constexpr = gl.BlockedLayout([1, {each}], [4, 8], [4, 1], [1, 0])",
            "nq_line: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])",
            *self._each_tile(self._if_filled(0, self._each_stage(iteration))),
        ]

    def _fill(self, left: bool) -> list[str]:
        """Start a stage's loads, with or without the `left` operand and the factors' columns."""
        form, variant = self._form, self._variant
        by_tma = variant.by_tma if left else frozenset()
        rows = self._loop.width * len(form.rights) + variant.rows * ("left" in by_tma)
        size = rows * form.depth * variant.itemsize
        size += sum(self._loop.height * 4 for i in variant.columns if f"column{i}" in by_tma)
        loads = (self._at(line, i) for i in range(self._steps) for line in self._step(i, left))

        return [f"mbarrier.expect(nq_ready, {size * self._steps})", *loads]

    def _step(self, step: int, left: bool) -> Iterator[str]:
        for i, box in enumerate(self._form.rights):
            if self._variant.schedule.evict_first:
                yield f"nq_device.assembly({EVICT_FIRST!r})"

            yield by_tma(f"right{i}", box.coordinates(), self._slot(step, 1))

        if not left:
            return

        yield from self._moves("left", self._form.left, self._variant.rows, step)

        for i in self._variant.columns:
            yield from self._moves(f"column{i}", self._form.columns[i], self._loop.height, step)

    def _moves(self, name: str, tile: Tile, rows: int, step: int) -> Iterator[str]:
        size = slab(rows)

        for first in range(0, rows, size):
            slot = self._slot(step, self._loop.height // size, first // size)

            if tile.box and name in self._variant.by_tma:
                corner = (first, 0) if name == "left" else (0, first)

                yield by_tma(name, tile.box.coordinates(*corner), slot)
            else:
                lowering = (
                    self._lowering("nq_rows") if name == "left" else self._lowering("nq_line", 1)
                )
                address = lowering.address(tile.place, Part(first, size))

                yield f"nq_device.copy(nq_{name}_ring.index({slot}), {address})"


def by_tma(name: str, coordinates: str, slot: str) -> str:
    return (
        f"nq_device.load_box(nq_{name}_source, {coordinates}, nq_ready,"
        f" nq_{name}_ring.index({slot}))"
    )
