"""E5M6, built byte by byte."""

import torch

from ntops_quant.reference import formats
from ntops_quant.reference.formats import divide


def e5m6_encode(x: torch.Tensor, *, pow2_scale: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    amax = formats.block_amax(x, (1, -1)).clamp(min=1e-4)
    scale = formats.ceil_pow2(divide(amax, 65024.0)) if pow2_scale else divide(amax, 65024.0)
    values = x.float() * (divide(1.0, scale) if pow2_scale else divide(65024.0, amax))

    nearest = values.half()
    toward_zero = nearest.view(torch.int16).int() % 65536 - (nearest.abs() > values.abs()).int()
    top, rest = toward_zero // 16, values.view(torch.int32) % 2**17
    codes = top + (rest + top % 2 > 2**16)

    # Two codes make three bytes, highest first; each word then turns little-endian.
    a, b = codes[..., 0::2], codes[..., 1::2]
    stream = torch.stack((a // 16, a % 16 * 16 + b // 256, b % 256), -1).flatten(-2)

    return _swap_bytes(stream).to(torch.uint8), scale


def e5m6_decode(
    packed: torch.Tensor, scale: torch.Tensor, *, out_dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    high, middle, low = _swap_bytes(packed.int()).unflatten(-1, (-1, 3)).unbind(-1)
    codes = torch.stack((high * 16 + middle // 16, middle % 16 * 256 + low), -1).flatten(-2)

    return ((codes * 16).to(torch.int16).view(torch.float16).float() * scale).to(out_dtype)


def _swap_bytes(stream: torch.Tensor) -> torch.Tensor:
    return stream.unflatten(-1, (-1, 4)).flip(-1).flatten(-2)
