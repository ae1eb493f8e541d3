"""Moves each expression that a view marked with `once` in front of its first use."""

import ast
import functools
import itertools
from collections.abc import Iterator

from ntops_quant.language.indices import FILLED, ONCE
from ntops_quant.runtime.compiler.front import called, names, parse


def hoist(body: list[ast.stmt]) -> list[ast.stmt]:
    return _hoist(body, {}, (f"ninetoothed_value_{i}" for i in itertools.count()))


def _hoist(body: list[ast.stmt], known: dict[str, str], fresh: Iterator[str]) -> list[ast.stmt]:
    """`known` has the variable that holds each expression computed so far."""
    hoisted: list[ast.stmt] = []

    for statement in body:
        changed = _assigned(statement)

        # A branch computes its own values, and so does a loop those that its steps change.
        if isinstance(statement, ast.If):
            statement.test = _Extractor(known, fresh, hoisted, set()).visit(statement.test)
        else:
            varying = changed if hasattr(statement, "body") else set()
            statement = _Extractor(known, fresh, hoisted, varying).visit(statement)

        known = {text: name for text, name in known.items() if not _names(text) & changed}

        for block in {"body", "orelse"} & set(statement._fields):
            setattr(statement, block, _hoist(getattr(statement, block), dict(known), fresh))

        hoisted.append(statement)

    return hoisted


def _assigned(statement: ast.stmt) -> set[str]:
    targets = [*getattr(statement, "targets", ()), getattr(statement, "target", ast.Pass())]
    inner = [*getattr(statement, "body", ()), *getattr(statement, "orelse", ())]

    return set().union(*map(names, targets), *map(_assigned, inner))


@functools.lru_cache(1024)
def _names(text: str) -> set[str]:
    return names(parse(text))


class _Extractor(ast.NodeTransformer):
    def __init__(
        self, known: dict[str, str], fresh: Iterator[str], out: list[ast.stmt], varying: set[str]
    ) -> None:
        self._known, self._fresh, self._out, self._varying = known, fresh, out, varying

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)

        if called(node) == FILLED:
            return node.args[0]

        if called(node) != ONCE or (self._varying and names(node) & self._varying):
            return node

        # Triton 3.1 cannot keep a tuple in one variable.
        text, count, nth = (*map(ast.unparse, node.args), "1", "0")[:3]

        if text not in self._known:
            self._known[text] = name = next(self._fresh)
            targets = ", ".join(f"{name}_{i}" for i in range(int(count)))
            self._out += ast.parse(f"{targets} = {text}").body

        return parse(f"{self._known[text]}_{nth}")
