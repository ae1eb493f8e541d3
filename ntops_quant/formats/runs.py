"""Reorders 4-bit codes into the order in which the tensor cores read them, and back.

Row `n` is `(slab, half, line)` of sizes `(N/16, 2, 8)`. Column `k` is `(chunk, group, pair, lane,
side)` of sizes `(K/64, 2, 4, 4, 2)`. A thread of `wgmma`'s left operand holds one `(line, lane)`.
The words are `[E, chunk, (slab, line, lane, half, group)]`, and each holds four pairs.
"""

import collections
from collections.abc import Callable

import torch
import torch.nn.functional as F

# For the byte of each of a word's four pairs, where its eight bits lie in the word.
Bits = list[list[int]]
Step = Callable[[torch.Tensor], torch.Tensor]

_BYTES_AT_ONCE = 1 << 23  # This bounds the scratch memory.


def pack(
    stored: torch.Tensor, places: Bits, n: int, k: int, read: Step = lambda x: x
) -> torch.Tensor:
    """`read` turns some experts of `stored` into `[E, N, K/2]` bytes, the even column low."""
    pairs, slabs, chunks = k // 2, -(-n // 16), -(-k // 64)
    words = stored.new_empty((len(stored), chunks, slabs * 128), dtype=torch.int32)

    for some in batches(len(stored), n * pairs):
        codes = F.pad(read(stored[some]), (0, -pairs % 32, 0, -n % 16))
        codes = codes.reshape(-1, slabs, 2, 8, chunks, 2, 4, 4).permute(0, 4, 1, 3, 7, 2, 5, 6)
        moves = enumerate(place for bits in places for place in bits)
        words[some] = _moved(codes.flatten(2).view(torch.int32), dict(moves))

    return words


def unpack(
    words: torch.Tensor, places: Bits, n: int, k: int, write: Step = lambda x: x
) -> torch.Tensor:
    """Undo `pack`. `write` turns some experts' bytes into the checkpoint's layout."""
    (experts, chunks, _), stored = words.shape, words
    moves = {place: 8 * i + j for i, bits in enumerate(places) for j, place in enumerate(bits)}

    for some in batches(experts, n * k // 2):
        codes = _moved(words[some], moves).view(torch.uint8).unflatten(2, (-1, 8, 4, 2, 2, 4))
        codes = codes.permute(0, 2, 5, 3, 1, 6, 7, 4).reshape(len(codes), -1, chunks * 32)
        part = write(codes[:, :n, : k // 2])
        stored = stored if some.start else part.new_empty((experts, *part.shape[1:]))
        stored[some] = part

    return stored


def batches(experts: int, expert_bytes: int) -> list[slice]:
    """Return the runs of experts to pack at a time."""
    size = max(1, _BYTES_AT_ONCE // expert_bytes)

    return [slice(first, first + size) for first in range(0, experts, size)]


def _moved(words: torch.Tensor, moves: dict[int, int]) -> torch.Tensor:
    """Move each bit of int32 words to another place. Those that go equally far go together."""
    masks: dict[int, int] = collections.defaultdict(int)
    result, part = torch.zeros_like(words), torch.empty_like(words)

    for old, new in moves.items():
        masks[new - old] += -(1 << 31) if new == 31 else 1 << new

    for distance, mask in masks.items():
        shift = torch.bitwise_left_shift if distance > 0 else torch.bitwise_right_shift
        result |= shift(words, abs(distance), out=part).bitwise_and_(mask)

    return result
