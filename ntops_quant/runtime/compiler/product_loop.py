"""Recognises the applications that the back ends can schedule:

total = ntl.zeros((height, width), dtype=ntl.float32)

for k in range(steps):
    ...  # Assignments to locals.
    total += ntl.dot(left, right) * factor  # The factor is optional.

...  # The epilogue.
"""

import ast
from typing import NamedTuple

from ntops_quant.language.functions import ROWWISE
from ntops_quant.runtime.compiler.front import NTL, Program, called, names, parse
from ntops_quant.runtime.compiler.generate import Generator

_TRANSPOSE = f"{NTL}.trans"
_ELEMENTWISE = {
    f"{NTL}.{name}"
    for name in "abs cast div_rn exp exp2 fma log log2 maximum minimum rsqrt sqrt where".split()  # noqa: SIM905
}


class ProductLoop(NamedTuple):
    total: str
    height: int
    width: int
    counter: str
    steps: int
    step: list[ast.stmt]  # What comes before the product.
    left: ast.expr
    right: ast.expr
    factor: ast.expr | None
    epilogue: list[ast.stmt]


def find(program: Program) -> ProductLoop | None:
    match ast.parse(program.body).body:
        case [
            ast.Assign([ast.Name(total)], ast.Call(args=[shape], keywords=[dtype]) as zeros),
            ast.For(
                ast.Name(counter),
                ast.Call(ast.Name("range"), [stop]),
                [*step, ast.AugAssign(ast.Name(summed), ast.Add(), term)],
                [],
            ),
            *epilogue,
        ] if (called(zeros), ast.unparse(dtype)) == (f"{NTL}.zeros", f"dtype={NTL}.float32"):
            pass
        case _:
            return None

    factor = None

    if isinstance(term, ast.BinOp) and isinstance(term.op, ast.Mult):
        term, factor = term.left, term.right

    sizes = Generator(program).visit(ast.Tuple([shape, stop], ast.Load()))
    inside = [*step, term, factor or term]

    if (
        not isinstance(term, ast.Call)
        or (called(term), len(term.args), term.keywords) != (f"{NTL}.dot", 2, [])
        or summed != total
        or total in program.tensors
        or any(total in names(node) for node in inside)
        or not all(_assigns_locals(statement, program) for statement in step)
        or names(sizes)
    ):
        return None

    (height, width), steps = eval(ast.unparse(sizes), {})
    left, right = term.args

    return ProductLoop(total, height, width, counter, steps, step, left, right, factor, epilogue)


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
    output = next(iter(program.tensors))
    *others, store = loop.epilogue or [ast.Pass()]

    return (
        not loop.step
        and isinstance(store, ast.Assign)
        and list(map(ast.unparse, store.targets)) == [output]
        and program.first.innermost().shape[0] == loop.height
        and all(_assigns_locals(statement, program) for statement in others)
        and all(
            keeps_rows(node, program)
            for node in (loop.left, loop.factor or loop.left, *(s.value for s in loop.epilogue))  # type: ignore[attr-defined]
        )
    )


def keeps_rows(node: ast.expr, program: Program, functions: set[str] = ROWWISE) -> bool:
    """Say whether `node` only does arithmetic on matrices and numbers, or calls `functions`."""
    if read := tile_read(node, program):
        return program.tensors[read[0]].innermost().ndim == 2

    match node:
        case ast.Call(args=arguments) if called(node) in _ELEMENTWISE | functions:
            operands = [*arguments, *(keyword.value for keyword in node.keywords)]
        case ast.BinOp() | ast.UnaryOp() | ast.Compare():
            operands = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        case ast.Attribute(attr=attribute):
            return attribute != "shape"
        case _:
            return isinstance(node, ast.Name | ast.Constant)

    return all(keeps_rows(operand, program, functions) for operand in operands)


def _assigns_locals(statement: ast.stmt, program: Program) -> bool:
    match statement:
        case ast.Assign([target]) | ast.AugAssign(target):
            return not names(target) & program.tensors.keys()

    return False
