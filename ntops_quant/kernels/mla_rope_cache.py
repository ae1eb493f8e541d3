"""MLA's RoPE, in place, fused with the write to the paged KV cache.

A program owns `block_heads` query heads of one token. The token's first program also owns its key
and its cache entry; for the others, those tiles are padding.
"""

import functools

import ninetoothed.language as ntl
from ninetoothed import Tensor

from ntops_quant.formats import scaling
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.kernels.device import rope
from ntops_quant.language import Pair, constants, indexed, is_absent, optional


def arrangement(
    q, k, latent, position, slot, table, cache_k, cache_latent, cache_scales, scale, *flags,
    block_heads, part,
):  # fmt: skip
    # A rotated row is one part or, with NeoX pairs, two halves.
    q = q.tile((1, block_heads, part)).tile((1, 1, -1)).squeeze(2)
    q.dtype = q.dtype.squeeze((0, 1))
    q.dtype.dtype = q.dtype.dtype.squeeze(0)
    k = k.tile((1, part)).tile((1, -1))
    k.dtype = k.dtype.squeeze(0)
    tokens, blocks = (k if is_absent(q) else q).shape

    def for_first_program(tensor):
        return tensor.pad(((0, 0), (0, blocks - 1)))

    def one_per_token(tensor):
        tensor = tensor.tile((1,))
        tensor.dtype = tensor.dtype.squeeze(0)

        return tensor.unsqueeze(1)

    def all_rows(tensor, size=-1):
        # The application picks its row by position or slot.
        tensor = tensor.flatten(end_dim=-1).tile((1, size)).tile((-1, -1), strides=(1, 1))

        return tensor.expand((tokens, blocks))

    return (
        q,
        for_first_program(k),
        for_first_program(latent.tile((1, -1))),
        one_per_token(position).expand((-1, blocks)),
        for_first_program(one_per_token(slot)),
        all_rows(table, table.shape[1] // 2),
        all_rows(cache_k, part),
        all_rows(cache_latent),
        all_rows(cache_scales),
        indexed(scale),
        *flags,
    )


def application(
    q, k, latent, position, slot, table, cache_k, cache_latent, cache_scales, scale,
    neox, layout, native,
):  # fmt: skip
    # All loads come first, so that they are in flight together. Unused ones compile away.
    row, entry, divisor = position, slot, scale.source[0]
    q0, q1, k0, k1, values = q[0], q[1], k[0], k[1], latent
    cos, sin = table[row, 0], table[row, 1]

    if q is not None:
        if neox:
            q0, q1 = rope.rotate(q0, q1, cos, sin)
        else:
            q0 = rope.rotate_adjacent(q0, cos, sin)

    if neox:
        k0, k1 = rope.rotate(k0, k1, cos, sin)
    else:
        k0 = rope.rotate_adjacent(k0, cos, sin)

    # Several warps read the same key, and all must have read it before one overwrites it.
    ntl.debug_barrier()
    k[0] = k0

    if neox:
        k[1] = k1

    q[0] = q0

    if neox:
        q[1] = q1

    if entry < 0:
        return

    if layout == "ds_mla":
        groups = ntl.reshape(values, (4, 128))
        largest = scaling.amax(groups)[:, None]
        scales = scaling.ceil_pow2(ntl.maximum(ntl.div_rn(largest, 448.0), 1e-4))
        values = ntl.reshape(fp8.quantize_fp8(groups, scales, True, "e4m3", native), (1, 512))
        cache_scales[entry, 0] = ntl.reshape(scales, (1, 4))
    elif layout != "auto":
        values = fp8.quantize_fp8(values, divisor, False, layout, native)
        k0 = fp8.quantize_fp8(k0, divisor, False, layout, native)
        k1 = fp8.quantize_fp8(k1, divisor, False, layout, native)

    cache_latent[entry, 0] = values
    cache_k[entry, 0] = k0

    if neox:
        cache_k[entry, 1] = k1


def premake(
    *,
    heads: int,
    rotary: int,
    latent: int,
    page: int,
    block_heads: int,
    neox: bool,
    layout: str,
    native: bool,
) -> Pair:
    """`layout` is "auto", "e4m3", "e5m2" or "ds_mla"; `page` is the cache's block size."""
    tensors = (
        optional(Tensor(shape=(None, heads, rotary), name="q")),
        Tensor(shape=(None, rotary), name="k"),
        Tensor(shape=(None, latent), name="latent"),
        Tensor(1, name="position"),
        Tensor(1, other=-1, name="slot"),
        Tensor(shape=(None, rotary), other=0, name="table"),
        Tensor(shape=(None, page, rotary), name="cache_k"),
        Tensor(shape=(None, page, latent), name="cache_latent"),
        optional(Tensor(shape=(None, page, 4), name="cache_scales")),
        optional(Tensor(shape=(1,), name="scale")),
        *constants(neox=neox, layout=layout, native=native),
    )
    tiles = {"block_heads": block_heads, "part": rotary // 2 if neox else rotary}

    return functools.partial(arrangement, **tiles), application, tensors
