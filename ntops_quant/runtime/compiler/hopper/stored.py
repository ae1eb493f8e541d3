"""The pipeline of a product loop whose operands are multiplied as they are stored."""

from collections.abc import Mapping
from typing import Any

import torch

from ntops_quant.runtime.compiler.front import Program
from ntops_quant.runtime.compiler.hopper import assembler, form, launching, source
from ntops_quant.runtime.compiler.hopper.form import ROWS
from ntops_quant.runtime.compiler.hopper.writer import Variant, slab
from ntops_quant.runtime.compiler.schedules import Pipeline
from ntops_quant.runtime.compiler.tma import can_copy
from ntops_quant.runtime.fallbacks import require
from ntops_quant.runtime.target import Target

_OPERANDS = {torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16}
_RESULTS = {torch.bfloat16, torch.float16, torch.float32}


class Kernel:
    """One pair under one schedule. It raises `DeclinedError` for what it cannot take."""

    def __init__(
        self, program: Program, schedule: Pipeline, target: Target, launch_dependents_early: bool
    ) -> None:
        self._form = form.of(program, schedule)
        self._schedule, self._target, self._early = schedule, target, launch_dependents_early
        self._built: dict[Variant, launching.Built] = {}

    def prepare(self, arguments: Mapping[str, Any]) -> launching.Launch:
        found, height, variant = self._form, self._form.loop.height, self._variant(arguments)

        if variant not in self._built:
            written = source.write(found, variant, assembler.tag(), self._early)
            self._built[variant] = launching.built(found.program, *written)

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

        made = {
            f"nq_{name}_source": launching.descriptor(arguments, *boxes[name]) for name in boxes
        }
        count = launching.tile_count(found.program, arguments) // self._schedule.run
        programs = launching.programs(count, self._schedule, self._target, bool(found.filled))
        registers = source.registers(variant)[0]

        return launching.launch(
            self._built[variant], arguments, made, count, programs, 4, registers
        )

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
            (found.left.box.fits(left) if found.left.box else can_copy(left))
            and all(box.fits(right) for box, right in zip(found.rights, rights, strict=True)),
            "operands whose rows are contiguous and start on 16-byte boundaries",
        )

        if found.rows and found.left.box and rows == ROWS:
            wanted = min(launching.evaluate(found.rows, arguments), rows)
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
        room = launching.room(schedule, self._target)
        schedule = schedule._replace(stages=min(schedule.stages, (room - least * each) // stage))
        stored = width if least and width * each <= room - schedule.stages * stage else least
        require(schedule.stages > 0, "a stage that fits into shared memory")

        return Variant(schedule, left.itemsize, rows, columns, frozenset(by_tma), stored)
