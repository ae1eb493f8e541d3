"""Sorts an expert layer's routes by expert, stably, and leaves out those without one.

A program owns `group` experts. It reads all the ids, counts the routes that come before its
experts' and places its own, so no program waits for another and nothing needs clearing.

The memory is idle until the first GEMM starts. So given that GEMM's `weights`, each program also
has L2 fetch its `share` of those of the first two routes.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.kernels.device import cache
from ntops_quant.language import Pair, constants, indexed, optional

_MOST_FETCHED = 3 << 20  # Bytes for a route. An H100 reads as many in a microsecond.


def arrangement(ends, ids, expert_map, order, weights, share, *, group, block):
    ends = ends.tile((group,))
    ids = ids.flatten().tile((block,)).tile((-1,)).expand(ends.shape)

    return ends, ids, indexed(expert_map), indexed(order), indexed(weights), share


def application(ends, ids, expert_map, order, weights, share):
    experts = ntl.program_id(0) * ends.shape[0] + ntl.arange(0, ends.shape[0])

    # The spare lanes of the last program must match no id.
    experts = ntl.where(experts < ends.source.shape[0], experts, -1)[:, None]
    chosen = ids[0]
    chosen = (chosen if expert_map is None else expert_map.source[chosen])[None, :]
    routes = ntl.arange(0, ids.dtype.shape[0])[None, :]

    if weights is not None:
        for route in ntl.static_range(2):
            expert = ntl.cast(ntl.max(ntl.where(routes == route, chosen, -1)), ntl.int64)
            served = (expert >= 0) & (expert < ends.source.shape[0])
            at = expert * weights.source.shape[1] + ntl.program_id(0) * share
            cache.prefetch(weights.source.data_ptr() + at, ntl.where(served, share, 0))

    before = ntl.sum(ntl.cast((chosen >= 0) & (chosen < experts), ntl.int32), 1)
    hits = ntl.cast((chosen >= 0) & (chosen == experts), ntl.int32)
    places = ntl.where(hits == 1, before[:, None] + ntl.cumsum(hits, 1) - 1, -1)
    order.source[places] = routes
    ends = before + ntl.sum(hits, 1)


def premake(*, experts: int, top_k: int, map_size: int, size: int, group: int, block: int) -> Pair:
    """One `block` holds all the routes. `ends` gets each expert's end in `order`.

    `weights` is contiguous and aligned to 16 bytes, with `size` bytes for each expert.
    """
    share = min(size, _MOST_FETCHED) // -(-experts // group) // 16 * 16
    tensors = (
        Tensor(shape=(experts,), name="ends"),
        Tensor(shape=(None, top_k), other=-1, name="ids"),
        optional(Tensor(shape=(map_size or 1,), other=-1, name="expert_map")),
        Tensor(1, name="order"),
        optional(Tensor(shape=(experts, size), name="weights")),
        *constants(share=share),
    )

    return functools.partial(arrangement, group=group, block=block), application, tensors
