"""Finds the layers whose `weight` another module uses itself, as Mamba's mixer does.

Such a module would take codes for weights. Running the model would need inputs, and would show one
path only, so the source of its methods is read instead.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import torch

_SETUP = re.compile(r"(^|_)(init|initialize|tie|reset|resized?|load|from|merge|unmerge)(_|$)")
_BASES = "transformers.modeling_utils", "torch.nn.modules.module"


def read_layers(model: torch.nn.Module) -> dict[str, str]:
    """Map the name of each such layer to the class of the module that reads it."""
    found = {}

    for prefix, module in model.named_modules(remove_duplicate=False):
        if pattern := _read_by(type(module)):  # type: ignore[arg-type]
            for name, _ in module.named_modules(prefix=prefix, remove_duplicate=False):
                if re.fullmatch(pattern, name.removeprefix(prefix).lstrip(".")):
                    found[name] = type(module).__name__

    return found


@functools.cache
def _read_by(kind: type) -> str:
    """Return a regular expression for the submodules whose weights the class reads."""
    methods: dict[str, Any] = {}

    for base in reversed(kind.__mro__):
        if not base.__module__.startswith(_BASES):
            methods |= {f"{base.__name__}.{name}": method for name, method in vars(base).items()}

    paths = set()

    for name, method in methods.items():
        function = method.fget if isinstance(method, property) else method

        if inspect.isfunction(function) and not _SETUP.search(name.partition(".")[2]):
            paths |= _reads(inspect.unwrap(function))

    return "|".join(sorted(paths))


def _reads(function: Any) -> set[str]:
    names = function.__code__.co_names

    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        # Without the source, as in an interactive session, every attribute is suspect.
        return {rf"(.*\.)?{name}(\.\d+)?" for name in names} if "weight" in names else set()

    aliases: dict[str, set[str]] = {"self": {""}}
    paths = set()

    for node in _nodes(tree):
        if isinstance(node, ast.Assign | ast.For | ast.comprehension):
            assigned = isinstance(node, ast.Assign)
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            values = _paths(node.value if isinstance(node, ast.Assign) else node.iter, aliases)
            values |= set() if assigned else {rf"{value}\.\w+" for value in values}

            for name in (n for t in targets for n in getattr(t, "elts", [t])):
                if isinstance(name, ast.Name):
                    aliases.setdefault(name.id, set()).update(values)

    for node in _nodes(tree):
        if isinstance(node, ast.Attribute) and node.attr == "weight":
            paths |= {path.removeprefix(r"\.") for path in _paths(node.value, aliases) if path}

    return paths


def _nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Walk in source order, without what runs in training alone, and without `weight.device`."""
    if isinstance(node, ast.Attribute) and node.attr == "device":
        return

    yield node
    trains = isinstance(node, ast.If) and _needs_training(node.test)

    for child in node.orelse if trains else ast.iter_child_nodes(node):  # type: ignore[attr-defined]
        yield from _nodes(child)


def _needs_training(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_needs_training, test.values))

    return ast.unparse(test) == "self.training"


def _paths(node: ast.expr, aliases: dict[str, set[str]]) -> set[str]:
    """Return patterns for the submodules that an expression may stand for."""
    match node:
        case ast.Name(id=name):
            return set(aliases.get(name, ()))
        case ast.Attribute(value=owner, attr=name):
            return {rf"{path}\.{name}" for path in _paths(owner, aliases)}
        case ast.Subscript(value=owner):
            return {rf"{path}\.\w+" for path in _paths(owner, aliases)}
        case ast.Call(func=ast.Attribute(value=owner, attr="values" | "items" | "children")):
            return _paths(owner, aliases)
        case (
            ast.Tuple(elts=parts)
            | ast.List(elts=parts)
            | ast.Call(func=ast.Name(id="enumerate" | "zip" | "reversed"), args=parts)
        ):
            return {path for part in parts for path in _paths(part, aliases)}

    return set()
