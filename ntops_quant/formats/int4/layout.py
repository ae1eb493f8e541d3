"""INT4 checkpoints' layouts, to and from a plain one; and the order of the packed scales.

Plain codes are `[..., N, K/2]` bytes of unsigned nibbles, the even column low. Plain scales and
zero points are `[..., N, groups]`.
"""

import torch
import torch.nn.functional as F

LAYOUTS = ("ntops", "compressed-tensors", "gptq", "awq", "gptq_v2")
EIGHTS = 0x88888888 - 2**32  # An int32 of eight zero points.

# Where a pair's bits lie in a word of `runs.py`: one mask then leaves a code in each half.
BITS = [[4 * pair + 16 * side + bit for side in (0, 1) for bit in range(4)] for pair in range(4)]

_AWQ = [0, 2, 4, 6, 1, 3, 5, 7]  # The row that each nibble of a word holds.
_AWQ_BACK = [_AWQ.index(row) for row in range(8)]


def sizes(packed: torch.Tensor, layout: str) -> tuple[int, int]:
    """Return N and K."""
    down, across = packed.shape[-2:]

    if layout == "awq":
        return across * 8, down

    return (across, down * 8) if is_transposed(layout) else (down, across * 2 * packed.itemsize)


def is_transposed(layout: str) -> bool:
    """Say whether the scales and zero points have the groups before the rows."""
    return layout in ("gptq", "gptq_v2", "awq")


def read_codes(packed: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "awq":
        return _bytes(_nibbles(packed)[..., _AWQ_BACK].flatten(-2).mT)

    if layout == "ntops":
        return packed ^ 0x88

    return _view(packed.mT if is_transposed(layout) else packed, torch.uint8)


def write_codes(codes: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "awq":
        return _words(_nibbles(codes).flatten(-2).mT.unflatten(-1, (-1, 8))[..., _AWQ])

    if layout == "ntops":
        return codes ^ 0x88

    words = _view(codes, torch.int32)

    return words.mT if is_transposed(layout) else words


def read_zeros(zeros: torch.Tensor, layout: str, n: int) -> torch.Tensor:
    nibbles = _nibbles(zeros if is_transposed(layout) else zeros.mT)
    nibbles = nibbles[..., _AWQ_BACK] if layout == "awq" else nibbles

    return (nibbles.flatten(-2)[..., :n].mT + (layout == "gptq")) & 15


def write_zeros(zeros: torch.Tensor, layout: str) -> torch.Tensor:
    nibbles = (zeros.mT + 15 * (layout == "gptq")) & 15
    nibbles = F.pad(nibbles, (0, -nibbles.shape[-1] % 8)).unflatten(-1, (-1, 8))
    words = _words(nibbles[..., _AWQ] if layout == "awq" else nibbles)

    return words if is_transposed(layout) else words.mT


def pack_groups(values: torch.Tensor) -> torch.Tensor:
    """Bring `[E, N, groups]` to words of `[E, group, (slab, line, half)]`."""
    values = F.pad(values.mT, (0, -values.shape[1] % 16)).unflatten(-1, (-1, 2, 8))

    return _view(values.mT.flatten(2), torch.int32)


def unpack_groups(words: torch.Tensor, dtype: torch.dtype, n: int) -> torch.Tensor:
    return words.view(dtype).unflatten(-1, (-1, 8, 2)).mT.flatten(2)[..., :n].mT


def _view(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Reinterpret a copy of each row, whatever the strides and the offset."""
    flat = tensor.clone(memory_format=torch.contiguous_format).flatten()

    return flat.view(dtype).view(*tensor.shape[:-1], -1)


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """Open each element into a last axis."""
    codes = _view(words, torch.uint8)

    return torch.stack([codes & 15, codes >> 4], -1).view(*words.shape, -1)


def _bytes(nibbles: torch.Tensor) -> torch.Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def _words(nibbles: torch.Tensor) -> torch.Tensor:
    return _view(_bytes(nibbles.flatten(-2)), torch.int32)
