"""T4: MLA's RoPE, fused with the write to the paged KV cache."""

import torch

from ntops_quant import checks, runtime, tuning
from ntops_quant.kernels.mla_rope_cache import premake

_LAYOUTS = {
    "auto": "auto",
    "fp8": "e4m3",
    "fp8_e4m3": "e4m3",
    "fp8_e5m2": "e5m2",
    "fp8_ds_mla": "ds_mla",
}


@runtime.public(writes=("q_pe", "k_pe", "kv_cache"))
def mla_rope_cache(
    positions: torch.Tensor,
    q_pe: torch.Tensor | None,
    k_pe: torch.Tensor,
    kv_c: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache: torch.Tensor,
    *,
    is_neox: bool = False,
    kv_cache_dtype: str = "auto",
    kv_cache_scale: torch.Tensor | None = None,
) -> None:
    """Rotate `q_pe` and `k_pe` in place, and write `kv_c` and the rotated `k_pe` to `kv_cache`.

    Args:
        positions: `[T]` in int64 or int32. A position outside the table rotates to zeros.
        q_pe: `[T, heads, R]` with any strides, or `None` for the keys alone. Overwritten.
        k_pe: `[T, R]` or `[T, 1, R]` in bf16, fp16 or fp32, with any strides. Overwritten.
        kv_c: `[T, L]`.
        cos_sin_cache: `[P, R]`, cosines and then sines, in the keys' dtype or fp32.
        slot_mapping: `[S]` with `S <= T`. A token with no slot inside the cache is not stored.
        kv_cache: `[blocks, block_size, entry]`. Only the slots named are overwritten.
        is_neox: Pair value `i` with `i + R/2` if true, and `2i` with `2i + 1` if false.
        kv_cache_dtype: "auto" stores `L + R` values. "fp8" or "fp8_e4m3", and "fp8_e5m2", store
            `L + R` bytes of `value / kv_cache_scale`. "fp8_ds_mla" stores 656 bytes: 512 e4m3
            codes, four fp32 scales, and 64 bf16 keys.
        kv_cache_scale: One fp32 element, for the scaled FP8 caches. The others ignore it.
    """
    checks.choice("kv_cache_dtype", kv_cache_dtype, _LAYOUTS)
    layout = _LAYOUTS[kv_cache_dtype]
    checks.tensor("k_pe", k_pe, checks.FLOATS)
    k = k_pe[:, 0] if k_pe.ndim == 3 and k_pe.shape[1] == 1 else k_pe
    _check_tokens(positions, q_pe, k, kv_c, cos_sin_cache, slot_mapping)
    _check_cache(kv_cache, layout, k, kv_c.shape[1])
    scale = None

    if layout in ("e4m3", "e5m2"):
        if kv_cache_scale is None:
            checks.fail("kv_cache_scale", "be given for a scaled FP8 cache", None)

        checks.single("kv_cache_scale", kv_cache_scale, k.device)
        scale = kv_cache_scale.view(1)

    if not runtime.computes(k):
        return

    heads = 0 if q_pe is None else q_pe.shape[1]
    cache_latent, cache_scales, cache_k = _fields(kv_cache, layout, kv_c.shape[1])
    target = runtime.target_of(k.device)
    runtime.kernel(
        premake,
        target,
        heads=heads or 1,
        rotary=k.shape[1],
        latent=kv_c.shape[1],
        page=kv_cache.shape[1],
        neox=bool(is_neox),
        layout=layout,
        native=target.fp8_dot,
        **tuning.mla_rope_cache(heads or 1)._asdict(),
    )(
        q=q_pe if heads else None,
        k=k,
        latent=kv_c,
        position=positions,
        slot=slot_mapping,
        table=cos_sin_cache,
        cache_k=cache_k,
        cache_latent=cache_latent,
        cache_scales=cache_scales,
        scale=scale,
    )


def _check_tokens(
    positions: torch.Tensor,
    q_pe: torch.Tensor | None,
    k_pe: torch.Tensor,
    kv_c: torch.Tensor,
    table: torch.Tensor,
    slots: torch.Tensor,
) -> None:
    checks.tensor("k_pe", k_pe, checks.FLOATS, ("T", "R"), why=" or (T, 1, R)")
    checks.writable("k_pe", k_pe)
    (tokens, rotary), dtype, device = k_pe.shape, k_pe.dtype, k_pe.device

    if rotary == 0 or rotary % 2:
        checks.fail("k_pe", "have a positive, even width", rotary)

    if q_pe is not None:
        checks.tensor("q_pe", q_pe, (dtype,), (tokens, "heads", rotary), device)
        checks.writable("q_pe", q_pe)

    checks.tensor("positions", positions, checks.INDICES, (tokens,), device)
    checks.tensor("kv_c", kv_c, (dtype,), (tokens, "L"), device)
    checks.tensor(
        "cos_sin_cache", table, dict.fromkeys((dtype, torch.float32)), ("P", rotary), device
    )
    checks.tensor("slot_mapping", slots, checks.INDICES, ("S",), device)

    if kv_c.shape[1] == 0:
        checks.fail("kv_c", "have a positive width", 0)

    if slots.shape[0] > tokens:
        checks.fail("slot_mapping", f"have at most {tokens} slots, one for each token", len(slots))


def _check_cache(cache: torch.Tensor, layout: str, k: torch.Tensor, latent: int) -> None:
    rotary = k.shape[1]

    if layout == "ds_mla" and (latent, rotary) != (512, 64):
        expected = "have widths 512 and 64 for an 'fp8_ds_mla' cache"
        checks.fail("kv_c` and `k_pe", expected, f"{latent} and {rotary}")

    fp8 = torch.float8_e5m2 if layout == "e5m2" else torch.float8_e4m3fn
    dtypes = (k.dtype,) if layout == "auto" else (torch.uint8, fp8)
    entry = 656 if layout == "ds_mla" else latent + rotary
    checks.tensor("kv_cache", cache, dtypes, ("blocks", "block_size", entry), k.device)
    checks.writable("kv_cache", cache)

    if cache.shape[1] == 0:
        checks.fail("kv_cache", "have a positive block size", 0)

    if layout == "ds_mla":
        checks.word_aligned("kv_cache", cache)


def _fields(cache: torch.Tensor, layout: str, latent: int) -> tuple[torch.Tensor | None, ...]:
    """Return views of the entries' latent values, scales and keys."""
    if layout != "auto":
        cache = cache.view(torch.uint8)

    if layout != "ds_mla":
        return cache[..., :latent], None, cache[..., latent:]

    return (
        cache[..., :512],
        cache[..., 512:528].view(torch.float32),
        cache[..., 528:].view(torch.bfloat16),
    )
