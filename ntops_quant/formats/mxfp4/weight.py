"""MXFP4 weights, packed for the weight-only GEMM."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from ntops_quant import checks
from ntops_quant.formats import e2m1, runs
from ntops_quant.formats.mxfp4 import spread, tile
from ntops_quant.formats.operands import Encoded, in_kernel
from ntops_quant.formats.weight import PackedWeight
from ntops_quant.runtime import Target


class Mxfp4Weight(PackedWeight):
    """Weights `[N, K]` or `[E, N, K]` as `pack_mxfp4_weight` lays them out.

    Their `state_dict` entries are the checkpoint's `blocks` and `scales`.
    """

    _TAG, _PACKER = 1, "pack_mxfp4_weight"
    _BUFFERS = "words", "scales", "row_scales"
    _FIELDS = "shape", "spread", "blocks_shape", "scales_dtype"
    _ENTRIES = "blocks", "scales"

    words: torch.Tensor  # int32 `[E, chunk, (slab, line, lane, half, group)]`, of eight codes each.
    scales: torch.Tensor  # int32 `[E, chunk, (slab, line)]`, of bytes `(half, group)`.
    row_scales: torch.Tensor  # uint8 `[E, N]`: each row's largest, to which `scales` is relative.
    blocks_shape: tuple[int, ...]  # That of the checkpoint's `blocks`.
    scales_dtype: torch.dtype
    _spread: int

    @property
    def spread(self) -> int:
        """The most that the scale byte of a nonzero block lies below its row's largest."""
        return spread.current(self.row_scales, self._spread)

    @spread.setter
    def spread(self, value: int) -> None:
        vars(self)["_spread"] = value

    def operand(self, x: torch.Tensor, target: Target, fp8: bool) -> Encoded:
        fp8 = fp8 and self.spread <= spread.MAX_SPREAD[torch.float8_e5m2]
        spread.note_use(self, x, dtype := torch.float8_e5m2 if fp8 else x.dtype)
        relative = self.spread <= spread.MAX_SPREAD[dtype]
        decoder = tile.decoder(
            in_kernel(dtype) if relative else None, target.ptx, target.free_joins
        )

        return Encoded(self.shape, decoder, self.words, self.scales, None, self.row_scales)

    def check_reload(self, name: str, numbers: list[int], dtype: torch.dtype) -> None:
        if numbers[0] <= (limit := spread.MAX_SPREAD[dtype]) < self.spread:
            raise RuntimeError(
                f"The scales in a row of the reloaded `{name}` must lie within 2^{limit} of each"
                f" other, as the captured graphs assume; got 2^{self.spread}. Restart the engine"
                " with these weights."
            )

    def as_tensors(self) -> tuple[list[torch.Tensor], list[int]]:
        tensors: Any = list(self._buffers.values())  # Each call asks, and `__getattr__` is slow.

        return tensors, [spread.current(tensors[2], self._spread), *self._numbers]

    @classmethod
    def from_tensors(cls, tensors: list[torch.Tensor], numbers: list[int], **_: Any) -> Any:
        shape = tuple(numbers[1 if numbers[1] else 2 : 4])
        stored = {"blocks_shape": (*shape[:-1], shape[-1] // 2), "scales_dtype": torch.uint8}

        return cls([t.contiguous() for t in tensors], shape=shape, spread=numbers[0], **stored)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"spread": self.spread}

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self.spread = self.spread  # The storage may know better, and is left behind.

        return super()._apply(fn, recurse)

    def _unpacked(self) -> tuple[torch.Tensor, ...]:
        return unpack_mxfp4_weight(self)

    def _repacked(self, *tensors: torch.Tensor) -> "Mxfp4Weight":
        return pack_mxfp4_weight(*tensors)

    def _take(self, loaded: "Mxfp4Weight", prefix: str, assign: bool) -> str | None:
        if not assign and loaded.spread > (most := spread.most_loadable(self.row_scales)):
            return (
                f"`{prefix}scales` must have a spread of at most {most}, since a CUDA graph has"
                f" captured a kernel that needs it; got {loaded.spread}. Load with `assign=True`,"
                " and capture the graph again."
            )

        super()._take(loaded, prefix, assign)
        self.spread = loaded.spread
        spread.note_load(self.row_scales, loaded.spread)

        return None


def pack_mxfp4_weight(blocks: torch.Tensor, scales: torch.Tensor) -> Mxfp4Weight:
    """Pack a checkpoint's MXFP4 weights, on the device that holds them.

    Call it once, at load time: it waits for the device. The result holds no view of its arguments.
    Both may have any strides, and a single matrix leaves out their axis of experts.

    Args:
        blocks: `[E, N, K/32, 16]` or `[E, N, K/2]` in uint8. Each byte holds two E2M1 codes, the
            even column in the low nibble.
        scales: `[E, N, K/32]` E8M0 bytes, as uint8 or `float8_e8m0fnu`.
    """
    checks.tensor("blocks", blocks, (torch.uint8,))
    checks.tensor("scales", scales, checks.E8M0)
    stored, rank = tuple(blocks.shape), 2 if scales.ndim == 2 else 3

    if (
        not (stored[rank:] == (16,) or (len(stored) == rank and stored[-1] % 16 == 0))
        or 0 in stored
    ):
        expected = "have shape (E, N, K/32, 16) or (E, N, K/2), none 0 and K a multiple of 32"
        checks.fail("blocks", expected, stored)

    (*batch, n), groups = stored[: rank - 1], math.prod(stored[rank - 1 :]) // 16
    why = f" for `blocks` of {stored}"
    checks.tensor("scales", scales, checks.E8M0, (*batch, n, groups), blocks.device, why)

    grouped = blocks.reshape(-1, n, groups, 16)
    exponents = scales.view(torch.uint8).reshape(-1, n, groups)
    largest, padding = exponents.amax(2), (0, groups % 2, 0, -n % 16)
    words = runs.pack(grouped, e2m1.BITS, n, groups * 32, lambda part: part.flatten(2))
    relative = words.new_empty((*words.shape[:2], words.shape[2] // 16))
    widest = largest.new_zeros(())

    for some in runs.batches(len(grouped), n * groups * 16):
        below = largest[some, :, None] - exponents[some]
        relative[some] = _ordered(254 - F.pad(below, padding))

        # A row with a NaN scale gives NaN, and a block of zeros gives 0, at any distance.
        counts = (grouped[some] & 0x77).amax(3).bool() & (largest[some, :, None] != 255)
        widest = widest.maximum((below * counts).amax())

    return Mxfp4Weight(
        [words, relative, largest.contiguous()],
        shape=(*batch, n, groups * 32),
        spread=0 if blocks.is_meta else int(widest),
        blocks_shape=stored,
        scales_dtype=scales.dtype,
    )


def unpack_mxfp4_weight(weight: Mxfp4Weight) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `(blocks, scales)` that were packed: the same bytes, shapes and dtypes.

    Args:
        weight: From `pack_mxfp4_weight`.
    """
    Mxfp4Weight.check("weight", weight)
    *batch, n, k = weight.shape
    blocks = runs.unpack(weight.words, e2m1.BITS, n, k)
    ordered = weight.scales.view(torch.uint8).unflatten(2, (-1, 8, 2, 2)).permute(0, 2, 4, 3, 1, 5)
    relative = ordered.flatten(4).flatten(1, 3)[:, :n, : k // 32]
    scales = (relative + weight.row_scales[:, :, None] - 254).contiguous().view(*batch, n, -1)

    return blocks.view(weight.blocks_shape), scales.view(weight.scales_dtype)


def _ordered(scales: torch.Tensor) -> torch.Tensor:
    """Bring bytes `[E, N, groups]` into the words of `Mxfp4Weight.scales`."""
    experts, n, groups = scales.shape
    scales = scales.reshape(experts, n // 16, 2, 8, groups // 2, 2).permute(0, 4, 1, 3, 2, 5)

    return scales.flatten().view(torch.int32).view(experts, groups // 2, -1)
