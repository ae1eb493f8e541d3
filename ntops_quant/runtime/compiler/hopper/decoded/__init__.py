"""The pipeline of a product loop whose right operand is decoded from packed words.

The loading warps bring each step's words and left operand into a ring of stages. All the other
warps share out the tile's columns, decode their own, and multiply them by all of its rows.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ntops_quant.runtime.compiler import tiles
from ntops_quant.runtime.compiler.front import Program
from ntops_quant.runtime.compiler.hopper import assembler, launching, source
from ntops_quant.runtime.compiler.hopper.decoded import form, loading, multiplying
from ntops_quant.runtime.compiler.hopper.writer import each_tile, first_of_run
from ntops_quant.runtime.compiler.schedules import Pipeline
from ntops_quant.runtime.compiler.tma import can_copy
from ntops_quant.runtime.fallbacks import require
from ntops_quant.runtime.target import Target

_CONVERSION_BYTES = 4096  # For each warpgroup: what Gluon takes to move values between threads.


class Kernel:
    """One pair under one schedule. It raises `DeclinedError` for what it cannot take."""

    def __init__(
        self, program: Program, schedule: Pipeline, target: Target, launch_dependents_early: bool
    ) -> None:
        self._form = form.of(program, schedule)
        self._schedule, self._target, self._early = schedule, target, launch_dependents_early
        self._built: dict[tuple[int, int], launching.Built] = {}

    def prepare(self, arguments: Mapping[str, Any]) -> launching.Launch:
        found, schedule = self._form, self._schedule
        left, output = (arguments[x.tensor.source.name] for x in (found.left, found.output))
        depth, words = found.left.shape[1], [arguments[box.name] for _, box in found.words]
        require(
            left.itemsize <= 2 and depth * left.itemsize % 128 == 0,
            "a left operand of 8 or 16 bits, in steps of a multiple of 128 bytes",
        )
        require(
            can_copy(left)
            and all(x.dtype == torch.int32 and not x.data_ptr() % 16 for x in words)
            and all(arguments[x.tensor.source.name].itemsize == 4 for x in found.columns),
            "rows that are contiguous and start on 16-byte boundaries, and 32-bit words and scales",
        )

        if (sizes := (left.itemsize, output.itemsize)) not in self._built:
            self._built[sizes] = launching.built(found.program, *self._write(*sizes))

        made = {
            f"nq_words{i}_source": launching.descriptor(arguments, box, 1, *where.shape, swizzle=0)
            for i, (where, box) in enumerate(found.words)
        }

        if box := found.box:
            for i, (_, rows) in enumerate(found.slabs):
                made[f"nq_left{i}_source"] = launching.descriptor(arguments, box, rows, depth)

        count = launching.tile_count(found.program, arguments) // schedule.run
        programs = (
            min(count, self._target.processors * schedule.resident)
            if schedule.persistent
            else count
        )
        warps, registers = 4 * schedule.groups, self._registers()[0]

        return launching.launch(
            self._built[sizes], arguments, made, count, programs, warps, registers
        )

    def _write(self, itemsize: int, result_itemsize: int) -> tuple[str, list[str]]:
        found, schedule = self._form, self._schedule
        result = found.slabs[0].size, found.output.shape[1]
        room = launching.room(schedule, self._target) - math.prod(result) * result_itemsize
        room -= _CONVERSION_BYTES * schedule.groups
        stages = min(schedule.stages, room // found.stage_bytes(itemsize))
        require(stages > 1, "two stages that fit into shared memory")

        # With a whole number of tiles' steps in the stages, a run keeps its left operand there.
        if schedule.run > 1 and stages > found.loop.steps:
            stages -= stages % found.loop.steps

        schedule = schedule._replace(stages=stages)

        def copies(name: str, where: tiles.Place, *shape: int) -> str:
            pointer = where.tensor.source.pointer_string()

            return f"nq_{name}_ring = nq_device.copies({pointer}, {list(shape)})"

        def boxes(name: str) -> str:
            return f"nq_{name}_ring = nq_device.ring(nq_{name}_source, {stages})"

        setup = [copies("result", found.output, 1, *result)]

        for i, (_, rows) in enumerate(found.slabs):
            shape, columns = (stages, rows, found.left.shape[1]), enumerate(found.columns)
            setup += [boxes(f"left{i}") if found.box else copies(f"left{i}", found.left, *shape)]
            setup += (copies(f"column{j}_{i}", where, stages, rows) for j, where in columns)

        for i, (where, _) in enumerate(found.words):
            flat = f"nq_device.as_vectors(nq_words{i}_ring, {stages}, {math.prod(where.shape)})"
            setup += [boxes(f"words{i}"), f"nq_words{i}_parts = {flat}"]

        setup += [
            f"nq_full_ring = nq_device.barriers({stages}, {1 + 128 * found.copies})",
            f"nq_empty_ring = nq_device.barriers({stages}, {4 * schedule.groups})",
        ]
        indices = first_of_run(found.program, "nq_tile", schedule)
        warps = 4 if found.copies else 1, *self._registers()[1:]
        bodies = {
            "multiply_0": multiplying.tile(found, schedule, itemsize, warps[1]),
            "load": loading.tile(found, schedule, itemsize),
        }
        roles = {name: each_tile(indices + body, hoisting=False) for name, body in bodies.items()}

        return source.module(found.program, roles, setup, warps, assembler.tag(), self._early)

    def _registers(self) -> tuple[int, int, int]:
        """Return the registers of an average thread, of one that multiplies, and of one that loads.

        A thread that copies holds a pointer for each of its rows.
        """
        groups, rows = self._schedule.groups, self._form.loop.height * (not self._form.box)
        mean = min(512 // ((groups + 1) * self._schedule.resident) // 8 * 8, 168)
        loads = 32 if rows <= 32 and mean < 128 else 40 if rows <= 128 else 56

        return mean, min((mean * (groups + 1) - loads) // groups // 8 * 8, 232), loads
