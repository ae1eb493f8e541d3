"""Grouped GEMM of 16-bit activations and MXFP4 weights: `y[m] = x[m] @ W[e(m)].T + bias[e(m)]`.

A program owns `block_n` rows of one expert's weights and a tile of that expert's rows of `x`, which
it finds by itself. The weights are the left operand: they are decoded in registers and stay there,
and a few tokens fill the narrow side of the tensor core.

In an expert layer, a row stands for a route: one of a token's `top` choices. The "gate_up" role
reads the route's token and applies the activation. The "down" role applies the route's weight, and
writes to the route's own row.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Symbol, Tensor

from ntops_quant.formats import mxfp4_tile, scaling
from ntops_quant.kernels.device import activation, register_dot
from ntops_quant.language import Pair, constants, contiguous, indexed, segments


def arrangement(
    words, scales, tops, bias, x, y, ends, order, ids, expert_map, route_weights, tiles, *rest,
    block_n, block_k, splits, steps,
):  # fmt: skip
    # Gate and up rows that lie in two halves are two parts, and a program takes from each alike.
    parts = tops.shape[1]

    def by_expert_and_step(tensor, size):
        tensor = tensor.tile((1, block_k // 64, parts, size // parts))
        tensor.dtype = tensor.dtype.squeeze(0)
        tensor = tensor.tile((-1, steps, 1, 1))
        tensor.dtype = tensor.dtype.squeeze((2, 3))

        return tensor.squeeze(2).expand((Symbol(tiles.name), -1, -1))

    def by_expert(tensor):
        tensor = tensor.tile((1, parts, block_n // parts))
        tensor.dtype = tensor.dtype.squeeze(0)
        tensor = tensor.tile((-1, 1, 1))
        tensor.dtype = tensor.dtype.squeeze((1, 2))

        return tensor.expand((Symbol(tiles.name), splits, -1))

    return (
        by_expert_and_step(words, block_n * 8),
        by_expert_and_step(scales, block_n // 2),
        by_expert(tops),
        by_expert(bias),
        *map(indexed, (x, y, ends, order, ids, expert_map, route_weights)),
        tiles,
        *rest,
    )


def application(
    words, scales, tops, bias, x, y, ends, order, ids, expert_map, route_weights, tiles,
    alpha, limit, across, splits, block_n, block_k, heights, mains, span, top, locating, mapped,
    role, act, relative, has_bias, ptx, overlap,
):  # fmt: skip
    width: ntl.constexpr = block_n // 2 if role == "gate_up" else block_n
    tile = ntl.program_id(0) // (across * splits)
    split = ntl.program_id(0) // across % splits
    columns = ntl.program_id(0) % across * width + ntl.arange(0, width)[None, :]
    total_rows, batch = y.source.shape[1] // splits, 0

    if locating == "uniform":
        expert, first, count = segments.locate_uniform(tile, total_rows, mains[0], heights[0])
        batch = expert
    elif locating == "ends":
        index = ntl.arange(0, span)
        starts, stops = ends.source[index - 1], ends.source[index]
        expert, first, count = segments.locate(
            tile, starts, stops, total_rows, mains[0], heights[0]
        )
    else:
        index = ntl.arange(0, heights[0])
        chosen = ids.source[index // top, index % top]
        chosen = expert_map.source[chosen] if mapped else chosen
        expert, first, count = segments.locate_route(tile, chosen, words.shape[0])

    count = segments.warp_uniform(count, ptx)

    # A tile takes the lowest height that holds its rows. A height that is no power of two has an
    # upper and a lower part, which share the decoded weights.
    for i in ntl.static_range(len(mains) - 1, -1, -1):
        if (count <= heights[i]) & (count > heights[i + 1]):
            upper_rows = segments.rows(first, count, 0, mains[i])
            lower_rows = segments.rows(first, count, mains[i], heights[i] - mains[i] or 16)

            if role == "gate_up":
                if locating == "ends":
                    upper_rows, lower_rows = order.source[upper_rows], order.source[lower_rows]

                # The division rounds towards zero, and -1 must stay -1.
                upper_rows, lower_rows = (
                    (upper_rows + top) // top - 1,
                    (lower_rows + top) // top - 1,
                )

            # Low tiles hide the wait for these behind the loop; tall ones need the registers.
            if mains[i] < 128:
                top_bytes, shift = ntl.ravel(tops[expert]), ntl.ravel(bias[expert])

            upper = ntl.zeros((block_n, upper_rows.shape[0]), dtype=ntl.float32)
            lower = ntl.zeros((block_n, lower_rows.shape[0]), dtype=ntl.float32)

            for k in range(words.shape[1]):
                register_dot.begin_step(ptx and overlap)
                depth = (split * words.shape[1] + k) * block_k + ntl.arange(0, block_k)
                inputs = x.source[batch, upper_rows[:, None], depth[None, :]]
                codes, factors = words[expert, k], scales[expert, k]

                if relative:
                    weights = mxfp4_tile.decode_relative(codes, factors, inputs.dtype, ptx)
                else:
                    weights = mxfp4_tile.decode_absolute(codes, factors, top_bytes)

                upper = register_dot.accumulate(upper, weights, inputs, ptx, overlap)

                if heights[i] > mains[i]:
                    more = x.source[batch, lower_rows[:, None], depth[None, :]]
                    lower = register_dot.accumulate(lower, weights, more, ptx, overlap)

            if mains[i] >= 128:
                top_bytes, shift = ntl.ravel(tops[expert]), ntl.ravel(bias[expert])

            for part in ntl.static_range(2 if heights[i] > mains[i] else 1):
                total = lower if part else upper
                rows = segments.rows(first, count, part * mains[i], total.shape[1])

                if relative:
                    total *= (scaling.decode_e8m0(top_bytes) * 0.5)[:, None]

                if has_bias:
                    total += ntl.where(split == 0, ntl.cast(shift, ntl.float32), 0.0)[:, None]

                if role == "gate_up":
                    total = activation.glu(total, act, alpha, limit)
                elif role == "down":
                    rows = order.source[rows] if locating == "ends" else rows
                    total *= ntl.cast(route_weights.source[rows // top, rows % top], ntl.float32)
                    rows = rows * splits + split

                y.source[batch, rows[:, None], columns] = ntl.trans(total)


def premake(
    *,
    experts: int,
    n: int,
    k: int,
    top: int,
    map_size: int,
    locating: str,
    role: str,
    act: str,
    relative: bool,
    has_bias: bool,
    ptx: bool,
    heights: tuple[int, ...],
    block_n: int,
    block_k: int,
    splits: int,
    overlap: bool,
) -> Pair:
    """`tiles` bounds the number of row tiles, and `locating` says how a program finds its own.

    - "uniform": `x` is `[E, M, K]`. Otherwise it is `[1, M, K]`.
    - "ends": the rows are sorted by expert. In a layer, `order` has the route of each.
    - "ids": one tile spans all the routes, unsorted. `expert_map` applies if it has a `map_size`.

    `heights` descend, and each is a power of two, or the sum of two, from 16 on. Only the
    "down" role can have `splits` of K: route `r` then has the rows from `r * splits` on in `y`.
    """
    batch, parts = experts if locating == "uniform" else 1, 2 if act == "silu" else 1
    chunks, slabs = -(-k // 64), -(-n // 16) // parts
    mains = tuple(1 << height.bit_length() - 1 for height in heights)
    tensors = (
        contiguous(Tensor(shape=(experts, chunks, parts, slabs * 128), other=0, name="words")),
        contiguous(Tensor(shape=(experts, chunks, parts, slabs * 8), other=0, name="scales")),
        Tensor(shape=(experts, parts, n // parts), name="tops"),
        Tensor(shape=(experts, parts, n // parts), name="bias"),
        Tensor(shape=(batch, None, k), other=0, name="x"),
        Tensor(shape=(batch, None, n // 2 if role == "gate_up" else n), name="y"),
        Tensor(shape=(experts,), other=0, name="ends"),
        Tensor(1, other=-1, name="order"),
        Tensor(shape=(None, top), other=-1, name="ids"),
        Tensor(shape=(map_size or 1,), other=-1, name="expert_map"),
        Tensor(shape=(None, top), name="route_weights"),
        *(Tensor(0, name=name) for name in ("tiles", "alpha", "limit")),
        *constants(across=-(-n // block_n), splits=splits, block_n=block_n, block_k=block_k),
        *constants(heights=(*heights, 0), mains=mains),
        *constants(span=1 << (experts - 1).bit_length(), top=top, locating=locating),
        *constants(mapped=map_size > 0, role=role, act=act, relative=relative, has_bias=has_bias),
        *constants(ptx=ptx, overlap=overlap),
    )

    tiles = {"block_n": block_n, "block_k": block_k, "splits": splits}

    return (
        functools.partial(arrangement, **tiles, steps=-(-k // (block_k * splits))),
        application,
        tensors,
    )
