"""Adds up each token's routes in fp32, in the order of its ids, less those without an expert.

A program owns `block` elements of one token's result.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.language import Pair, constants, indexed, optional


def arrangement(y, routes, ids, expert_map, experts, block):
    y = y.tile((1, block))
    routes = routes.tile((1, 1, block)).tile((1, -1, 1)).squeeze(1)
    routes.dtype = routes.dtype.squeeze((0, 2))
    routes.dtype.dtype = routes.dtype.dtype.squeeze(0)
    ids = ids.tile((1, 1))
    ids.dtype = ids.dtype.squeeze((0, 1))
    ids = ids.tile((1, -1)).expand((-1, y.shape[1]))
    ids.dtype = ids.dtype.squeeze(0)

    return y, routes, ids, indexed(expert_map), experts


def application(y, routes, ids, expert_map, experts):
    total = ntl.zeros(y.shape, dtype=ntl.float32)

    for i in ntl.static_range(routes.shape[0]):
        choice = i // (routes.shape[0] // ids.shape[0])
        expert = ids[choice]
        expert = expert if expert_map is None else expert_map.source[expert]
        served = (expert >= 0) & (expert < experts)

        # With a map most routes are another rank's, so skipping their loads pays for the wait.
        route = i if expert_map is None else ntl.where(served, i, -1)
        total += ntl.where(served, ntl.cast(routes[route], ntl.float32), 0.0)

    y = total


def premake(*, experts: int, n: int, top_k: int, splits: int, map_size: int, block: int) -> Pair:
    tensors = (
        Tensor(shape=(None, n), name="y"),
        Tensor(shape=(None, top_k * splits, n), name="routes"),
        Tensor(shape=(None, top_k), name="ids"),
        optional(Tensor(shape=(map_size or 1,), other=-1, name="expert_map")),
        *constants(experts=experts),
    )

    return functools.partial(arrangement, block=block), application, tensors
