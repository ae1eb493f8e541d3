"""Writes the code of the warps that fill the stages of the pipeline for decoded operands."""

import functools
import math

from ntops_quant.runtime.compiler.front import substituted
from ntops_quant.runtime.compiler.hopper.assembler import EVICT_FIRST
from ntops_quant.runtime.compiler.hopper.decoded.form import Form
from ntops_quant.runtime.compiler.hopper.loading import by_tma
from ntops_quant.runtime.compiler.hopper.writer import (
    each_of_run,
    each_stage,
    filling,
    indented,
    lowering,
)
from ntops_quant.runtime.compiler.schedules import Pipeline
from ntops_quant.runtime.compiler.tiles import Part


def tile(form: Form, schedule: Pipeline, itemsize: int) -> list[str]:
    """Each number of slabs that a tile's rows may reach has a loop of its own."""
    lines = [
        f"nq_rows: gl.constexpr = gl.BlockedLayout([1, {16 // itemsize}], [4, 8], [4, 1], [1, 0])",
        "nq_line: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])",
    ]

    for i, (first, size) in enumerate(form.slabs):
        fill = functools.partial(_fill, form, schedule, itemsize, form.slabs[: i + 1])
        stage = filling(fill, schedule, form.loop.steps)
        stage += ["async_copy.mbarrier_arrive(nq_ready, False)"] * form.copies
        step = substituted("\n".join(stage), {form.loop.counter: "nq_iteration"})
        loop = each_stage([step], form.loop.steps, schedule.stages)
        lines += [f"if ({form.filled} > {first}) & ({form.filled} <= {first + size}):"]
        lines += [indented(each_of_run(form.program, schedule.run, loop))]

    return lines


def _fill(
    form: Form, schedule: Pipeline, itemsize: int, slabs: list[Part], left: bool
) -> list[str]:
    """Start a stage's loads, with or without the `left` operand and the factor's columns."""
    slabs = slabs if left else []
    size = sum(math.prod(where.shape) * 4 for where, _ in form.words)
    size += sum(slab.size for slab in slabs) * form.left.shape[1] * itemsize * bool(form.box)
    lines = [f"mbarrier.expect(nq_ready, {size})"]

    for i, (_, box) in enumerate(form.words):
        lines += [f"nq_device.assembly({EVICT_FIRST!r})"] * schedule.evict_first
        lines += [by_tma(f"words{i}", box.coordinates(), "nq_stage")]

    for i, slab in enumerate(slabs):
        copied = {f"column{j}_{i}": (x, "nq_line", 1) for j, x in enumerate(form.columns)}

        if form.box:
            lines += [by_tma(f"left{i}", form.box.coordinates(slab.first), "nq_stage")]
        else:
            copied[f"left{i}"] = form.left, "nq_rows", 2

        for name, (where, layout, rank) in copied.items():
            address = lowering(form.program, form.loop, layout, rank).address(where, slab)
            lines += [f"nq_device.copy(nq_{name}_ring.index(nq_stage), {address})"]

    return lines
