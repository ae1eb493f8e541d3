"""The decoder of all the FP8 casts."""

import torch

from ntops_quant import checks, runtime, views
from ntops_quant.formats import scales
from ntops_quant.formats.operands import Scaled
from ntops_quant.layers.cast import decode_blocks


@runtime.public
def fp8_dequant(
    q: torch.Tensor,
    scale: torch.Tensor,
    *,
    block: tuple[int, int] = (-1, -1),
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """Return `q * scale`, computed in fp32 and rounded once.

    Args:
        q: e4m3 or e5m2, with any strides.
        scale: fp32 or E8M0, with any strides, shaped as the cast returned it.
        block: What one scale covers: `(-1, -1)` for the per-tensor cast, `(1, -1)` per token,
            `(1, group_size)` per group, or the per-block cast's `block`.
        out_dtype: bf16, fp16 or fp32.
    """
    checks.tensor("q", q, checks.FP8_FORMATS)
    checks.block("block", block)
    checks.choice("out_dtype", out_dtype, checks.FLOATS)
    checks.tensor("scale", scale, scales.DTYPES, device=q.device)
    per_tensor = scales.is_per_tensor(scale, block)

    if not per_tensor:
        checks.rows("q", q, checks.FP8_FORMATS)
        scales.check("scale", scale, "q", q, block)

    y = runtime.empty(q, q.shape, dtype=out_dtype)

    if not runtime.computes(y):
        return y

    codes, scale, height = q, scales.stored(scale), 1

    if per_tensor:
        codes = views.elements(codes)
        scale = scale.view(1, 1).expand(codes.numel() // codes.shape[-1], 1)
    elif block[0] == 1 or scale.shape[-2] == 1:
        # A matrix's rows share the scales of its only row of blocks, however tall those are.
        codes, scale = views.rows(codes), views.rows(scale.expand(*q.shape[:-1], -1))
    else:
        height = block[0]
        scale = scale[None] if q.ndim == 2 else scale

    group = checks.group_size("block", block[1], codes.shape[-1])
    decode_blocks(y, Scaled(codes, scale, (height, group)))

    return y
