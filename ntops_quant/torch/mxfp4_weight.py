"""Packs MXFP4 expert weights into the order in which the tensor cores read them, and back.

Row `n` is `(slab, half, line)` of sizes `(N/16, 2, 8)`. Column `k` is `(chunk, group, pair, lane,
side)` of sizes `(K/64, 2, 4, 4, 2)`. A thread of `wgmma`'s left operand holds one `(line, lane)`.
"""

import dataclasses

import torch
import torch.nn.functional as F

from ntops_quant.torch import checks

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

_BYTES_AT_ONCE = 1 << 25  # This bounds the scratch memory.


@dataclasses.dataclass(frozen=True, eq=False)
class Mxfp4Weight:
    """Expert weights `[E, N, K]` as `pack_mxfp4_weight` lays them out.

    The layout may change between releases: store the checkpoint's tensors, not this.
    """

    words: torch.Tensor  # int32 `[E, chunk, (slab, line, lane, half, group)]`, of eight codes each.
    scales: torch.Tensor  # int32 `[E, chunk, (slab, line)]`, of bytes `(half, group)`.
    tops: torch.Tensor  # uint8 `[E, N]`: each row's largest scale, to which `scales` is relative.
    spread: int  # The most that the scale of a block with a nonzero code lies below its row's top.
    blocks_shape: tuple[int, ...]  # That of the checkpoint's `blocks`.
    scales_dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(E, N, K)`."""
        experts, n, columns, *group = self.blocks_shape

        return experts, n, columns * (32 if group else 2)

    @property
    def device(self) -> torch.device:
        return self.words.device

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes + self.tops.nbytes

    def to(self, device: torch.device | str | int) -> "Mxfp4Weight":
        """Return these weights on `device`."""
        device = torch.device(device)
        words, scales, tops = (tensor.to(device) for tensor in (self.words, self.scales, self.tops))

        return dataclasses.replace(self, words=words, scales=scales, tops=tops)

    def __repr__(self) -> str:
        return f"Mxfp4Weight(shape={self.shape}, device='{self.device}')"


def pack_mxfp4_weight(blocks: torch.Tensor, scales: torch.Tensor) -> Mxfp4Weight:
    """Pack a checkpoint's expert weights for `mxfp4_grouped_gemm`, on the device that holds them.

    Call it once, at load time: it waits for the device. The result holds no view of its arguments.

    Args:
        blocks: `[E, N, K/32, 16]` or `[E, N, K/2]` in uint8, with any strides. Each byte holds two
            E2M1 codes, the even column in the low nibble.
        scales: `[E, N, K/32]` E8M0 bytes, as uint8 or `float8_e8m0fnu`, with any strides.
    """
    checks.tensor("blocks", blocks, (torch.uint8,))
    shape = tuple(blocks.shape)

    if not (shape[3:] == (16,) or (len(shape) == 3 and shape[2] % 16 == 0)) or 0 in shape:
        expected = "have shape (E, N, K/32, 16) or (E, N, K/2), none 0 and K a multiple of 32"
        checks.fail("blocks", expected, shape)

    grouped = blocks if blocks.ndim == 4 else blocks.unflatten(2, (-1, 16))
    experts, n, groups, _ = grouped.shape
    why = f" for `blocks` of {shape}"
    checks.tensor("scales", scales, checks.E8M0, (experts, n, groups), blocks.device, why)

    exponents = scales.view(torch.uint8)
    tops = exponents.amax(2)
    chunks, slabs = -(-groups // 2), -(-n // 16)
    words = blocks.new_empty((experts, chunks, slabs * 128), dtype=torch.int32)
    relative = blocks.new_empty((experts, chunks, slabs * 8), dtype=torch.int32)
    padding = (0, groups % 2, 0, -n % 16)
    spread = tops.new_zeros(())

    for some in _batches(experts, n * groups * 16):
        below = tops[some, :, None] - exponents[some]
        words[some] = _pack_codes(F.pad(grouped[some], (0, 0, *padding)))
        relative[some] = _pack_scales(254 - F.pad(below, padding))

        # A row with a NaN scale gives NaN, and a block of zeros gives 0, at any distance.
        counts = (grouped[some] & 0x77).amax(3).bool() & (tops[some, :, None] != 255)
        spread = spread.maximum((below * counts).amax())

    return Mxfp4Weight(
        words, relative, tops, 0 if blocks.is_meta else int(spread), shape, scales.dtype
    )


def unpack_mxfp4_weight(weight: Mxfp4Weight) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `(blocks, scales)` that were packed: the same bytes, shapes and dtypes."""
    check_weight("weight", weight)
    experts, n, k = weight.shape
    blocks = weight.tops.new_empty((experts, n, k // 32, 16))

    for some in _batches(experts, n * k // 2):
        blocks[some] = _unpack_codes(weight.words[some])[:, :n, : k // 32]

    scales = _unpack_scales(weight.scales)[:, :n, : k // 32] + weight.tops[:, :, None] - 254

    return blocks.view(weight.blocks_shape), scales.contiguous().view(weight.scales_dtype)


def check_weight(name: str, weight: object) -> None:
    if not isinstance(weight, Mxfp4Weight):
        checks.fail(name, "come from `pack_mxfp4_weight`", type(weight).__name__, TypeError)


def _batches(experts: int, expert_bytes: int) -> list[slice]:
    size = max(1, _BYTES_AT_ONCE // expert_bytes)

    return [slice(first, first + size) for first in range(0, experts, size)]


def _pack_codes(blocks: torch.Tensor) -> torch.Tensor:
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


def _unpack_codes(words: torch.Tensor) -> torch.Tensor:
    experts, chunks, _ = words.shape
    pairs = words.new_zeros((4, *words.shape), dtype=torch.uint8)

    for pair, places in zip(pairs, _BITS, strict=True):
        for bit, place in enumerate(places):
            pair |= (words >> place & 1).to(torch.uint8) << bit

    pairs = pairs.view(4, experts, chunks, -1, 8, 4, 2, 2).permute(1, 3, 6, 4, 2, 7, 0, 5)

    return pairs.reshape(experts, -1, chunks * 2, 16)


def _pack_scales(scales: torch.Tensor) -> torch.Tensor:
    experts, n, groups = scales.shape
    scales = scales.reshape(experts, n // 16, 2, 8, groups // 2, 2).permute(0, 4, 1, 3, 2, 5)

    return scales.flatten().view(torch.int32).view(experts, groups // 2, -1)


def _unpack_scales(scales: torch.Tensor) -> torch.Tensor:
    experts, chunks, _ = scales.shape
    scales = scales.view(torch.uint8).view(experts, chunks, -1, 8, 2, 2).permute(0, 2, 4, 3, 1, 5)

    return scales.reshape(experts, -1, chunks * 2)
