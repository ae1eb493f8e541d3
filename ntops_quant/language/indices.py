"""What the dialect's views are made of: index expressions, and one new meta-operation."""

from collections.abc import Callable, Sequence
from typing import Any

from ninetoothed import Symbol, Tensor

Index = Any  # An int or a `Symbol`.

# Calls that stand in index expressions until the compiler takes them out.
ONCE, FILLED = "ninetoothed_once", "ninetoothed_filled"


@Tensor._meta_operation
def remap(tensor: Tensor, shape: Sequence[Index], place: Callable[..., Sequence[Index]]) -> Tensor:
    """View `tensor` as `shape`, where an element lies at `place(*indices)` of `tensor`.

    Like NineToothed's own meta-operations, it masks what lies outside either shape.
    """
    tensor._inputs.append([])
    view = Tensor(
        shape=shape,
        dtype=tensor.dtype,
        source=tensor.source,
        _offsets=lambda indices: (tuple(place(*indices)),),
        _outputs=[tensor._inputs[0]],
    )
    tensor._levels.append([view])

    return view


def once(value: Index) -> Symbol:
    """Have the kernel compute `value` before its first use, and outside any loop that it can."""
    return Symbol(f"{ONCE}({value})")


def results(call: Symbol, count: int) -> list[Symbol]:
    """Return each result of a device function that has several. It is called `once`."""
    return [Symbol(f"{ONCE}({call}, {count}, {i})") for i in range(count)]


def filled(count: Index) -> Symbol:
    """Tell the back end that a tile's rows from `count` on are masked, so that it may skip them."""
    return Symbol(f"{FILLED}({count})")


def lookup(table: Tensor, *indices: Index) -> Symbol:
    """Read `table`, which no arrangement has touched. An index outside it gives its `other`."""
    offsets = (
        f"ninetoothed.language.cast({index}, ninetoothed.language.int64) * {table.stride_string(d)}"
        for d, index in enumerate(indices)
    )
    bounds = (
        f"({index} >= 0) & ({index} < {size})"
        for index, size in zip(indices, table.shape, strict=True)
    )

    return once(
        f"ninetoothed.language.load({table.pointer_string()} + {' + '.join(offsets)},"
        f" mask={' & '.join(bounds)}, other={table.other})"
    )
