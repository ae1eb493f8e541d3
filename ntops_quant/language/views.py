"""Meta-operations that read a tensor's rows or scales in another order than they are stored."""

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


def repeated(tensor: Tensor, times: int) -> Tensor:
    """View each row as `times` rows in a run."""
    return remap(
        tensor, (tensor.shape[0] * times, *tensor.shape[1:]), lambda i, *j: (i // times, *j)
    )


def block_scales(
    scales: Tensor, block: tuple[int, int], shape: tuple[Index, int], tile: tuple[int, int]
) -> Tensor:
    """Tile the scales of a matrix of `shape`, one for each `block`, as `matrix.tile(tile)` is.

    A tile of scales is one column: a scale for each row, or one for all where they share a block.
    """
    (tall, wide), (rows, columns), (height, width) = block, shape, tile

    if wide % width and wide < columns:
        raise ValueError(f"A tile must not straddle blocks of {wide} columns; got {width} columns.")

    def column(j: Index) -> Index:
        return 0 if wide >= columns else j // (wide // width)

    across = -(-columns // width)

    if tall % height == 0:
        down = (rows + (height - 1)) // height
        view = remap(scales, (down, across), lambda i, j: (i // (tall // height), column(j)))

        return view.tile((1, 1))

    rows = scales.shape[0] if tall == 1 else rows

    return remap(scales, (rows, across), lambda i, j: (i // tall, column(j))).tile((height, 1))
