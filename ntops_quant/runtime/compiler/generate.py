"""Turns a program into Triton source, with NineToothed's code generator.

This stands in for `ninetoothed.make`, which needs a GPU driver, computes offsets in 32 bits,
and trusts half-written files in its cache. The source stays in memory; Triton caches the rest.
"""

import ast
import copy
import hashlib
import linecache
import math
import sys
from collections.abc import Sequence
from typing import Any

import triton
from ninetoothed import Symbol, Tensor, generation
from ninetoothed.language import attribute, call

from ntops_quant.language.indices import ONCE
from ntops_quant.runtime.compiler.front import Program, names
from ntops_quant.runtime.compiler.hoist import hoist
from ntops_quant.runtime.compiler.masks import simplify_masks
from ntops_quant.runtime.target import Target

# A dependent launch may start while the last kernel drains, so each program first waits for it.
_WAIT = "triton.language.extra.cuda.gdc_wait()"
_LAUNCH = "triton.language.extra.cuda.gdc_launch_dependents()"


def prologue(target: Target, launch_dependents_early: bool) -> str:
    """Return what a kernel does before its application."""
    return "\n".join([_WAIT, _LAUNCH][: 1 + launch_dependents_early]) * target.dependent_launch


def generate(
    program: Program, warps: int, stages: int, first: str, lowered: str | None = None
) -> str:
    """Return a module that defines the Triton kernel and its caller `launch_<name>`.

    The kernel runs the statements `first`, then the program's body or, in its place, a `lowered`
    one whose tiles are already loads and stores.
    """
    tree = ast.parse(f"{program.imports}\ndef {program.name}(): pass")
    body = ast.parse(lowered or program.body).body
    tree.body[-1].body = hoist(body) if lowered else body  # type: ignore[attr-defined]
    generator = Generator(program)
    generator.prologue = first
    generator._num_warps, generator._num_stages = warps, stages

    if lowered:
        generator._context = {}

    for step in (generator, generation.Tritonizer(), generation._BinOpSimplifier()):
        step.visit(tree)

    # NineToothed has two spellings of a whole slice, and Triton takes neither.
    text = ast.unparse(ast.fix_missing_locations(tree)) + "\n"

    return text.replace("None:None:None", ":").replace("slice(None, None, None)", ":")


def execute(source: str) -> dict[str, Any]:
    """Return the globals of a generated module."""
    # Triton reads a function's source back through `linecache`.
    filename = f"<ntops_quant {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)

    # Applications reach device functions by their full dotted names.
    module = {name: sys.modules[name] for name in names(ast.parse(source)) & sys.modules.keys()}
    module |= {"__name__": "ntops_quant.generated", "jit": triton.jit}  # type: ignore[dict-item]
    exec(compile(source, filename, "exec"), module)

    return module


class Generator(generation.CodeGenerator):
    def __init__(self, program: Program) -> None:
        # The base class only reads the driver's limits here, for the tuning that we turn off.
        ast.NodeTransformer.__init__(self)
        self._context, self._args = program.tensors, [*program.tensors.values(), *program.tables]
        self._caller, self.launch_func_name = "torch", f"launch_{program.name}"
        self._invariants: dict[Symbol, Symbol] = {}
        self.prologue = ""

    def _generate_autotune(self, params: list[str], meta: list[str]) -> None:
        return None

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        node = super().visit_FunctionDef(node)
        node.body = hoist(list(map(_unshared, node.body)))
        simplify_masks(node)
        node.body[:0] = ast.parse(self.prologue).body

        # Triton would compile anew for a token count of 1, a multiple of 16, and any other.
        scalars = {tensor.source.name for tensor in self._args if tensor.ndim == 0}
        counts = [
            parameter.arg
            for parameter in node.args.args
            if parameter.annotation is None
            and (parameter.arg in scalars or Tensor.size_pattern().fullmatch(parameter.arg))
        ]
        node.decorator_list = [Symbol(f"jit(do_not_specialize={counts})").node]

        return node

    def _generate_load(self, tensor: Tensor, indices: Sequence[ast.expr] = ()) -> ast.expr:
        tile = super()._generate_load(tensor, indices)

        return decode(tensor, ast.unparse(tile)).node if hasattr(tensor.source, "decode") else tile

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Find a tile's origin, `min(tile.offsets(axis))`, without a reduction across warps."""
        match node:
            case ast.Call(ast.Attribute(attr="min"), [ast.Call(ast.Attribute(attr="offsets"))], []):
                return _FirstLane().visit(copy.deepcopy(self.visit(node.args[0])))

        return super().visit_Call(node)

    @staticmethod
    def _generate_overall_offsets_and_mask(
        tensor: Tensor, indices: Sequence[Symbol]
    ) -> tuple[Symbol, Symbol]:
        offsets, mask = Generator._generate_offsets_and_mask(tensor, list(indices))
        overall = distance(tensor.source, offsets)
        tensor._last_generated_offsets = offsets
        tensor._last_generated_overall_offsets = overall

        return overall, mask


class _FirstLane(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        return (
            node.args[0] if ast.unparse(node.func).endswith("arange") else self.generic_visit(node)
        )


def _unshared(statement: ast.stmt) -> ast.stmt:
    """NineToothed's expressions share their nodes, which `hoist` would change for all."""
    if ONCE not in names(statement):
        return statement

    return ast.parse(ast.unparse(ast.fix_missing_locations(statement))).body[0]


def decode(tensor: Tensor, tile: str) -> Symbol:
    """Apply the function that `tensor` was declared `decoded` with, if any."""
    return getattr(tensor.source, "decode", Symbol)(tile)


def distance(source: Tensor, offsets: Sequence[Symbol]) -> Symbol:
    """Widen each index to 64 bits where it meets its stride; masks stay in 32."""
    return sum(
        call("cast", offset, attribute("int64")) * _stride(source, dim)
        for dim, offset in enumerate(offsets)
    )


def _stride(source: Tensor, dim: int) -> Symbol:
    if getattr(source, "is_contiguous", False):
        return Symbol(math.prod(source.shape[dim + 1 :]))

    return Symbol(source.stride_string(dim))
