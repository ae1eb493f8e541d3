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

from ntops_quant.kernels import activation, mxfp4_tile, register_dot, scaling, segments
from ntops_quant.kernels.pair import Pair, constants, contiguous, indexed

# The parameters that may hold a TMA descriptor of `x`, with the height of each one's box.
BOXES = {f"box{height}": height for height in (16, 32, 64, 128, 256)}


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
    box16, box32, box64, box128, box256, alpha, limit,
    across, splits, block_n, block_k, heights, mains, span, top, locating, mapped, role, act, relative, has_bias,
    tma, ptx, overlap,
):  # fmt: skip
    height: ntl.constexpr = heights
    tall: ntl.constexpr = mains
    tile = ntl.program_id(0) // (across * splits)
    split = ntl.program_id(0) // across % splits
    batch, x_boxes = 0, (box16, box32, box64, box128, box256)

    if locating == "uniform":
        expert, first, count = segments.locate_uniform(
            tile, x.source.shape[1], tall[0], height[0] - tall[0]
        )
        batch = expert
    elif locating == "ends":
        index = ntl.arange(0, span)
        starts, total_rows = ends.source[index - 1], y.source.shape[1] // splits
        expert, first, count = segments.locate(
            tile, starts, ends.source[index], total_rows, tall[0], height[0] - tall[0]
        )
    else:
        index = ntl.arange(0, tall[0])
        chosen = ids.source[index // top, index % top]
        chosen = expert_map.source[chosen] if mapped else chosen
        expert, first, count = segments.locate_route(tile, chosen, words.shape[0])

    count = segments.warp_uniform(count, ptx)
    width: ntl.constexpr = block_n // 2 if role == "gate_up" else block_n
    columns = ntl.program_id(0) % across * width + ntl.arange(0, width)[None, :]

    # A tile takes the lowest of `heights` that holds its rows.
    for i in ntl.static_range(len(tall) - 1, -1, -1):
        if (count <= height[i]) & (count > height[i + 1]):
            main = segments.rows(first, count, 0, tall[i])
            extra = segments.rows(first, count, tall[i], max(height[i] - tall[i], 16))

            if role == "gate_up":
                main = main if locating == "ids" else order.source[main]
                extra = extra if locating == "ids" else order.source[extra]
                main, extra = (main + top) // top - 1, (extra + top) // top - 1

            # Low tiles hide the wait for these behind the loop; tall ones need the registers.
            if tall[i] < 128:
                top_bytes, shift = ntl.ravel(tops[expert]), ntl.ravel(bias[expert])

            main_total = ntl.zeros((block_n, main.shape[0]), dtype=ntl.float32)
            extra_total = ntl.zeros((block_n, extra.shape[0]), dtype=ntl.float32)

            for k in range(words.shape[1]):
                register_dot.begin_step(ptx and overlap)

                left = (split * words.shape[1] + k) * block_k

                if tma:
                    main_x = x_boxes[segments.box(tall[i])].load([first, left])
                    extra_x = x_boxes[segments.box(height[i] - tall[i])].load(
                        [first + tall[i], left]
                    )
                else:
                    main_x = x.source[batch, main[:, None], left + ntl.arange(0, block_k)[None, :]]
                    extra_x = x.source[
                        batch, extra[:, None], left + ntl.arange(0, block_k)[None, :]
                    ]

                if relative:
                    weights = mxfp4_tile.decode_relative(
                        words[expert, k], scales[expert, k], main_x.dtype, ptx
                    )
                else:
                    weights = mxfp4_tile.decode_absolute(
                        words[expert, k], scales[expert, k], top_bytes
                    )

                main_total = register_dot.accumulate(main_total, weights, main_x, ptx, overlap)

                if height[i] > tall[i]:
                    extra_total = register_dot.accumulate(
                        extra_total, weights, extra_x, ptx, overlap
                    )

            if tall[i] >= 128:
                top_bytes, shift = ntl.ravel(tops[expert]), ntl.ravel(bias[expert])

            for part in ntl.static_range(2 if height[i] > tall[i] else 1):
                total = extra_total if part else main_total
                rows = segments.rows(
                    first, count, part * tall[i], height[i] - tall[i] if part else tall[i]
                )

                if relative:
                    total *= (scaling.decode_e8m0(top_bytes) * 0.5)[:, None]

                if has_bias:
                    total += ntl.where(split == 0, ntl.cast(shift, ntl.float32), 0.0)[:, None]

                if role == "gate_up":
                    total = activation.glu(total, act, alpha, limit)
                elif role == "down":
                    rows = rows if locating == "ids" else order.source[rows]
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
    tma: bool,
    overlap: bool,
) -> Pair:
    """`tiles` bounds the number of row tiles, and `locating` says how a program finds its own.

    - "uniform": `x` is `[E, M, K]`. Otherwise it is `[1, M, K]`.
    - "ends": the rows are sorted by expert. In a layer, `order` has the route of each.
    - "ids": one tile spans all the routes, unsorted. `expert_map` applies if it has a `map_size`.

    `heights` descend, and each is a power of two, or the sum of two, from 16 on.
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
        *(Tensor(0, name=name) for name in ("tiles", *BOXES, "alpha", "limit")),
        *constants(across=-(-n // block_n), splits=splits, block_n=block_n, block_k=block_k),
        *constants(heights=(*heights, 0), mains=mains),
        *constants(span=1 << (experts - 1).bit_length(), top=top, locating=locating),
        *constants(mapped=map_size > 0, role=role, act=act, relative=relative, has_bias=has_bias),
        *constants(tma=tma, ptx=ptx, overlap=overlap),
    )

    tiles = {"block_n": block_n, "block_k": block_k, "splits": splits}

    return (
        functools.partial(arrangement, **tiles, steps=-(-k // (block_k * splits))),
        application,
        tensors,
    )
