"""E2M1 codes in Torch, for quantizing and decoding a checkpoint's weights. Even columns are low."""

import itertools

import torch

_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def encode(values: torch.Tensor) -> torch.Tensor:
    sizes, codes = values.abs(), values.signbit().byte() << 3

    # A tie goes to the even code.
    for code, (low, high) in enumerate(itertools.pairwise(_SIZES)):
        codes += sizes >= (low + high) / 2 if code % 2 else sizes > (low + high) / 2

    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode(pairs: torch.Tensor) -> torch.Tensor:
    table = torch.tensor([*_SIZES, *(-size for size in _SIZES)], dtype=torch.float32)

    return table.to(pairs.device)[torch.stack([pairs & 15, pairs >> 4], -1).int()].flatten(-2)
