"""MXFP4 casts: groups of 32 E2M1 codes under one E8M0 scale."""

import torch

from ntops_quant import checks, runtime, tuning, views
from ntops_quant.kernels.casts.mxfp4 import premake


@runtime.public
def mxfp4_quant(x: torch.Tensor, *, scale_mode: str = "floor") -> tuple[torch.Tensor, torch.Tensor]:
    """Return uint8 codes `[..., K/2]`, the even column in the low nibble, and scales `[..., K/32]`.

    For `[E, N, K]` weights, these are the arguments of `pack_mxfp4_weight`.

    Args:
        x: `[..., K]` in bf16, fp16 or fp32, with any strides. `K` is a multiple of 32.
        scale_mode: "floor" is OCP's `2^(floor(log2(amax)) - 2)`. "even" doubles that where the
            significand of `amax` is 1.75 or more. "ceil" is the least scale that clips nothing.
    """
    checks.rows("x", x, checks.FLOATS, multiple=32)
    checks.choice("scale_mode", scale_mode, ("floor", "ceil", "even"))
    *rows, width = x.shape
    packed, scales = (runtime.empty(x, (*rows, width // per), dtype=torch.uint8) for per in (2, 32))
    _launch(x, packed, scales, scale_mode)

    return packed, scales


@runtime.public
def mxfp4_dequant(
    packed: torch.Tensor, scales: torch.Tensor, *, out_dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    """Decode to `[..., K]`. A scale byte of 255 gives 32 NaNs.

    Args:
        packed: `[..., K/2]` in uint8, with any strides.
        scales: `[..., K/32]` E8M0 bytes, as uint8 or `float8_e8m0fnu`.
        out_dtype: bf16, fp16 or fp32.
    """
    checks.rows("packed", packed, (torch.uint8,), multiple=16)
    *rows, pairs = packed.shape
    checks.tensor("scales", scales, checks.E8M0, (*rows, pairs // 16), packed.device)
    checks.choice("out_dtype", out_dtype, checks.FLOATS)
    y = runtime.empty(packed, (*rows, pairs * 2), dtype=out_dtype)
    _launch(y, packed, scales.view(torch.uint8), None)

    return y


def _launch(
    values: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, mode: str | None
) -> None:
    if not runtime.computes(values):
        return

    values, packed, scales = views.groups(scales.shape[-1], values, packed, scales)
    tiles = tuning.cast(values.numel(), 32, mode is not None, 4)
    runtime.kernel(
        premake,
        runtime.target_of(values.device),
        leading=views.leading(values, packed, scales),
        width=values.shape[-1],
        mode=mode,
        block=tiles.block,
        warps=tiles.warps,
    )(values=values, packed=packed, scales=scales)
