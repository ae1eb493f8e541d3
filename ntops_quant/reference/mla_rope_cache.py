"""T4: rotate, build each token's cache entry, and scatter the entries."""

import torch

from ntops_quant.reference import formats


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
    cos, sin = cos_sin_cache[positions].float()[:, None].chunk(2, -1)
    half = k_pe.shape[-1] // 2
    left = slice(0, half) if is_neox else slice(0, None, 2)
    right = slice(half, None) if is_neox else slice(1, None, 2)

    for heads in (q_pe, k_pe if k_pe.ndim == 3 else k_pe[:, None]):
        if heads is not None:
            a, b = heads[..., left].float(), heads[..., right].float()
            heads[..., left], heads[..., right] = a * cos - b * sin, b * cos + a * sin

    entries = torch.cat((kv_c, k_pe.flatten(1)), 1)

    if kv_cache_dtype == "fp8_ds_mla":
        entries = _ds_mla_entries(kv_c, k_pe.flatten(1))
    elif kv_cache_dtype != "auto":
        assert kv_cache_scale is not None
        fmt = "e5m2" if kv_cache_dtype == "fp8_e5m2" else "e4m3"
        entries = formats.to_fp8(entries.float() / kv_cache_scale, fmt).view(torch.uint8)

    blocks, block_size, _ = kv_cache.shape
    stored = (slot_mapping >= 0) & (slot_mapping < blocks * block_size)
    slots = slot_mapping[stored].long()
    entries = entries[: len(slot_mapping)][stored]
    kv_cache.view(entries.dtype)[slots // block_size, slots % block_size] = entries


def _ds_mla_entries(kv_c: torch.Tensor, k_pe: torch.Tensor) -> torch.Tensor:
    groups = kv_c.float().unflatten(1, (4, 128))
    scales = formats.ceil_pow2(formats.divide(groups.abs().amax(2), 448.0).clamp(min=1e-4))
    codes = formats.to_fp8(groups / scales[..., None], "e4m3").flatten(1)

    return torch.cat(
        [t.contiguous().view(torch.uint8) for t in (codes, scales, k_pe.bfloat16())], 1
    )
