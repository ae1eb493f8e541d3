"""Recognises the applications that the back ends can schedule:

total = ntl.zeros((height, width), dtype=ntl.float32)

for k in range(steps):
    ...  # Assignments to locals.
    total += ntl.dot(left, right) * factor  # The factor is optional.

...  # The epilogue.

A sum may also be spelled `total = total + ...` or `total = ntl.dot(left, right, total)`, and the
factor may come first. There may be several totals of one shape, whose products then have the same
left operand.
"""

import ast
import itertools
from typing import NamedTuple

from ntops_quant.language.functions import ROWWISE
from ntops_quant.runtime.compiler.front import NTL, Program, called, names, parse, substituted
from ntops_quant.runtime.compiler.generate import Generator
from ntops_quant.runtime.fallbacks import DeclinedError, require

_TRANSPOSE = f"{NTL}.trans"
_DOT = f"{NTL}.dot"
_FUNCTIONS = """abs cast ceil clamp cos div_rn erf exp exp2 floor fma log log2 maximum minimum
rsqrt sigmoid sin sqrt sqrt_rn where"""
_ELEMENTWISE = {f"{NTL}.{name}" for name in _FUNCTIONS.split()}


class Term(NamedTuple):
    total: str
    right: ast.expr
    factor: ast.expr | None


class ProductLoop(NamedTuple):
    height: int
    width: int
    counter: str
    steps: int
    step: list[ast.stmt]  # What comes before the products.
    left: ast.expr
    terms: list[Term]
    epilogue: list[ast.stmt]


def find(program: Program) -> ProductLoop:
    """Raise `DeclinedError` for any other application."""
    body = ast.parse(program.body).body
    shapes = dict(itertools.takewhile(bool, map(_zeros, body)))  # type: ignore[arg-type]

    match body[len(shapes) :]:
        case [
            ast.For(ast.Name(counter), ast.Call(ast.Name("range"), [stop]), inside, []),
            *epilogue,
        ] if shapes:
            inside = _without_aliases(inside, epilogue, program)
        case _:
            raise DeclinedError("a product loop, which starts with fp32 `zeros` and one `range`")

    step, products = (
        inside[: -len(shapes)],
        list(filter(None, map(_product, inside[-len(shapes) :]))),
    )
    terms = [term for _, term in products]
    sizes = Generator(program).visit(ast.Tuple([stop, *shapes.values()], ast.Load()))
    read = [*step, *(node for left, t in products for node in (left, t.right, t.factor) if node)]

    require(
        sorted(term.total for term in terms) == sorted(shapes),
        "a loop that ends with `total += dot(left, right) * factor` for each total",
    )
    require(len({ast.unparse(left) for left, _ in products}) == 1, "one left operand")
    require(
        not shapes.keys() & set(program.tensors).union(*map(names, read))
        and all(assigns_locals(statement, program) for statement in step),
        "a loop that reads no total and stores nothing",
    )
    require(not names(sizes), "constant sizes of the loop and the totals")
    steps, (height, width), *others = eval(ast.unparse(sizes), {})
    require(all(tuple(shape) == (height, width) for shape in others), "totals of one shape")

    return ProductLoop(height, width, counter, steps, step, products[0][0], terms, epilogue)


def _zeros(statement: ast.stmt) -> tuple[str, ast.expr] | None:
    """Return the name and the shape of a total that starts here."""
    match statement:
        case ast.Assign([ast.Name(total)], ast.Call(args=[shape], keywords=[dtype]) as zeros) if (
            called(zeros) == f"{NTL}.zeros" and ast.unparse(dtype) == f"dtype={NTL}.float32"
        ):
            return total, shape

    return None


def _product(statement: ast.stmt) -> tuple[ast.expr, Term] | None:
    """Return the left operand, and the rest, of a product that is added to a total."""
    match statement:
        case ast.AugAssign(ast.Name(total), ast.Add(), added):
            pass
        case ast.Assign(
            [ast.Name(total)], ast.BinOp(ast.Name(same), ast.Add(), added)
        ) | ast.Assign([ast.Name(total)], ast.BinOp(added, ast.Add(), ast.Name(same))) if (
            same == total
        ):
            pass
        case ast.Assign([ast.Name(total)], ast.Call(dot, [left, right, ast.Name(same)], [])) if (
            same == total
        ):
            added = ast.Call(dot, [left, right], [])
        case _:
            return None

    choices: list[tuple[ast.expr, ast.expr | None]] = [(added, None)]

    if isinstance(added, ast.BinOp) and isinstance(added.op, ast.Mult):
        choices = [(added.left, added.right), (added.right, added.left)]

    for dot, factor in choices:
        match dot:
            case ast.Call(args=[left, right], keywords=[]) if called(dot) == _DOT:
                return left, Term(total, right, factor)

    return None


def _without_aliases(
    inside: list[ast.stmt], epilogue: list[ast.stmt], program: Program
) -> list[ast.stmt]:
    """If the loop begins with `x, y = a[k], b[k]` or the like, write the tiles for the names."""
    match inside:
        case [ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) as first, *rest] if (
            assigns_locals(first, program)
            and all(tile_read(v, program) or isinstance(v, ast.Constant) for v in values)
            and all(map(_product, rest))
            and not names(first.targets[0]) & set().union(*map(names, epilogue))
        ):
            pairs = zip(map(ast.unparse, targets), map(ast.unparse, values), strict=True)

            return ast.parse(substituted("\n".join(map(ast.unparse, rest)), dict(pairs))).body

    return inside


def transposed(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.Call) and called(node) == _TRANSPOSE and len(node.args) == 1:
        return node.args[0]

    return parse(f"{_TRANSPOSE}({ast.unparse(node)})")


def tile_read(node: ast.AST, program: Program) -> tuple[str, list[ast.expr], bool] | None:
    """If `node` is `t`, `t[...]` or their transposition, return `t`, the indices, and which."""
    flipped = called(node) == _TRANSPOSE and len(node.args) == 1  # type: ignore[attr-defined]
    node = node.args[0] if flipped else node  # type: ignore[attr-defined]
    indices: list[ast.expr] = []

    if isinstance(node, ast.Subscript):
        indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        node = node.value

    if isinstance(node, ast.Name) and node.id in program.tensors and program.tensors[node.id].ndim:
        return node.id, indices, flipped

    return None


def is_rowwise(loop: ProductLoop, program: Program) -> bool:
    """Say whether the rows of a tile can be computed a part at a time.

    The right operand is common to all rows, so it may be anything that needs no row.
    """
    outputs = [stored(statement, program) for statement in loop.epilogue]
    factors = [term.factor for term in loop.terms if term.factor]

    return (
        not loop.step
        and next(iter(program.tensors)) in outputs
        and all(
            program.tensors[output].innermost().shape[0] == loop.height
            if output
            else assigns_locals(statement, program)
            for statement, output in zip(loop.epilogue, outputs, strict=True)
        )
        and all(
            keeps_rows(node, program)
            for node in (loop.left, *factors, *(s.value for s in loop.epilogue))  # type: ignore[attr-defined]
        )
    )


def stored(statement: ast.stmt, program: Program) -> str | None:
    """Return the parameter that a statement stores a whole tile in."""
    match statement:
        case ast.Assign([ast.Name(name)]) if name in program.tensors:
            return name

    return None


def keeps_rows(node: ast.expr, program: Program, functions: set[str] = ROWWISE) -> bool:
    """Say whether `node` only does arithmetic on matrices and numbers, or calls `functions`."""
    if read := tile_read(node, program):
        return program.tensors[read[0]].innermost().ndim == 2

    match node:
        case ast.Call(args=arguments) if called(node) in _ELEMENTWISE | functions:
            operands = [x for x in arguments if not _is_packed(x, program)]
            operands += (keyword.value for keyword in node.keywords)
        case ast.Call(ast.Attribute(value, "to")):
            operands = [value]
        case ast.BinOp() | ast.UnaryOp() | ast.Compare():
            operands = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        case ast.Attribute(attr=attribute):
            return attribute != "shape"
        case _:
            return isinstance(node, ast.Name | ast.Constant)

    return all(keeps_rows(operand, program, functions) for operand in operands)


def _is_packed(node: ast.expr, program: Program) -> bool:
    """A tile of three axes holds words of the right operand, which all rows share."""
    read = tile_read(node, program)

    return read is not None and program.tensors[read[0]].innermost().ndim == 3


def assigns_locals(statement: ast.stmt, program: Program) -> bool:
    match statement:
        case ast.Assign([target]) | ast.AugAssign(target):
            return not names(target) & program.tensors.keys()

    return False
