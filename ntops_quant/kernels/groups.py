"""Arrangements that the casts share.

A cast sees a tensor as one long list of groups, row after row. A tile is `chunk` values of each of
`block` neighbouring groups, so rows of any width fill their tiles. A short last group is padded.
"""

from ninetoothed import Tensor


def rows(name: str, width: int, leading: int = 1) -> Tensor:
    """Declare a tensor with `leading` axes of any size. Its padding reads as zero."""
    return Tensor(shape=(*[None] * leading, width), other=0, name=name)


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(end_dim=-1)


def split(tensor: Tensor, group: int) -> Tensor:
    """Return `[rows, groups, group]`."""
    return as_rows(tensor).tile((1, group)).ravel().squeeze(2)


def chunks(tensor: Tensor, group: int, block: int, chunk: int) -> Tensor:
    """Give each program one tile."""
    return as_rows(split(tensor, group)).tile((block, chunk))


def whole_groups(tensor: Tensor, group: int, block: int, chunk: int) -> Tensor:
    """Give each program all the tiles of its groups.

    It reads them once for the scales and once for the codes. Where there is only one tile, the
    compiler merges the two reads, as long as nothing is stored between them.
    """
    tensor = chunks(tensor, group, block, chunk).tile((1, -1))
    tensor.dtype = tensor.dtype.squeeze(0)

    return tensor


def scales(tensor: Tensor, block: int, across: int = 1) -> Tensor:
    """Give each of the `across` programs that share `block` groups one element for each group."""
    return tensor.flatten().tile((block,)).unsqueeze(1).expand((-1, across))


def in_runs(tensor: Tensor, warp_size: int) -> Tensor:
    """Cut each tile of `whole_groups` into `[block, runs, chunk / runs]`.

    Triton then gives a thread a piece of each run of one group, and not pieces of several groups.
    The work that each thread does for each of its groups shrinks to match.

    One run of each group must fill a warp, whose lanes load up to 8 values each. If lanes are left
    for a second run, Triton 3.6 mixes the groups when it reduces them.
    """
    block, chunk = tensor.dtype.dtype.shape
    run = min(max(chunk // 4, 32, 8 * warp_size // block), chunk)
    tensor.dtype.dtype = tensor.dtype.dtype.tile((1, run)).ravel().squeeze(2)

    return tensor
