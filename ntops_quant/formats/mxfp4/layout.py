"""The order of MXFP4's packed scales."""

import torch


def pack_scales(scales: torch.Tensor) -> torch.Tensor:
    experts, n, groups = scales.shape
    scales = scales.reshape(experts, n // 16, 2, 8, groups // 2, 2).permute(0, 4, 1, 3, 2, 5)

    return scales.flatten().view(torch.int32).view(experts, groups // 2, -1)


def unpack_scales(scales: torch.Tensor) -> torch.Tensor:
    experts, chunks, _ = scales.shape
    scales = scales.view(torch.uint8).view(experts, chunks, -1, 8, 2, 2).permute(0, 2, 4, 3, 1, 5)

    return scales.reshape(experts, -1, chunks * 2)
