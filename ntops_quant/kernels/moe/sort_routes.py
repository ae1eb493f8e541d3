"""Sorts an expert layer's routes by expert, stably, and leaves out those without one.

A program owns `group` experts. It reads all the ids, counts the routes that come before its
experts' and places its own, so no program waits for another and nothing needs clearing.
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
    experts = ntl.program_id(0) * ends.shape[0] + ntl.arange(0, ends.shape[0])

    # The spare lanes of the last program must match no id.
    experts = ntl.where(experts < ends.source.shape[0], experts, -1)[:, None]
    chosen = ids[0]
    chosen = (chosen if expert_map is None else expert_map.source[chosen])[None, :]
    before = ntl.sum(ntl.cast((chosen >= 0) & (chosen < experts), ntl.int32), 1)
    hits = ntl.cast((chosen >= 0) & (chosen == experts), ntl.int32)
    places = ntl.where(hits == 1, before[:, None] + ntl.cumsum(hits, 1) - 1, -1)
    order.source[places] = ntl.arange(0, ids.dtype.shape[0])[None, :]
    ends = before + ntl.sum(hits, 1)


def premake(*, experts: int, top: int, map_size: int, group: int, block: int) -> Pair:
    """One `block` holds all the routes. `ends` gets each expert's end in `order`."""
    tensors = (
        Tensor(shape=(experts,), name="ends"),
        Tensor(shape=(None, top), other=-1, name="ids"),
        optional(Tensor(shape=(map_size or 1,), other=-1, name="expert_map")),
        Tensor(1, name="order"),
    )

    return functools.partial(arrangement, group=group, block=block), application, tensors
