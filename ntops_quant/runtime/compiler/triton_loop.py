"""The Triton back end's schedule for a product loop. It runs on any chip and in the interpreter."""

import ast
import textwrap
from collections.abc import Callable
from typing import Any

from ntops_quant.language.indices import ONCE
from ntops_quant.runtime.compat import TRITON
from ntops_quant.runtime.compiler import device, product_loop, tiles
from ntops_quant.runtime.compiler.front import NTL, Program, called, names, parse, substituted
from ntops_quant.runtime.compiler.product_loop import ProductLoop, tile_read, transposed
from ntops_quant.runtime.compiler.schedules import Loop
from ntops_quant.runtime.compiler.tiles import Part, Place
from ntops_quant.runtime.fallbacks import DeclinedError
from ntops_quant.runtime.target import Target

_DEVICE = device.__name__
_COUNT = "ninetoothed_count"


def lower(program: Program, schedule: Loop, stages: int, target: Target) -> str | None:
    """Return the kernel's body, or None if the application is no product loop."""
    try:
        loop = product_loop.find(program)
    except DeclinedError:
        return None

    if not _reads_only_tiles(program) or not tiles.fits_one_grid(program):
        return None

    writer = _Writer(program, loop, schedule, stages, target)
    lines = tiles.indices(program, f"{NTL}.program_id(0)", schedule.band)

    if (count := tiles.filled(program, loop)) is None:
        in_parts = loop.height & loop.height - 1 and product_loop.is_rowwise(loop, program)
        parts: Any = tiles.cut(Part(0, loop.height), loop.height) if in_parts else [None]

        return "\n".join(lines + writer.tile(parts))

    lines += [f"{_COUNT} = {_DEVICE}.warp_uniform({count}, {target.ptx})"]

    if not product_loop.is_rowwise(loop, program):
        body = textwrap.indent("\n".join(writer.tile([None])), "    ")

        return "\n".join([*lines, f"if {_COUNT} > 0:", body])

    for height, test in tiles.versions(_COUNT, loop.height, schedule.heights).items():
        body = "\n".join(writer.tile(tiles.cut(Part(0, height), height)))
        lines += [test, textwrap.indent(body, "    ")]

    return "\n".join(lines)


class _Writer:
    def __init__(
        self, program: Program, loop: ProductLoop, schedule: Loop, stages: int, target: Target
    ) -> None:
        self._program, self._loop, self._schedule = program, loop, schedule
        self._stages, self._target = stages, target
        self._tiles = tiles.Lowering(program, loop, lambda _, size: f"{NTL}.arange(0, {size})")

        # The operand that the tensor core takes as its left one stays in registers if computed.
        self._in_registers = any(
            term.factor is None
            and not self._is_plain_load(term.right if schedule.swap else loop.left)
            for term in loop.terms
        )

    def tile(self, parts: list[Part] | list[None]) -> list[str]:
        """Spell the whole application. The parts share each step's right operands."""
        loop, swap = self._loop, self._schedule.swap
        sizes = [part.size if part else loop.height for part in parts]
        early: dict[str, None] = {}
        ahead: dict[str, str] = {}

        # Low tiles hide the epilogue's loads behind the loop. Tall ones lack registers.
        def read(where: Place) -> str:
            row = sizes[0] < 128 and parts[0] and _is_row_of_grid(where)

            # A column may be gathered, and its two loads in turn are much of a short loop's time.
            column = self._schedule.early and where.shape == (loop.height, 1) and loop.steps <= 12

            if not (row or column):
                return self._tiles.read(where)

            early[loaded := f"{ONCE}({self._tiles.load(where)})"] = None

            return self._tiles.widened(where, loaded)

        def loads(at: str) -> list[str]:
            return [
                f"{x}_next = {substituted(load, {loop.counter: at})}" for load, x in ahead.items()
            ]

        zeros, epilogue = [], []

        for i, (size, part) in enumerate(zip(sizes, parts, strict=True)):
            shape = (loop.width, size) if swap else (size, loop.width)

            for total, _, _ in loop.terms:
                zeros += [f"{total}_{i} = {NTL}.zeros({shape}, {NTL}.float32)"]
                epilogue += [
                    f"{total} = " + (f"{NTL}.trans({total}_{i})" if swap else f"{total}_{i}")
                ]

            epilogue += (self._tiles.lower(statement, part, read) for statement in loop.epilogue)

        step = self._step(parts, ahead)
        moves = [f"{name} = {name}_next" for name in ahead.values()]
        later = loads(f"{NTL}.minimum({loop.counter} + 1, {loop.steps - 1})")

        # On Hopper, a fence before the product waits for all loads in flight. The product of a tall
        # tile lasts as long as a load, so there the next ones are issued behind the fence.
        step = [*moves, *step, *later] if loop.height >= 256 else [*moves, *later, *step]

        # Naming the stages here makes Triton prefetch the factors' tiles along with the operands.
        stages = f", num_stages={self._stages}" * any(term.factor for term in loop.terms)

        return [
            *(f"_ = {text}" for text in early),
            *loads(f"{NTL}.full((), 0, {NTL}.int32)"),
            *zeros,
            f"for {loop.counter} in {NTL}.range({loop.steps}{stages}):",
            *(f"    {line}" for line in step),
            *epilogue,
        ]

    def _step(self, parts: list[Part] | list[None], ahead: dict[str, str]) -> list[str]:
        """`ahead` collects the loads that are to run a step early, with their results' names."""
        loop, swap, ptx = self._loop, self._schedule.swap, self._target.ptx

        def early(where: Place) -> str:
            load = self._tiles.load(where)

            if self._schedule.ahead and loop.counter in names(parse(load)):
                load = ahead.setdefault(load, f"ninetoothed_ahead_{len(ahead)}")

                # Before Triton 3.3, a load's layout passes through a reshape, but not a new axis.
                if not self._target.free_joins and _is_plain_row(where):
                    return f"{NTL}.reshape({load}, ({'1, ' * (len(where.shape) - 1)}{load}.numel))"

            return self._tiles.widened(where, load)

        lines = [f"{_DEVICE}.begin_step()"] * (
            self._in_registers and ptx and self._schedule.overlap
        )
        lines += (self._tiles.lower(statement, None, early) for statement in loop.step)

        for i, part in enumerate(parts):
            left = f"ninetoothed_left_{i}"
            lines += [f"{left} = {self._operand(loop.left, part, early)}"]

            for j, term in enumerate(loop.terms):
                right, total = f"ninetoothed_right_{j}", f"{term.total}_{i}"

                if i == 0:
                    node = transposed(term.right) if swap else term.right
                    lines += [f"{right} = {self._operand(node, None, early)}"]

                operands = f"{right}, {NTL}.trans({left})" if swap else f"{left}, {right}"
                lines += [f"{total} = {self._added(total, operands, term.factor, part)}"]

        return lines

    def _added(self, total: str, operands: str, scale: ast.expr | None, part: Part | None) -> str:
        if scale is not None:
            factor = self._tiles.lower(scale, part, self._as_vector)

            if self._schedule.swap:
                factor = ast.unparse(_swapped(parse(factor)))

            operands += f", {_DEVICE}.zeros_from({total})" * (TRITON < (3, 2))

            return f"{NTL}.fma({NTL}.dot({operands}), {factor}, {total})"

        product = f"{NTL}.dot({operands}, {total})"

        # See `device.py` for the race that these prevent.
        if not self._in_registers or TRITON < (3, 2) or self._target.warp_size != 32:
            return product

        if not self._target.ptx:
            return f"{NTL}.fma({NTL}.dot({operands}), 1.0, {total})"

        return product if self._schedule.overlap else f"{_DEVICE}.awaited({product})"

    def _as_vector(self, where: Place) -> str:
        """Triton prefetches no scalar, so a tile of one element is loaded as a vector."""
        if max(where.shape) > 1:
            return self._tiles.read(where)

        offsets = [f"{where.offsets[0]} + {NTL}.full((1,), 0, {NTL}.int32)", *where.offsets[1:]]

        return self._tiles.read(where._replace(offsets=offsets)) + "[:, None]"

    def _operand(self, node: ast.expr, part: Part | None, early: Callable[[Place], str]) -> str:
        """An operand is loaded as it is stored, and the tensor core transposes it."""
        read = None if self._is_plain_load(node) else early

        if called(node) == f"{NTL}.trans":
            return f"{NTL}.trans({self._tiles.lower(transposed(node), part, read)})"

        return self._tiles.lower(node, part, read)

    def _is_plain_load(self, node: ast.expr) -> bool:
        read = tile_read(node, self._program)

        return read is not None and not hasattr(self._program.tensors[read[0]].source, "decode")


def _swapped(factor: ast.expr) -> ast.expr:
    """Transpose a lowered factor. A vector is just spread along the other axis."""
    match factor:
        case ast.BinOp(left, operator, right):
            return ast.BinOp(_swapped(left), operator, _swapped(right))
        case ast.Subscript(vector, ast.Tuple([first, second])):
            return ast.Subscript(vector, ast.Tuple([second, first], ast.Load()), ast.Load())
        case ast.Constant():
            return factor

    return parse(f"{_DEVICE}.transposed({ast.unparse(factor)})")


def _is_row_of_grid(where: Place) -> bool:
    """Say whether a tile is one row, which the program's place in the grid alone selects."""
    return where.shape[0] == 1 and where.tensor.dtype is where.tensor.innermost()


def _is_plain_row(where: Place) -> bool:
    *others, last = where.shape

    return set(others) == {1} and last > 1 and not hasattr(where.tensor.source, "decode")


def _reads_only_tiles(program: Program) -> bool:
    """A schedule renumbers the programs, which an application must not be able to notice."""
    attributes = (n for n in ast.walk(ast.parse(program.body)) if isinstance(n, ast.Attribute))

    return not {n.attr for n in attributes} & {"program_id", "offsets", "source"}
