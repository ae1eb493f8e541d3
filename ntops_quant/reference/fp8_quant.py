"""The FP8 casts. Each `*` and `/` is one fp32 operation, and their order decides the bytes."""

import torch

from ntops_quant.reference import formats
from ntops_quant.reference.formats import divide

Quantized = tuple[torch.Tensor, torch.Tensor]


def fp8_quant_per_tensor(
    x: torch.Tensor, scale: torch.Tensor | None = None, *, fmt: str = "e4m3", rounding: str = "even"
) -> Quantized:
    scale = divide(x.float().abs().max(), _largest(fmt)) if scale is None else scale.reshape(())
    values = (
        torch.zeros_like(x, dtype=torch.float32) if scale == 0 else x.float() * divide(1.0, scale)
    )
    q = _half_away(values) if rounding == "half_away" else formats.to_fp8(values, fmt)

    return q, torch.where(scale == 0, 1.0, scale).view(1)


def fp8_quant_per_token(
    x: torch.Tensor, *, fmt: str = "e4m3", scale_ub: torch.Tensor | None = None
) -> Quantized:
    amax = formats.block_amax(x, (1, -1))
    amax = amax if scale_ub is None else amax.minimum(scale_ub.reshape(()))
    scale = divide(amax, _largest(fmt)).clamp(min=1 / (_largest(fmt) * 512))

    return formats.to_fp8(x.float() / scale, fmt), scale


def fp8_quant_per_group(
    x: torch.Tensor,
    *,
    group_size: int = 128,
    fmt: str = "e4m3",
    eps: float = 1e-10,
    pow2_scale: bool = False,
) -> Quantized:
    scale = divide(formats.block_amax(x, (1, group_size)).clamp(min=eps), _largest(fmt))
    scale = formats.ceil_pow2(scale.clamp(min=1e-10)) if pow2_scale else scale
    values = x.float() / formats.per_element(scale, x.shape, (1, group_size))

    return formats.to_fp8(values, fmt), scale


def fp8_quant_per_block(
    x: torch.Tensor,
    *,
    block: tuple[int, int] = (128, 128),
    fmt: str = "e4m3",
    pow2_scale: bool = False,
) -> Quantized:
    scale = divide(formats.block_amax(x, block).clamp(min=1e-4), _largest(fmt))
    scale = formats.ceil_pow2(scale) if pow2_scale else scale
    values = x.float() * formats.per_element(divide(1.0, scale), x.shape, block)

    return formats.to_fp8(values, fmt), scale


def silu_mul_fp8(x: torch.Tensor, *, group_size: int = 128, pow2_scale: bool = False) -> Quantized:
    gate, up = x.chunk(2, -1)
    product = torch.nn.functional.silu(gate) * up

    return fp8_quant_per_group(product, group_size=group_size, pow2_scale=pow2_scale)


def fp8_dequant(
    q: torch.Tensor,
    scale: torch.Tensor,
    *,
    block: tuple[int, int] = (-1, -1),
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    if scale.numel() == 1:
        scale, block = scale.reshape(()), (1, 1)

    return (q.float() * formats.per_element(scale, q.shape, block)).to(out_dtype)


def _largest(fmt: str) -> float:
    return torch.finfo(formats.FP8[fmt]).max


def _half_away(values: torch.Tensor) -> torch.Tensor:
    """Give InfiniCore's bytes, by looking each magnitude up among the midpoints of the codes."""
    grid = (
        torch.arange(127, dtype=torch.uint8, device=values.device).view(torch.float8_e4m3fn).float()
    )
    size = values.abs().contiguous()
    codes = torch.bucketize(size, (grid[:-1] + grid[1:]) / 2, right=True)
    codes = torch.where(size < 2**-9, 0, torch.where(size < 2**-6, codes.clamp(max=7), codes))

    return (codes + 128 * (values < 0)).to(torch.uint8).view(torch.float8_e4m3fn)
