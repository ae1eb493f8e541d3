"""Writes a product loop as a Gluon pipeline.

The loading warps fill a ring of stages. Each of the other warpgroups waits for a stage, multiplies
its own rows by asynchronous `wgmma`, and hands the stage back. While one applies the factor,
another's product runs. Each program stays on its SM and takes one tile after another.
"""

import ast
import re
from collections.abc import Sequence

from ntops_quant.runtime.compiler.front import NTL, Program, names
from ntops_quant.runtime.compiler.hoist import hoist
from ntops_quant.runtime.compiler.hopper.fetching import Fetching
from ntops_quant.runtime.compiler.hopper.form import ROWS, Form
from ntops_quant.runtime.compiler.hopper.loading import Loading
from ntops_quant.runtime.compiler.hopper.multiplying import Multiplying
from ntops_quant.runtime.compiler.hopper.writer import Variant, indented, slab

_HEADER = """
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from ntops_quant.runtime.compiler.hopper import device as nq_device
"""
_PARAMETER = r"ninetoothed_\w+_(pointer|size_\d+|stride_\d+)|nq_tiles|nq_\w+_source"


def registers(variant: Variant) -> tuple[int, int, int]:
    """Return the registers of an average thread, of one that multiplies, and of one that loads."""
    one = (160, 240, 80) if variant.schedule.resident == 1 else (128, 216, 40)
    two = (168, 224, 56) if variant.copied else (168, 232, 40)

    return {1: one, 2: two, 3: (128, 160, 32)}[variant.schedule.groups]


def write(
    form: Form, variant: Variant, tag: str, launch_dependents_early: bool
) -> tuple[str, list[str]]:
    """Return a module with the kernel, and the names of the kernel's parameters."""
    groups = variant.schedule.groups
    roles = {f"multiply_{i}": Multiplying(form, variant, i).lines() for i in range(groups)}
    roles["load"] = Loading(form, variant).lines()
    warps = 4 if variant.copied else 1, *registers(variant)[1:]
    setup, early = _setup(form, variant), Fetching(form, variant).lines()

    return module(form.program, roles, setup, warps, tag, launch_dependents_early, early)


def module(
    program: Program,
    roles: dict[str, list[str]],
    setup: list[str],
    warps: tuple[int, ...],
    tag: str,
    launch_dependents_early: bool,
    before_the_wait: Sequence[str] = (),
) -> tuple[str, list[str]]:
    """The loading role is last. `warps` is their number, and each kind of thread's registers."""
    first = "griddepcontrol.wait;" + " griddepcontrol.launch_dependents;" * launch_dependents_early
    roles = {name: [f"nq_device.assembly({first!r})", *roles[name]] for name in roles}
    roles["multiply_0"][:0] = before_the_wait
    bodies = {name: hoist(ast.parse("\n".join(lines)).body) for name, lines in roles.items()}
    used = {name for body in bodies.values() for statement in body for name in names(statement)}
    scalars = {tensor.source.name for tensor in program.tensors.values() if not tensor.ndim}
    parameters = sorted(name for name in used if name in scalars or re.fullmatch(_PARAMETER, name))
    shared = sorted(name for name in used if re.fullmatch(r"nq_\w+_(ring|parts)", name))
    passed = ", ".join(parameters + shared)
    (loaders, multiplying, loading), others = warps, len(roles) - 2
    kernel = [
        *setup,
        "hopper.fence_async_shared()",
        f"nq_device.assembly('// {tag}')",
        f"gl.warp_specialize([{', '.join(f'(nq_{name}, ({passed}))' for name in bodies)}],"
        f" {[4] * others + [loaders]}, {[multiplying] * others + [loading]})",
    ]
    counts = [n for n in parameters if n in scalars or re.search(r"_size_\d+$|^nq_tiles$", n)]
    functions = [
        *(
            f"@gluon.jit\ndef nq_{name}({passed}):\n{indented(list(map(ast.unparse, body)))}\n"
            for name, body in bodies.items()
        ),
        f"@gluon.jit(do_not_specialize={counts})",
        f"def {program.name}({', '.join(parameters)}):\n{indented(kernel)}\n",
    ]
    text = "\n".join([_HEADER, program.imports, *functions])

    return text.replace(NTL, "triton.language"), parameters


def _setup(form: Form, variant: Variant) -> list[str]:
    """Allocate shared memory. The copies see it as a `ring`, and the warpgroups as `parts`."""
    groups, steps, stages = variant.schedule[:3]
    slots, height = stages * steps, form.loop.height
    parts = slots * height // ROWS

    def ring(name: str, pointer: str, count: int, shape: list[int]) -> str:
        if name in variant.by_tma:
            return f"nq_{name}_ring = nq_device.ring(nq_{name}_source, {count})"

        return f"nq_{name}_ring = nq_device.copies({pointer}, {[count, *shape]})"

    rows, pointer = slab(variant.rows), form.left.place.tensor.source.pointer_string()
    lines = [
        ring("left", pointer, slots * height // rows, [rows, form.depth]),
        f"nq_left_parts = nq_device.as_operands(nq_left_ring, {[parts, ROWS, form.depth]})",
        f"nq_full_ring = nq_device.barriers({stages}, {1 + 128 * bool(variant.copied)})",
        f"nq_empty_ring = nq_device.barriers({stages}, {4 * groups})",
    ]

    for i in range(len(form.rights)):
        shape = [slots, form.loop.width, form.depth]
        lines += [
            f"nq_right{i}_ring = nq_device.ring(nq_right{i}_source, {slots})",
            f"nq_right{i}_parts = nq_device.as_operands(nq_right{i}_ring, {shape})",
        ]

    for i in variant.columns:
        pointer = form.columns[i].place.tensor.source.pointer_string()
        lines += [
            ring(f"column{i}", pointer, slots * height // slab(height), [slab(height)]),
            f"nq_column{i}_parts = nq_device.as_vectors(nq_column{i}_ring, {parts}, {ROWS})",
        ]

    return lines + [ring("output", "", groups, [])] * ("output" in variant.by_tma)
