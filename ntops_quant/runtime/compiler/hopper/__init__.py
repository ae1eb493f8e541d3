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
from ntops_quant.runtime.compiler.hopper.form import ROWS, Form
from ntops_quant.runtime.compiler.hopper.source import Variant, slab
from ntops_quant.runtime.compiler.schedules import Pipeline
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
    """One pair under one schedule."""

    def __init__(self, found: Form, schedule: Pipeline, target: Target, leads: bool) -> None:
        self._form, self._schedule, self._target = found, schedule, target
        self._leads = leads
        self._built: dict[Variant, tuple[Any, list[str]]] = {}

    @staticmethod
    def of(program: Program, schedule: Pipeline, target: Target, leads: bool) -> "Kernel | None":
        """Return None for a pair or a Triton that this back end cannot take."""
        serves = target.tma and target.ptx
        found = form.of(program, schedule.groups, schedule.steps) if serves else None

        return Kernel(found, schedule, target, leads) if found else None

    def prepare(self, arguments: Mapping[str, Any]) -> Launch | None:
        """Return None for tensors that this back end cannot take."""
        if (variant := self._variant(arguments)) is None:
            return None

        found, height = self._form, self._form.loop.height

        if variant not in self._built:
            text, parameters = source.write(found, variant, assembler.tag(), self._leads)
            self._built[variant] = execute(text)[found.program.name], parameters

        boxes = {
            "left": (found.left, slab(variant.rows), found.depth),
            "right": (found.right, found.loop.width, found.depth),
            **{f"column{i}": (found.columns[i][1], 1, slab(height)) for i in variant.columns},
        }

        if found.output and variant.stored:
            boxes["output"] = found.output, ROWS, variant.stored

        count = _evaluate(str(math.prod(found.program.first.shape)), arguments)
        made = {f"nq_{name}_source": _descriptor(arguments, *box) for name, box in boxes.items()}
        made["nq_tiles"] = count
        function, parameters = self._built[variant]

        # Programs with equal shares end together. A last few alone could not keep the memory busy.
        waves = -(-count // self._target.processors)

        return Launch(
            function,
            (-(-count // waves),),
            [made[name] if name in made else _evaluate(name, arguments) for name in parameters],
            {"num_warps": 4, "maxnreg": source.REGISTERS[self._schedule.groups][0]},
        )

    def _variant(self, arguments: Mapping[str, Any]) -> Variant | None:
        found, schedule, rows = self._form, self._schedule, self._form.loop.height
        left, right = arguments[found.left.name], arguments[found.right.name]

        # A row of a step must be as wide as the swizzle of shared memory.
        if not (
            {left.dtype, right.dtype} <= _OPERANDS
            and (left.dtype == right.dtype or left.itemsize == right.itemsize == 1)
            and found.depth * left.itemsize == 128
            and found.left.fits(left)
            and found.right.fits(right)
        ):
            return None

        if found.rows and rows == ROWS and (wanted := _evaluate(found.rows, arguments)) < rows:
            rows = 8 if wanted <= 8 else wanted + -wanted % 16

        columns = tuple(
            i
            for i, (_, box) in enumerate(found.columns)
            if arguments[box.name].dtype == torch.float32 and box.fits(arguments[box.name])
        )
        height, width = found.loop.height, found.loop.width
        stage = schedule.steps * ((height + width) * 128 + height * 4 * len(columns))
        room = self._target.shared_bytes - _SPARE_BYTES
        schedule = schedule._replace(stages=min(schedule.stages, room // stage))
        room -= schedule.stages * stage
        stored = 0

        if found.output and found.output.fits(output := arguments[found.output.name]):
            each = schedule.groups * ROWS * output.itemsize
            widths = (width, width // 2) if output.dtype in _RESULTS else ()
            stored = next((size for size in widths if size * each <= room), 0)

        return Variant(schedule, left.itemsize, rows, columns, stored) if schedule.stages else None


def _descriptor(arguments: Mapping[str, Any], box: Box, *shape: int) -> Any:
    # An older Triton lacks these.
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    tensor = arguments[box.name]
    row = shape[1] * tensor.itemsize
    swizzle = min(row, 128) if shape[0] >= 8 and row >= 32 else 0

    return TensorDescriptor(
        tensor,
        [tensor.size(dim) for dim in box.dims],
        [tensor.stride(dim) for dim in box.dims],
        list(shape),
        NVMMASharedLayout(swizzle, 8 * tensor.itemsize, rank=2),
    )


def _evaluate(text: str, arguments: Mapping[str, Any]) -> Any:
    """Work out an expression in NineToothed's names for pointers, sizes and strides."""
    return eval(_compiled(text), {}, arguments)


@functools.cache
def _compiled(text: str) -> Any:
    return compile(ast.unparse(Torchifier().visit(parse(text))), "<size>", "eval")
