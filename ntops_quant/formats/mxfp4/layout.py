"""Where MXFP4's bits lie in the words of `runs.py`, and the order of its scales."""

import torch

# For each pair, how far left the decoder rotates a word to bring its codes to `_PLACES`. The lowest
# bit of the last pair would collide with the first pair, so it lies a byte higher.
_ROTATIONS = ((6, 6, 6, 6), (2, 2, 2, 2), (-4, -4, -4, -4), (-8, 0, 0, 0))
_PLACES = (6, 7, 8, 15)  # A code's four bits in a bf16 worth code * 2^-126.

# For each byte of a word's four pairs, where its eight bits lie in the word.
BITS = [
    [
        (place + 16 * side - turn) % 32
        for side in (0, 1)
        for place, turn in zip(_PLACES, turns, strict=True)
    ]
    for turns in _ROTATIONS
]


def pack_scales(scales: torch.Tensor) -> torch.Tensor:
    experts, n, groups = scales.shape
    scales = scales.reshape(experts, n // 16, 2, 8, groups // 2, 2).permute(0, 4, 1, 3, 2, 5)

    return scales.flatten().view(torch.int32).view(experts, groups // 2, -1)


def unpack_scales(scales: torch.Tensor) -> torch.Tensor:
    experts, chunks, _ = scales.shape
    scales = scales.view(torch.uint8).view(experts, chunks, -1, 8, 2, 2).permute(0, 2, 4, 3, 1, 5)

    return scales.reshape(experts, -1, chunks * 2)
