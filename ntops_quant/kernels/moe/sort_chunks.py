"""Sorts many routes by expert, stably, in three passes whose work grows only with their number.

`count` finds how many of a chunk's routes go to each expert or a lower one. `scan` adds those
counts up over the chunks, and `place` then knows where each route belongs.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.language import Pair, indexed, named, optional

# Of the experts that a chunk is compared with at a time. Threads lie along a matrix's last axis, so
# in a sum over the first, each adds up its own values and none passes between them.
_WIDTH = 128


def arrangement_count(counts, ids, expert_map, *, chunk):
    counts = counts.tile((_WIDTH, 1))
    ids = ids.flatten().unsqueeze(0).tile((1, chunk)).expand((counts.shape[0], -1))
    counts.dtype, ids.dtype = counts.dtype.squeeze(1), ids.dtype.squeeze(0)

    return counts, ids, indexed(expert_map)


@named("sort_count")
def application_count(counts, ids, expert_map):
    chosen = ids
    chosen = chosen if expert_map is None else expert_map.source[chosen]
    chosen = ntl.cast(ntl.where((chosen >= 0) & (chosen < 1 << 30), chosen, 1 << 30), ntl.int32)
    counts = ntl.sum(ntl.cast(chosen[:, None] <= counts.offsets(0)[None, :], ntl.int32), 0)


def arrangement_scan(ends, counts):
    counts = counts.tile((1, 512)).tile((1, -1)).squeeze(1)
    counts.dtype, counts.dtype.dtype = counts.dtype.squeeze(0), counts.dtype.dtype.squeeze(0)

    return ends.tile((1,)), counts


@named("sort_scan")
def application_scan(ends, counts):
    total = ntl.zeros((1,), dtype=ntl.int32)

    for i in range(counts.shape[0]):
        own = counts[i]
        counts[i] = total + ntl.cumsum(own, 0) - own
        total += ntl.sum(own, 0)

    ends = total


def arrangement_place(ids, *tables, chunk):
    return ids.flatten().tile((chunk,)), *map(indexed, tables)


@named("sort_place")
def application_place(ids, expert_map, counts, ends, order):
    chosen, chunk, lanes = ids, ntl.program_id(0), ntl.arange(0, ids.shape[0])
    chosen = chosen if expert_map is None else expert_map.source[chosen]
    served = (chosen >= 0) & (chosen < ends.source.shape[0])
    expert = ntl.cast(ntl.where(served, chosen, -1), ntl.int32)
    earlier = (expert[:, None] == expert[None, :]) & (lanes[:, None] < lanes[None, :])
    first = (
        ends.source[expert - 1] + counts.source[expert, chunk] - counts.source[expert - 1, chunk]
    )
    places = ntl.where(served, first + ntl.sum(ntl.cast(earlier, ntl.int32), 0), -1)
    order.source[places] = chunk * ids.shape[0] + lanes


def premake(*, phase: str, experts: int, top_k: int, map_size: int, chunk: int) -> Pair:
    """`counts` has a column for each `chunk` of routes. `ends` is as in `sort_routes`."""
    counts = Tensor(shape=(experts, None), other=0, name="counts")
    ends = Tensor(shape=(experts,), other=0, name="ends")
    ids = Tensor(shape=(None, top_k), other=-1, name="ids")
    expert_map = optional(Tensor(shape=(map_size or 1,), other=-1, name="expert_map"))

    if phase == "scan":
        return arrangement_scan, application_scan, (ends, counts)

    if phase == "count":
        return (
            functools.partial(arrangement_count, chunk=chunk),
            application_count,
            (counts, ids, expert_map),
        )

    tensors = ids, expert_map, counts, ends, Tensor(1, name="order")

    return functools.partial(arrangement_place, chunk=chunk), application_place, tensors
