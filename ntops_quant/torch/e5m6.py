"""E5M6, the top 12 bits of fp16, with one scale for each row."""

import torch

from ntops_quant import checks, runtime, tuning, views
from ntops_quant.formats import scales
from ntops_quant.kernels.casts.e5m6 import premake_decode, premake_encode


@runtime.public
def e5m6_encode(x: torch.Tensor, *, pow2_scale: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Return TileKernels' bytes `[..., 3H/2]` and fp32 scales `[..., 1]`.

    Eight codes form a 96-bit number, the first code highest. It is stored as three little-endian
    words, the highest first.

    Args:
        x: `[..., H]` in bf16, fp16 or fp32, with any strides. `H` is a multiple of 8.
        pow2_scale: Round the scale, `max(amax, 1e-4) / 65024`, up to a power of two.
    """
    checks.rows("x", x, checks.FLOATS, multiple=8)
    *rows, width = x.shape
    words = runtime.empty(x, (*rows, width // 8 * 3), dtype=torch.int32)
    scale = scales.allocate(x, (*rows, 1))

    if runtime.computes(x):
        x = views.rows(x)
        runtime.kernel(
            premake_encode,
            runtime.target_of(x.device),
            leading=x.ndim - 1,
            width=width,
            pow2=bool(pow2_scale),
            **tuning.cast(x.numel(), width, True)._asdict(),
        )(x=x, words=views.rows(words), scales=views.rows(scale))

    return words.view(torch.uint8), scale


@runtime.public
def e5m6_decode(
    packed: torch.Tensor, scale: torch.Tensor, *, out_dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    """Decode what `e5m6_encode` returned to `[..., H]`.

    Args:
        packed: `[..., 3H/2]` in uint8.
        scale: `[..., 1]` in fp32.
        out_dtype: bf16, fp16 or fp32.
    """
    checks.rows("packed", packed, (torch.uint8,), multiple=12)
    checks.word_aligned("packed", packed)
    *rows, width = *packed.shape[:-1], packed.shape[-1] // 12 * 8
    checks.tensor("scale", scale, (torch.float32,), (*rows, 1), packed.device)
    checks.choice("out_dtype", out_dtype, checks.FLOATS)
    y = runtime.empty(packed, (*rows, width), dtype=out_dtype)

    if runtime.computes(y):
        words, scale = views.rows(packed.view(torch.int32)), views.rows(scale)
        runtime.kernel(
            premake_decode,
            runtime.target_of(y.device),
            leading=views.leading(words, scale),
            width=width,
            **tuning.cast(y.numel(), width, False)._asdict(),
        )(y=views.rows(y), words=words, scales=scale)

    return y
