"""Sorts an expert layer's routes by expert, stably, and leaves out those without one.

A program owns `group` experts. It reads all the ids twice, to count the routes that come before its
experts' and to place its own, so no program waits for another and nothing needs clearing.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.language import Pair, indexed, optional


def arrangement(ends, ids, expert_map, order, *, group, block):
    ends = ends.tile((group,))
    ids = ids.flatten().tile((block,)).tile((-1,)).expand(ends.shape)

    return ends, ids, indexed(expert_map), indexed(order)


def application(ends, ids, expert_map, order):
    block: ntl.constexpr = ids.dtype.shape[0]
    experts = ntl.program_id(0) * ends.shape[0] + ntl.arange(0, ends.shape[0])

    # The spare lanes of the last program must match no id.
    experts = ntl.where(experts < ends.source.shape[0], experts, -1)[:, None]
    before = ntl.zeros((ends.shape[0], block), dtype=ntl.int32)

    for i in range(ids.shape[0]):
        chosen = ids[i]
        chosen = (chosen if expert_map is None else expert_map.source[chosen])[None, :]
        before += ntl.cast((chosen >= 0) & (chosen < experts), ntl.int32)

    end = ntl.sum(before, 1)

    for i in range(ids.shape[0]):
        ours = ids[i]
        ours = (ours if expert_map is None else expert_map.source[ours])[None, :]
        hits = ntl.cast((ours >= 0) & (ours == experts), ntl.int32)
        places = ntl.where(hits == 1, end[:, None] + ntl.cumsum(hits, 1) - 1, -1)
        order.source[places] = i * block + ntl.arange(0, block)[None, :]
        end += ntl.sum(hits, 1)

    ends = end


def premake(*, experts: int, top: int, map_size: int, group: int, block: int) -> Pair:
    """`ends` gets each expert's end in `order`."""
    tensors = (
        Tensor(shape=(experts,), name="ends"),
        Tensor(shape=(None, top), other=-1, name="ids"),
        optional(Tensor(shape=(map_size or 1,), other=-1, name="expert_map")),
        Tensor(1, name="order"),
    )

    return functools.partial(arrangement, group=group, block=block), application, tensors
