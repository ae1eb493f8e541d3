"""Lists the tiles of sorted rows, for `segments.by_table`.

A GEMM would otherwise search the experts' ends for each of its tiles, which a short K cannot hide.
Here a program owns one tile.
"""

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.language import Pair, constants, indexed, locating, segments


def arrangement(table, ends, *scalars):
    return table.tile((1, 4)), indexed(ends), *scalars


def application(table, ends, rows, height, most, span):
    every, field = ntl.arange(0, span), ntl.arange(0, 4)[None, :]
    expert, first, count = locating.locate(
        ntl.program_id(0), ends.source[every - 1], ends.source[every], rows, height, most
    )
    table = ntl.where(field == 0, expert, ntl.where(field == 1, first, count))


def premake(*, experts: int, height: int, most: int, warp_size: int) -> Pair:
    tensors = (
        Tensor(shape=(None, 4), name="table"),
        Tensor(shape=(experts,), other=0, name="ends"),
        Tensor(0, name="rows"),
        *constants(height=height, most=most, span=segments.span(experts, warp_size)),
    )

    return arrangement, application, tensors
