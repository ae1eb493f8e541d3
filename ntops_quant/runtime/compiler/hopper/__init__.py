"""The Hopper back end: lowers a product loop to an explicit pipeline in Gluon."""

import ast
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from ninetoothed.torchifier import Torchifier

from ntops_quant.runtime.compiler.front import Program, parse
from ntops_quant.runtime.compiler.generate import execute
from ntops_quant.runtime.compiler.hopper import assembler, form, source
from ntops_quant.runtime.compiler.hopper.boxes import Box
from ntops_quant.runtime.compiler.hopper.form import ROWS
from ntops_quant.runtime.compiler.hopper.writer import Variant, slab
from ntops_quant.runtime.compiler.schedules import Pipeline
from ntops_quant.runtime.compiler.tma import fits_descriptor
from ntops_quant.runtime.fallbacks import require
from ntops_quant.runtime.target import Target

_OPERANDS = {torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16}
_RESULTS = {torch.bfloat16, torch.float16, torch.float32}
_SPARE_BYTES = 1024  # Of shared memory, for the barriers and the warps' arguments.


class Launch(NamedTuple):
    function: Any
    grid: tuple[int]
    arguments: list[Any]
    options: dict[str, Any]


class Kernel:
    """One pair under one schedule. It raises `DeclinedError` for what it cannot take."""

    def __init__(
        self, program: Program, schedule: Pipeline, target: Target, launch_dependents_early: bool
    ) -> None:
        self._form = form.of(program, schedule.groups, schedule.steps)
        self._schedule, self._target, self._early = schedule, target, launch_dependents_early
        self._built: dict[Variant, tuple[Any, list[str]]] = {}

    def prepare(self, arguments: Mapping[str, Any]) -> Launch:
        found, height, variant = self._form, self._form.loop.height, self._variant(arguments)

        if variant not in self._built:
            text, parameters = source.write(found, variant, assembler.tag(), self._early)
            self._built[variant] = execute(text)[found.program.name], parameters

        boxes = {
            f"right{i}": (box, found.loop.width, found.depth) for i, box in enumerate(found.rights)
        }

        for name, tile, *shape in (
            ("left", found.left, slab(variant.rows), found.depth),
            *((f"column{i}", tile, 1, slab(height)) for i, tile in enumerate(found.columns)),
            ("output", found.output, ROWS, variant.stored),
        ):
            if name in variant.by_tma:
                boxes[name] = tile.box, *shape  # type: ignore[assignment]

        count = _evaluate(str(math.prod(found.program.first.shape)), arguments)
        made = {f"nq_{name}_source": _descriptor(arguments, *box) for name, box in boxes.items()}
        made["nq_tiles"] = count
        function, parameters = self._built[variant]

        return Launch(
            function,
            (self._programs(count),),
            [made[name] if name in made else _evaluate(name, arguments) for name in parameters],
            {
                "num_warps": 4,
                "maxnreg": source.registers(variant)[0],
                "ptx_version": assembler.ptx_version(),
            },
        )

    def _programs(self, tiles: int) -> int:
        """Each of P programs takes every Pth tile."""
        most = self._target.processors * self._schedule.resident

        # Programs with equal shares end together. A last few alone could not keep the memory busy.
        if not self._form.filled:
            return -(-tiles // -(-tiles // most))

        # Of segments' tiles, the count is only a bound. Segments of like size repeat a pattern of
        # full and half-empty tiles. If its period divided P, each program would get one kind.
        while self._schedule.groups > 1 and math.gcd(most, 2 * 3 * 5) > 1:
            most -= 1

        return min(tiles, most)

    def _variant(self, arguments: Mapping[str, Any]) -> Variant:
        found, schedule, rows = self._form, self._schedule, self._form.loop.height
        height, width = found.loop.height, found.loop.width
        left, output = arguments[found.left.name], arguments[found.output.name]
        rights = [arguments[box.name] for box in found.rights]

        require(
            all(operand.dtype in _OPERANDS for operand in (left, *rights))
            and all(left.dtype == x.dtype or left.itemsize == x.itemsize == 1 for x in rights),
            "operands that are all FP8, all bf16 or all fp16",
        )
        require(found.depth * left.itemsize == 128, "steps of 128 bytes, the width of its swizzle")
        require(
            (found.left.box.fits(left) if found.left.box else _can_copy(left))
            and all(box.fits(right) for box, right in zip(found.rights, rights, strict=True)),
            "operands whose rows are contiguous and start on 16-byte boundaries",
        )

        if found.rows and found.left.box and rows == ROWS:
            wanted = min(_evaluate(found.rows, arguments), rows)
            rows = 8 if wanted <= 8 else wanted + -wanted % 16

        columns = tuple(
            i for i, tile in enumerate(found.columns) if arguments[tile.name].dtype == torch.float32
        )
        moved = {"left": found.left, **{f"column{i}": found.columns[i] for i in columns}}
        moved |= {"output": found.output} if output.dtype in _RESULTS else {}
        by_tma = {
            name for name, tile in moved.items() if tile.box and tile.box.fits(arguments[tile.name])
        }

        # The result goes through shared memory too, if need be in halves.
        each = schedule.groups * ROWS * output.itemsize
        least = width // 2 if "output" in by_tma else min(width, 64) * (output.itemsize < 4)
        stage = schedule.steps * ((height + width * len(rights)) * 128 + height * 4 * len(columns))
        room = self._target.shared_bytes // schedule.resident - _SPARE_BYTES
        schedule = schedule._replace(stages=min(schedule.stages, (room - least * each) // stage))
        stored = width if least and width * each <= room - schedule.stages * stage else least
        require(schedule.stages > 0, "a stage that fits into shared memory")

        return Variant(schedule, left.itemsize, rows, columns, frozenset(by_tma), stored)


def _can_copy(tensor: torch.Tensor) -> bool:
    """Threads copy 16 bytes at a time, and Triton knows of a stride only whether 16 divides it."""
    return fits_descriptor(tensor) and not any(
        size % 16 for size in (tensor.shape[-1], *tensor.stride()[:-1])
    )


def _descriptor(arguments: Mapping[str, Any], box: Box, *shape: int) -> Any:
    # An older Triton lacks these.
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    tensor, rank = arguments[box.name], len(box.dims)
    row = shape[1] * tensor.itemsize
    swizzle = min(row, 128) if shape[0] >= 8 and row >= 32 else 0

    return TensorDescriptor(
        tensor,
        [tensor.size(dim) for dim in box.dims],
        [tensor.stride(dim) for dim in box.dims],
        [*[1] * (rank - 2), *shape],
        NVMMASharedLayout(swizzle, 8 * tensor.itemsize, rank=rank),
    )


def _evaluate(text: str, arguments: Mapping[str, Any]) -> Any:
    """Work out an expression in NineToothed's names for pointers, sizes and strides."""
    return eval(_compiled(text), {}, arguments)


@functools.cache
def _compiled(text: str) -> Any:
    return compile(ast.unparse(Torchifier().visit(parse(text))), "<size>", "eval")
