"""Tiles of the kernels around an expert layer's GEMMs."""

from typing import NamedTuple

from ntops_quant.runtime import Target
from ntops_quant.tuning.sizes import FILLS_THE_GPU, cdiv, ceil_pow2

# Up to here, one tile spans all of an expert layer's routes, which then need no sorting.
FEW_ROUTES = 16

# Up to here, each program of the sort can read all the routes. Beyond, it takes a chunk of them.
ONE_PASS_ROUTES, SORT_CHUNK = 4096, 128

# Up to this many experts, a tile finds its own among their ends as quickly as in a list.
QUICK_SEARCH = 64


class SortTiles(NamedTuple):
    group: int
    block: int
    warps: int


class SumTiles(NamedTuple):
    block: int
    warps: int


GATED_SUM = SumTiles(128, warps=4)


def sorts_in_one_pass(routes: int, experts: int, target: Target) -> bool:
    """Its time grows with the routes, times the experts of each program."""
    return routes <= (ONE_PASS_ROUTES if experts <= target.processors else 1024)


def sort_routes(routes: int, experts: int, target: Target) -> SortTiles:
    """Every program reads all the ids, so there is at most one for each SM."""
    least = 1 if target.fp8_dot else 2  # Triton 3.6 cannot sum a single row on AMD's GPUs.
    group = max(ceil_pow2(cdiv(experts, target.processors)), least)

    # A few sizes bound the number of kernels. From 512 on, a thread takes four ids or more.
    block = next(size for size in (128, 512, 1024, ONE_PASS_ROUTES) if routes <= size)

    return SortTiles(group, block, warps=min(max(block // 128, 4), 16))


def sum_routes(elements: int) -> SumTiles:
    return SumTiles(512 if elements < FILLS_THE_GPU else 1024, warps=4)
