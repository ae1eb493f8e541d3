"""Removes the conditions of generated masks that hold by construction.

NineToothed checks each index at each step of an arrangement. The compiler cannot drop the checks on
a loop's counter once it has pipelined the loop, and they take much of a short step's instructions.
"""

import ast
import collections
import math
from collections.abc import Iterable, Iterator, Mapping

Range = tuple[float, float]  # The least and the greatest value.
_ANY: Range = (-math.inf, math.inf)


def simplify_masks(kernel: ast.FunctionDef) -> None:
    """Use the ranges of `arange`, the program's index, the loops, and what follows from them."""
    _Simplifier(_stores(kernel), {}).visit(kernel)


def needed(mask: ast.expr, ranges: Mapping[str, Range]) -> list[str]:
    """Return the conditions of `mask` that do not follow from the `ranges` of its names."""
    return _Simplifier(collections.Counter(), ranges).needed(mask)


def all_of(conditions: Iterable[str]) -> str:
    return " & ".join(f"({condition})" for condition in conditions) or "True"


class _Simplifier(ast.NodeVisitor):
    def __init__(self, stores: collections.Counter[str], ranges: Mapping[str, Range]) -> None:
        self._stores, self._ranges = stores, dict(ranges)

    def needed(self, mask: ast.expr) -> list[str]:
        # Each step of an arrangement also repeats the conditions of the step before it.
        terms = (term for term in _conditions(mask) if not self._holds(term))

        return list(dict.fromkeys(map(ast.unparse, terms)))

    def visit_Assign(self, node: ast.Assign) -> None:
        self._define(node.targets[0], node.value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self._define(node.target, node.value)

    def visit_For(self, node: ast.For) -> None:
        counter = ast.unparse(node.target)

        match node.iter:
            case ast.Call(func=ast.Name("range") | ast.Attribute(attr="range"), args=[stop]):
                if _stores(node)[counter] == 1:
                    self._ranges[counter] = 0, self._range(stop)[1] - 1

        self.generic_visit(node)
        self._ranges.pop(counter, None)

    def visit_keyword(self, node: ast.keyword) -> None:
        self.generic_visit(node)

        if node.arg == "mask":
            node.value = ast.parse(all_of(self.needed(node.value)), mode="eval").body

    def _define(self, target: ast.expr, value: ast.expr) -> None:
        self.visit(value)

        if isinstance(target, ast.Name) and self._stores[target.id] == 1:
            self._ranges[target.id] = self._range(value)

    def _holds(self, condition: ast.expr) -> bool:
        match condition:
            case ast.Constant(True):
                return True
            case ast.Compare(left, [ast.Lt()], [right]):
                return self._range(left)[1] < self._range(right)[0]
            case ast.Compare(left, [ast.GtE()], [right]):
                return self._range(left)[0] >= self._range(right)[1]

        return False

    def _range(self, node: ast.expr) -> Range:
        match node:
            case ast.Constant(int(value)):
                return value, value
            case ast.Name(name):
                return self._ranges.get(name, _ANY)
            case ast.Call(func=ast.Attribute(attr="arange"), args=[start, stop]):
                return self._range(start)[0], self._range(stop)[1] - 1
            case ast.Call(func=ast.Attribute(attr="program_id")):
                return 0, 2**31 - 1
            case ast.Call(func=ast.Attribute(attr="minimum"), args=[left, right]):
                lows, highs = zip(self._range(left), self._range(right), strict=True)

                return min(lows), min(highs)
            case ast.Subscript(ast.Tuple(sizes), ast.Constant(int(axis))):
                return self._range(sizes[axis])
            case ast.Subscript(ast.Call() | ast.Name() as block, ast.Tuple()):
                return self._range(block)
            case ast.BinOp(left, operator, right):
                return _combine(operator, self._range(left), self._range(right))

        return _ANY


def _combine(operator: ast.operator, left: Range, right: Range) -> Range:
    natural = left[0] >= 0 and right[0] > 0 and max(left[1], right[1]) < math.inf

    match operator:
        case ast.Add():
            ends = [left[0] + right[0], left[1] + right[1]]
        case ast.Mult():
            ends = [a * b if a and b else 0 for a in left for b in right]
        case ast.FloorDiv() if natural:
            ends = [left[0] // right[1], left[1] // right[0]]
        case ast.Mod() if natural:
            ends = [0, right[1] - 1]
        case _:
            return _ANY

    # Indices are 32-bit, so a larger value may have wrapped.
    return (min(ends), max(ends)) if max(map(abs, ends)) < 2**31 else _ANY


def _stores(node: ast.AST) -> collections.Counter[str]:
    names = (name for name in ast.walk(node) if isinstance(name, ast.Name))

    return collections.Counter(
        n.id for n in names if isinstance(getattr(n, "ctx", None), ast.Store)
    )


def _conditions(mask: ast.expr) -> Iterator[ast.expr]:
    if isinstance(mask, ast.BinOp) and isinstance(mask.op, ast.BitAnd):
        yield from _conditions(mask.left)
        yield from _conditions(mask.right)
    else:
        yield mask
