"""Writes the code with which a program has L2 fetch its first right operands, before it waits.

The program keeps none of the values, so the kernel that it waits for may still change them.
"""

from ntops_quant.runtime.compiler import tiles
from ntops_quant.runtime.compiler.front import substituted
from ntops_quant.runtime.compiler.hopper.writer import Writer
from ntops_quant.runtime.compiler.tiles import LANE, Part, Place


class Fetching(Writer):
    def lines(self) -> list[str]:
        program, schedule = self._form.program, self._variant.schedule

        if not (steps := min(schedule.prefetch_steps, self._loop.steps)):
            return []

        # The idle memory before a dense GEMM takes a hint, and loads would hold the warps up.
        # Segments' programs wait while another GEMM keeps it busy, and there only loads help.
        function, rest = ("touch", "") if self._form.filled else ("prefetch", ", cache='L2'")
        rights = (tiles.place(program, self._loop, term.right) for term in self._loop.terms)
        address = self._lowering("nq_lines").address
        calls = [
            f"nq_device.{function}({address(self._starts(right, steps), Part(0, steps))}{rest})"
            for right in rights
        ]

        return [
            "nq_lines: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [1, 4], [0, 1])",
            *self._indices("gl.program_id(0)"),
            *self._if_filled(0, calls),
        ]

    def _starts(self, right: Place, steps: int) -> Place:
        """A step reads 128 bytes, a cache line, of each column. Return where those lines start."""
        moved = {self._loop.counter: f"{LANE}0", f"{LANE}0": "0"}
        offsets, conditions = (
            [substituted(text, moved) for text in texts]
            for texts in (right.offsets, right.conditions)
        )

        return Place(right.tensor, (steps, right.shape[1]), offsets, conditions)
