"""Meta-operations that read a tensor's rows or scales in another order than they are stored."""

from collections.abc import Sequence

from ninetoothed import Tensor

from ntops_quant.language.indices import Index, lookup, remap
from ntops_quant.language.tensors import is_absent


def gathered(tensor: Tensor, rows: Tensor) -> Tensor:
    """View row `i` as `tensor[rows[i]]`, masked where there is no such row.

    `rows` is declared with `other=-1`. If it is absent, the rows stay in their order.
    """
    if is_absent(rows):
        return tensor

    if rows.other != -1:
        raise ValueError(f"`{rows.name}` must be declared with `other=-1`; got {rows.other}.")

    return remap(tensor, (*rows.shape, *tensor.shape[1:]), lambda i, *j: (lookup(rows, i), *j))


def repeated(tensor: Tensor, times: int, dim: int = 0) -> Tensor:
    """View each row, or each index of another `dim`, as `times` in a run."""
    shape = [size * times if d == dim else size for d, size in enumerate(tensor.shape)]

    return remap(
        tensor, shape, lambda *at: [i // times if d == dim else i for d, i in enumerate(at)]
    )


def block_scales(
    scales: Tensor, block: tuple[int, int], shape: Sequence[Index], tile: tuple[int, int]
) -> Tensor:
    """Tile the scales of matrices of `shape`, one for each `block`, as the matrices are by `tile`.

    A tile of scales is one column: a scale for each row, or one for all where they share a block.
    """
    (tall, wide), (*batch, rows, columns), (height, width) = block, shape, tile

    if wide % width and wide < columns:
        raise ValueError(f"A tile must not straddle blocks of {wide} columns; got {width} columns.")

    shared = tall % height == 0
    down = (rows + (height - 1)) // height if shared else scales.shape[-2] if tall == 1 else rows

    def place(*indices: Index) -> tuple[Index, ...]:
        *matrix, i, j = indices
        column = 0 if wide >= columns else j // (wide // width)

        return *matrix, i // (tall // height if shared else tall), column

    view = remap(scales, (*batch, down, -(-columns // width)), place)

    return view.tile((*[1] * len(batch), 1 if shared else height, 1))
