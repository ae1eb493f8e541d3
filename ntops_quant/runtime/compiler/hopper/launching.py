"""Turns a pipeline's source and a call's tensors into a launch."""

import ast
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ninetoothed.torchifier import Torchifier

from ntops_quant.runtime.compiler.front import Program, parse
from ntops_quant.runtime.compiler.generate import execute
from ntops_quant.runtime.compiler.hopper import assembler
from ntops_quant.runtime.compiler.hopper.boxes import Box
from ntops_quant.runtime.compiler.schedules import Pipeline
from ntops_quant.runtime.target import Target

Built = tuple[Any, list[str]]  # A kernel, and the names of its parameters.

_SPARE_BYTES = 1024  # Of shared memory, for the barriers and the warps' arguments.


class Launch(NamedTuple):
    function: Any
    grid: tuple[int]
    arguments: list[Any]
    options: dict[str, Any]


def built(program: Program, text: str, parameters: list[str]) -> Built:
    return execute(text)[program.name], parameters


def launch(
    kernel: Built,
    arguments: Mapping[str, Any],
    descriptors: Mapping[str, Any],
    tiles: int,
    grid: int,
    warps: int,
    registers: int,
) -> Launch:
    function, parameters = kernel
    made = {**descriptors, "nq_tiles": tiles}
    values = [made[name] if name in made else evaluate(name, arguments) for name in parameters]
    options = {"num_warps": warps, "maxnreg": registers, "ptx_version": assembler.ptx_version()}

    return Launch(function, (grid,), values, options)


def room(schedule: Pipeline, target: Target) -> int:
    """Return the bytes of shared memory that one program's tiles may take."""
    return target.shared_bytes // schedule.resident - _SPARE_BYTES


def tile_count(program: Program, arguments: Mapping[str, Any]) -> int:
    return evaluate(str(math.prod(program.first.shape)), arguments)


def programs(tiles: int, schedule: Pipeline, target: Target, segments: bool) -> int:
    """Each of P programs takes every Pth tile."""
    most = target.processors * schedule.resident

    # Programs with equal shares end together. A last few alone could not keep the memory busy.
    if not segments:
        return -(-tiles // -(-tiles // most))

    # Of segments' tiles, the count is only a bound. Segments of like size repeat a pattern of
    # full and half-empty tiles. If its period divided P, each program would get one kind.
    while schedule.groups > 1 and math.gcd(most, 2 * 3 * 5) > 1:
        most -= 1

    return min(tiles, most)


def descriptor(arguments: Mapping[str, Any], box: Box, *shape: int, swizzle: int = 128) -> Any:
    # An older Triton lacks these.
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    tensor = arguments[box.name]
    sizes, strides = ([of(dim) for dim in box.dims] for of in (tensor.size, tensor.stride))
    block, row = [*[1] * (len(sizes) - len(shape)), *shape], shape[-1] * tensor.itemsize
    swizzle = min(row, swizzle) if shape[-2] >= 8 and row >= 32 else 0

    if run := box.run:
        sizes[-1:], block[-1:] = (sizes[-1] // run, run), (shape[-1] // run, run)
        strides[-1:] = run, 1

    layout = NVMMASharedLayout(swizzle, 8 * tensor.itemsize, rank=len(block))

    return TensorDescriptor(tensor, sizes, strides, block, layout)


def evaluate(text: str, arguments: Mapping[str, Any]) -> Any:
    """Work out an expression in NineToothed's names for pointers, sizes and strides."""
    return eval(_compiled(text), {}, arguments)


@functools.cache
def _compiled(text: str) -> Any:
    return compile(ast.unparse(Torchifier().visit(parse(text))), "<size>", "eval")
