"""The Triton back end's schedule for a product loop. It runs on any chip and in the interpreter."""

import ast
import textwrap
from collections.abc import Callable

from ntops_quant.language.indices import FILLED, ONCE
from ntops_quant.runtime.compat import TRITON
from ntops_quant.runtime.compiler import device, product_loop, tiles
from ntops_quant.runtime.compiler.front import NTL, Program, called, names, parse
from ntops_quant.runtime.compiler.product_loop import ProductLoop, tile_read, transposed
from ntops_quant.runtime.compiler.schedules import Loop
from ntops_quant.runtime.compiler.tiles import Part, Place
from ntops_quant.runtime.target import Target

_DEVICE = device.__name__
_COUNT, _RIGHT = "ninetoothed_count", "ninetoothed_right"


def lower(program: Program, schedule: Loop, stages: int, target: Target) -> str | None:
    """Return the kernel's body, or None if the application is no product loop."""
    loop = product_loop.find(program)

    if loop is None or not tiles.fits_one_grid(program) or not _reads_only_tiles(program):
        return None

    writer = _Writer(program, loop, schedule, stages, target)
    lines = tiles.indices(program, f"{NTL}.program_id(0)", schedule.band)
    count = _filled(program, loop)

    if count is None or not product_loop.is_rowwise(loop, program):
        return "\n".join(lines + writer.tile([None]))

    lines += [f"{_COUNT} = {_DEVICE}.warp_uniform({count}, {target.ptx})"]
    heights = sorted({loop.height, *(h for h in schedule.heights if h < loop.height)})

    for below, height in zip([0, *heights], heights, strict=False):
        body = "\n".join(writer.tile(_parts(height)))
        lines += [f"if ({_COUNT} <= {height}) & ({_COUNT} > {below}):"]
        lines += [textwrap.indent(body, "    ")]

    return "\n".join(lines)


class _Writer:
    def __init__(
        self, program: Program, loop: ProductLoop, schedule: Loop, stages: int, target: Target
    ) -> None:
        self._program, self._loop, self._schedule = program, loop, schedule
        self._stages, self._target = stages, target
        self._tiles = tiles.Lowering(program, loop, lambda _, size: f"{NTL}.arange(0, {size})")

        # The operand that the tensor core takes as its left one stays in registers if computed.
        first = loop.right if schedule.swap else loop.left
        self._in_registers = loop.factor is None and not self._is_plain_load(first)

    def tile(self, parts: list[Part] | list[None]) -> list[str]:
        """Spell the whole application. The parts share each step's right operand."""
        loop, swap = self._loop, self._schedule.swap
        totals = [f"{loop.total}_{i}" for i in range(len(parts))]
        sizes = [part.size if part else loop.height for part in parts]
        early: dict[str, None] = {}

        # Low tiles hide the wait for the epilogue's loads behind the loop. Tall ones lack registers.
        def read(where: Place) -> str:
            if sizes[0] >= 128 or not parts[0] or not _is_row_of_grid(where):
                return self._tiles.read(where)

            early[loaded := f"{ONCE}({self._tiles.load(where)})"] = None

            return self._tiles.widened(where, loaded)

        epilogue = []

        for total, part in zip(totals, parts, strict=True):
            epilogue += [f"{loop.total} = " + (f"{NTL}.trans({total})" if swap else total)]
            epilogue += (self._tiles.lower(statement, part, read) for statement in loop.epilogue)

        shapes = [(loop.width, size) if swap else (size, loop.width) for size in sizes]

        # Naming the stages here makes Triton prefetch the factor's tiles along with the operands.
        stages = f", num_stages={self._stages}" * (loop.factor is not None)

        ahead: dict[str, str] = {}
        step = self._step(totals, parts, ahead)

        def loads(at: str) -> list[str]:
            counter = {loop.counter: at}

            return [f"{name}_next = {tiles.substituted(x, counter)}" for x, name in ahead.items()]

        step[:0] = (
            *(f"{name} = {name}_next" for name in ahead.values()),
            *loads(f"{NTL}.minimum({loop.counter} + 1, {loop.steps - 1})"),
        )

        return [
            *(f"_ = {text}" for text in early),
            *loads(f"{NTL}.full((), 0, {NTL}.int32)"),
            *(
                f"{t} = {NTL}.zeros({s}, {NTL}.float32)"
                for t, s in zip(totals, shapes, strict=True)
            ),
            f"for {loop.counter} in {NTL}.range({loop.steps}{stages}):",
            *(f"    {line}" for line in step),
            *epilogue,
        ]

    def _step(
        self, totals: list[str], parts: list[Part] | list[None], ahead: dict[str, str]
    ) -> list[str]:
        """`ahead` collects the loads that are to run a step early, with their results' names."""
        loop, swap, ptx = self._loop, self._schedule.swap, self._target.ptx

        def early(where: Place) -> str:
            if not self._schedule.ahead or loop.counter not in names(
                parse(self._tiles.load(where))
            ):
                return self._tiles.read(where)

            name = ahead.setdefault(self._tiles.load(where), f"ninetoothed_ahead_{len(ahead)}")

            return self._tiles.widened(where, name)

        lines = [f"{_DEVICE}.begin_step()"] * (
            self._in_registers and ptx and self._schedule.overlap
        )
        lines += (self._tiles.lower(statement, None, early) for statement in loop.step)

        for i, (total, part) in enumerate(zip(totals, parts, strict=True)):
            left = f"ninetoothed_left_{i}"
            lines += [f"{left} = {self._operand(loop.left, part, early)}"]

            if i == 0:
                right = transposed(loop.right) if swap else loop.right
                lines += [f"{_RIGHT} = {self._operand(right, None, early)}"]

            operands = f"{_RIGHT}, {NTL}.trans({left})" if swap else f"{left}, {_RIGHT}"
            lines += [f"{total} = {self._added(total, operands, part)}"]

        return lines

    def _added(self, total: str, operands: str, part: Part | None) -> str:
        if self._loop.factor is not None:
            factor = self._tiles.lower(self._loop.factor, part, self._as_vector)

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


def _parts(height: int) -> list[Part]:
    """Cut `height` rows into powers of two, the largest first."""
    sizes = [1 << bit for bit in reversed(range(height.bit_length())) if height >> bit & 1]

    return [Part(sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def _filled(program: Program, loop: ProductLoop) -> str | None:
    """Return how many rows a program's result has, if its rows are a segment's."""
    offsets = tiles.place(program, loop, parse(next(iter(program.tensors)))).offsets
    calls = (node for text in offsets for node in ast.walk(parse(text)))

    return next((ast.unparse(node) for node in calls if called(node) == FILLED), None)


def _reads_only_tiles(program: Program) -> bool:
    """A schedule renumbers the programs, which an application must not be able to notice."""
    attributes = (n for n in ast.walk(ast.parse(program.body)) if isinstance(n, ast.Attribute))

    return not {n.attr for n in attributes} & {"program_id", "offsets", "source"}
