"""NVFP4 casts: groups of 16 E2M1 codes under one e4m3 scale, and an fp32 scale above those."""

import torch

from ntops_quant import checks, runtime, tuning, views
from ntops_quant.formats.nvfp4.weight import check, check_global_scale
from ntops_quant.kernels.casts import nvfp4
from ntops_quant.layers import cast


@runtime.public
def nvfp4_quant(
    x: torch.Tensor, global_scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return uint8 codes `[..., K/2]`, e4m3 scales `[..., K/16]` and the global scale.

    It rounds as ModelOpt does. For weights, the results are the arguments of `pack_nvfp4_weight`.

    Args:
        x: `[..., K]` in bf16, fp16 or fp32, with any strides. `K` is a multiple of 16.
        global_scale: As for `pack_nvfp4_weight`. By default it is `amax / 2688`, or 1 for zeros.
    """
    checks.rows("x", x, checks.FLOATS, multiple=16)
    *rows, width = x.shape

    if global_scale is not None:
        check_global_scale(global_scale, rows, x.device)
    elif runtime.computes(x):
        global_scale, target = runtime.empty(x, (), torch.float32), runtime.target_of(x.device)
        runtime.kernel(nvfp4.premake_global, target, span=cast.MOST_MAXIMA, warps=4)(
            global_scale=global_scale.view(1), maxima=cast.maxima(x)
        )
    else:
        global_scale = x.new_ones((), dtype=torch.float32)

    packed = runtime.empty(x, (*rows, width // 2), torch.uint8)
    scales = runtime.empty(x, (*rows, width // 16), torch.float8_e4m3fn)
    _launch(x, packed, scales, global_scale, quant=True)

    return packed, scales, global_scale


@runtime.public
def nvfp4_dequant(
    packed: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """Return `code * (scale * global_scale)` as `[..., K]`, computed in fp32 and rounded once.

    Args:
        packed: `[..., K/2]` in uint8, with any strides.
        scales: `[..., K/16]` in e4m3.
        global_scale: As for `pack_nvfp4_weight`.
        out_dtype: bf16, fp16 or fp32.
    """
    check(packed, scales, global_scale)
    checks.choice("out_dtype", out_dtype, checks.FLOATS)
    y = runtime.empty(packed, (*packed.shape[:-1], packed.shape[-1] * 2), out_dtype)
    _launch(y, packed, scales, global_scale, quant=False)

    return y


def _launch(
    values: torch.Tensor,
    packed: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor,
    quant: bool,
) -> None:
    if not runtime.computes(values):
        return

    run, target = scales.numel() // global_scale.numel(), runtime.target_of(values.device)
    values, packed, scales = views.groups(
        scales.shape[-1], values, packed, scales.view(torch.uint8)
    )
    tiles = tuning.cast(values.numel(), 16, quant, 4)
    runtime.kernel(
        nvfp4.premake,
        target,
        leading=views.leading(values, packed, scales),
        width=values.shape[-1],
        quant=quant,
        native=target.fp8_dot,
        block=tiles.block,
        warps=tiles.warps,
    )(values=values, packed=packed, scales=scales, global_scales=global_scale.reshape(-1), run=run)
