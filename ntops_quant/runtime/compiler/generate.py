"""Turns an arrangement/application pair into Triton source.

This stands in for `ninetoothed.make`, which needs a GPU driver, computes offsets in 32 bits,
and trusts half-written files in its cache. Like `make`, it serves one thread at a time.
"""

import ast
import copy
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

from ninetoothed import Symbol, Tensor, generation
from ninetoothed.language import attribute, call

from ntops_quant.runtime.compiler.masks import simplify_masks

# A dependent launch may start while the last kernel drains, so each program first waits for it.
_DEPENDENT_LAUNCH = "triton.language.extra.cuda.gdc_wait()"


def generate(
    name: str,
    arrangement: Callable[..., Sequence[Tensor]],
    application: Callable[..., Any],
    tensors: Sequence[Tensor],
    warps: int,
    stages: int,
    dependent_launch: bool,
) -> str:
    """Return a module that defines the Triton kernel `name` and its caller `launch_<name>`."""
    parameters = inspect.signature(application).parameters
    generator = _Generator(_DEPENDENT_LAUNCH if dependent_launch else "")

    # The source stays in memory, so no file can be stale. Triton caches the machine code.
    with mock.patch.object(generation, "cache_source", str):
        application.__annotations__ = dict(zip(parameters, arrangement(*tensors), strict=True))

        return generator(application, "torch", name, warps, stages, None, False)


class _Generator(generation.CodeGenerator):
    def __init__(self, prologue: str) -> None:
        # The base class only reads the driver's limits here, for the tuning that we turn off.
        ast.NodeTransformer.__init__(self)
        self._prologue = prologue

    def _generate_autotune(self, params: list[str], meta: list[str]) -> None:
        return None

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        node = super().visit_FunctionDef(node)
        constants = {tensor.name: tensor.value for tensor in self._args if tensor.constexpr}
        simplify_masks(node, constants)
        node.body[:0] = ast.parse(self._prologue).body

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
        """Write a constant tuple out, since the base class would drop an index into it."""
        if not (tensor.constexpr and isinstance(tensor.value, tuple)):
            return super()._generate_load(tensor, indices)

        text = repr(tensor.value) + "".join(f"[{ast.unparse(index)}]" for index in indices)

        return ast.parse(text, mode="eval").body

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
        """Widen each index to 64 bits where it meets its stride; masks stay in 32."""
        offsets, mask = _Generator._generate_offsets_and_mask(tensor, list(indices))
        overall = sum(
            call("cast", offset, attribute("int64")) * _stride(tensor.source, dim)
            for dim, offset in enumerate(offsets)
        )
        tensor._last_generated_offsets = offsets
        tensor._last_generated_overall_offsets = overall

        return overall, mask


class _FirstLane(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        return (
            node.args[0] if ast.unparse(node.func).endswith("arange") else self.generic_visit(node)
        )


def _stride(source: Tensor, dim: int) -> Symbol:
    if getattr(source, "is_contiguous", False):
        return Symbol(math.prod(source.shape[dim + 1 :]))

    return Symbol(source.stride_string(dim))
