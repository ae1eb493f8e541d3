"""The INT4 casts."""

import torch

from ntops_quant.reference import formats


def int4_quant(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    *,
    group_size: int = 128,
    encoding: str = "signed",
) -> tuple[torch.Tensor, torch.Tensor]:
    if scale is None:
        scale = formats.divide(formats.block_amax(x, (1, group_size)), 7.5)
        scale = scale.masked_fill(scale == 0, 2**-23)

    values = x.float() / formats.per_element(scale, x.shape, (1, group_size))
    integers = values.nan_to_num(0).clamp(-8, 7).round().int()
    codes = integers % 16 if encoding == "signed" else integers + 8

    return formats.pack_nibbles(torch.nn.functional.pad(codes, (0, -x.shape[-1] % 128))), scale


def int4_dequant(
    packed: torch.Tensor,
    scale: torch.Tensor,
    *,
    cols: int,
    group_size: int = 128,
    encoding: str = "signed",
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    codes = formats.unpack_nibbles(packed)[..., :cols]
    integers = (codes + 8) % 16 - 8 if encoding == "signed" else codes - 8

    return (integers * formats.per_element(scale, codes.shape, (1, group_size))).to(out_dtype)
