"""Reorders 4-bit codes into the order in which the tensor cores read them, and back.

Row `n` is `(slab, half, line)` of sizes `(N/16, 2, 8)`. Column `k` is `(chunk, group, pair, lane,
side)` of sizes `(K/64, 2, 4, 4, 2)`. A thread of `wgmma`'s left operand holds one `(line, lane)`.
The words are `[E, chunk, (slab, line, lane, half, group)]`, and each holds four pairs.
"""

import torch

# For the byte of each of a word's four pairs, where its eight bits lie in the word.
Bits = list[list[int]]

_BYTES_AT_ONCE = 1 << 23  # This bounds the scratch memory.


def pack_codes(blocks: torch.Tensor, places: Bits) -> torch.Tensor:
    """`blocks` is `[E, N, K/32, 16]` bytes, with the even column in the low nibble."""
    experts, n, groups, _ = blocks.shape
    pairs = blocks.reshape(experts, n // 16, 2, 8, groups // 2, 2, 4, 4).permute(
        6, 0, 4, 1, 3, 7, 2, 5
    )
    bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    tables = (bits << torch.tensor(places)[:, None, :]).sum(2).to(blocks.device, torch.int32)
    words = tables[0][pairs[0].int()]

    for table, pair in zip(tables[1:], pairs[1:], strict=True):
        words |= table[pair.int()]

    return words.flatten(2)


def unpack_codes(words: torch.Tensor, places: Bits) -> torch.Tensor:
    experts, chunks, _ = words.shape
    pairs = words.new_zeros((4, *words.shape), dtype=torch.uint8)

    for pair, bits in zip(pairs, places, strict=True):
        for bit, place in enumerate(bits):
            pair |= (words >> place & 1).to(torch.uint8) << bit

    pairs = pairs.view(4, experts, chunks, -1, 8, 4, 2, 2).permute(1, 3, 6, 4, 2, 7, 0, 5)

    return pairs.reshape(experts, -1, chunks * 2, 16)


def batches(experts: int, expert_bytes: int) -> list[slice]:
    """Return the runs of experts to pack at a time."""
    size = max(1, _BYTES_AT_ONCE // expert_bytes)

    return [slice(first, first + size) for first in range(0, experts, size)]
