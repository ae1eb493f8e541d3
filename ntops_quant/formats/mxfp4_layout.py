"""Reorders MXFP4 codes and scales into the order in which the tensor cores read them, and back.

Row `n` is `(slab, half, line)` of sizes `(N/16, 2, 8)`. Column `k` is `(chunk, group, pair, lane,
side)` of sizes `(K/64, 2, 4, 4, 2)`. A thread of `wgmma`'s left operand holds one `(line, lane)`.
"""

import torch

# For each pair, how far left the decoder rotates a word to bring its codes to `_PLACES`. The lowest
# bit of the last pair would collide with the first pair, so it lies a byte higher.
_ROTATIONS = ((6, 6, 6, 6), (2, 2, 2, 2), (-4, -4, -4, -4), (-8, 0, 0, 0))
_PLACES = (6, 7, 8, 15)  # A code's four bits in a bf16 worth code * 2^-126.

# For each byte of a word's four pairs, where its eight bits lie in the word.
_BITS = [
    [
        (place + 16 * side - turn) % 32
        for side in (0, 1)
        for place, turn in zip(_PLACES, turns, strict=True)
    ]
    for turns in _ROTATIONS
]


def pack_codes(blocks: torch.Tensor) -> torch.Tensor:
    experts, n, groups, _ = blocks.shape
    pairs = blocks.reshape(experts, n // 16, 2, 8, groups // 2, 2, 4, 4).permute(
        6, 0, 4, 1, 3, 7, 2, 5
    )
    bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    tables = (bits << torch.tensor(_BITS)[:, None, :]).sum(2).to(blocks.device, torch.int32)
    words = tables[0][pairs[0].int()]

    for table, pair in zip(tables[1:], pairs[1:], strict=True):
        words |= table[pair.int()]

    return words.flatten(2)


def unpack_codes(words: torch.Tensor) -> torch.Tensor:
    experts, chunks, _ = words.shape
    pairs = words.new_zeros((4, *words.shape), dtype=torch.uint8)

    for pair, places in zip(pairs, _BITS, strict=True):
        for bit, place in enumerate(places):
            pair |= (words >> place & 1).to(torch.uint8) << bit

    pairs = pairs.view(4, experts, chunks, -1, 8, 4, 2, 2).permute(1, 3, 6, 4, 2, 7, 0, 5)

    return pairs.reshape(experts, -1, chunks * 2, 16)


def pack_scales(scales: torch.Tensor) -> torch.Tensor:
    experts, n, groups = scales.shape
    scales = scales.reshape(experts, n // 16, 2, 8, groups // 2, 2).permute(0, 4, 1, 3, 2, 5)

    return scales.flatten().view(torch.int32).view(experts, groups // 2, -1)


def unpack_scales(scales: torch.Tensor) -> torch.Tensor:
    experts, chunks, _ = scales.shape
    scales = scales.view(torch.uint8).view(experts, chunks, -1, 8, 2, 2).permute(0, 2, 4, 3, 1, 5)

    return scales.reshape(experts, -1, chunks * 2)
