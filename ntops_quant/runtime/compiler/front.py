"""Reads a pair: arranges its tensors, and resolves its constants and absent tensors."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ninetoothed import Tensor, generation, naming

from ntops_quant.language import Pair, functions
from ntops_quant.language.tensors import is_absent

NTL = "ninetoothed.language"


class Program(NamedTuple):
    """What each back end starts from."""

    name: str
    body: str  # The application's statements.
    tensors: dict[str, Tensor]  # By the application's names. The first one sets the grid.
    tables: tuple[Tensor, ...]  # Those that only the arrangement reads.
    imports: str

    @property
    def first(self) -> Tensor:
        return next(iter(self.tensors.values()))

    @property
    def defaults(self) -> dict[str, Any]:
        """The values of NineToothed's own constant tensors, which a launch may replace."""
        tensors = self.tensors.values()

        return {naming.remove_prefixes(t.name): t.value for t in tensors if t.constexpr}


def read(pair: Pair, module: str, absent: Collection[str]) -> Program:
    """`module` names the kernel unless the application is `named`."""
    arrangement, application, sources = pair
    _mark(sources, absent)
    arranged = dict(
        zip(inspect.signature(application).parameters, arrangement(*sources), strict=True)
    )
    fixed = {name: t.value for name, t in arranged.items() if getattr(t, "is_fixed", False)}
    fixed |= {name: None for name, tensor in arranged.items() if is_absent(tensor)}
    passed = {tensor.source.name for tensor in arranged.values()}
    statements, imports = _parse(application)
    _check_grids(
        {name: tensor for name, tensor in arranged.items() if name not in fixed}, statements
    )

    return Program(
        getattr(application, "kernel_name", module + application.__name__[len("application") :]),
        ast.unparse(ast.fix_missing_locations(_Resolver(fixed).visit(statements))),
        {name: tensor for name, tensor in arranged.items() if name not in fixed},
        tuple(t for t in sources if t.name not in passed and not is_absent(t)),
        imports,
    )


def parse(text: object) -> ast.expr:
    """Return a tree that shares no node with any other."""
    return ast.parse(ast.unparse(text) if isinstance(text, ast.AST) else str(text), "", "eval").body


def verbatim(text: str) -> ast.expr:
    """Return a node that `ast.unparse` spells as `text`. A gather's addresses run to many pages."""
    return ast.Name(f"({text})", ast.Load())


def names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def substituted(text: str, values: Mapping[str, str]) -> str:
    class Substitute(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return parse(values[node.id]) if node.id in values else node

    return ast.unparse(Substitute().visit(ast.parse(text)))


def called(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None

    return node.func.id if isinstance(node.func, ast.Name) else ast.unparse(node.func)


def _mark(sources: tuple[Tensor, ...], absent: Collection[str]) -> None:
    for tensor in sources:
        if tensor.jagged_dim is not None:
            raise ValueError(
                f"`{tensor.name}` must not be jagged; got `jagged_dim={tensor.jagged_dim}`."
                " Use `language.segments` for rows of unequal runs."
            )

        tensor.is_absent = naming.remove_prefixes(tensor.name) in absent

        if tensor.is_absent and not getattr(tensor, "is_optional", False):
            raise TypeError(f"`{tensor.name}` must be given, as it is not `optional`; got None.")


def _check_grids(tensors: Mapping[str, Tensor], statements: ast.Module) -> None:
    """NineToothed would number each tensor's tiles by its own grid, and so pair the wrong ones."""
    attributes = (node for node in ast.walk(statements) if isinstance(node, ast.Attribute))
    indexed = {ast.unparse(node.value) for node in attributes if node.attr == "source"}
    (first, grid), *others = ((name, tensor.shape) for name, tensor in tensors.items())

    for name, shape in others:
        sizes = zip(grid, shape, strict=False)
        differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)

        if differs and name not in indexed and len(shape) == len(grid):
            raise ValueError(
                f"`{name}` must be arranged as {grid} tiles, like `{first}`; got {shape}."
            )


def _parse(application: Callable[..., Any]) -> tuple[ast.Module, str]:
    """Inline plain functions and spell out the modules' names, as NineToothed does."""
    inliner = generation._Inliner(application.__globals__)
    tree = inliner.visit(ast.parse(textwrap.dedent(inspect.getsource(application))))
    text = ast.unparse(ast.fix_missing_locations(tree))
    (function,) = ast.parse(text).body
    assert isinstance(function, ast.FunctionDef)
    libdevice = f"from triton.language.extra import libdevice as {inliner.LIBDEVICE_ALIAS}"

    return (
        ast.Module(function.body[ast.get_docstring(function) is not None :], []),
        libdevice * inliner.libdevice_used,
    )


class _Resolver(ast.NodeTransformer):
    """Writes in the fixed values, and keeps only the branches that they select."""

    def __init__(self, fixed: Mapping[str, Any]) -> None:
        self._fixed = fixed

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self._fixed:
            return node

        value = self._fixed[node.id]

        # All that a branch can ask of a function is whether it is there.
        return parse(repr(True if callable(value) else value))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = self._fixed.get(ast.unparse(node.func))
        self.generic_visit(node)

        if callable(function):
            arguments = map(ast.unparse, [*node.args, *node.keywords])

            return parse(functions.call(function, *arguments))

        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)

        if isinstance(node.value, ast.Constant):
            return node.value

        return parse(f"{NTL}.trans({ast.unparse(node.value)})") if node.attr == "T" else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)

        return node.value if isinstance(node.value, ast.Constant) else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)

        return ast.Pass() if _is_none(node.targets[0]) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)

        if isinstance(node.ops[0], ast.Is | ast.IsNot) and _is_none(node.comparators[0]):
            return ast.Constant(_is_none(node.left) == isinstance(node.ops[0], ast.Is))

        return node

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)

        if names(node.test):
            return node

        return (node.body if _value(node.test) else node.orelse) or None

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)

        return node if names(node.test) else node.body if _value(node.test) else node.orelse

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)

        if isinstance(node, ast.If | ast.For | ast.While) and not node.body:
            node.body = [ast.Pass()]

        return node


def _is_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _value(constant: ast.expr) -> Any:
    return eval(ast.unparse(constant), {})
