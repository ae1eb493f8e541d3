"""Expert weights, packed for the MXFP4 GEMM."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F

from ntops_quant import checks
from ntops_quant.formats import runs
from ntops_quant.formats.decoder import WeightFormat
from ntops_quant.formats.mxfp4 import layout as mxfp4_layout
from ntops_quant.formats.mxfp4 import spread as mxfp4_spread
from ntops_quant.formats.mxfp4 import tile as mxfp4_tile
from ntops_quant.formats.weight import PackedWeight
from ntops_quant.runtime import Target


@dataclasses.dataclass(eq=False, init=False)
class Mxfp4Weight(PackedWeight):
    """Expert weights `[E, N, K]` as `pack_mxfp4_weight` lays them out.

    As an attribute of a module it moves with that module, and its `state_dict` entries are the
    checkpoint's `blocks` and `scales`. Store those: the layout here may change between releases.
    """

    _ENTRIES = "blocks", "scales"

    words: torch.Tensor  # int32 `[E, chunk, (slab, line, lane, half, group)]`, of eight codes each.
    scales: torch.Tensor  # int32 `[E, chunk, (slab, line)]`, of bytes `(half, group)`.
    tops: torch.Tensor  # uint8 `[E, N]`: each row's largest scale, to which `scales` is relative.
    spread: int  # The most that the scale of a block with a nonzero code lies below its row's top.
    blocks_shape: tuple[int, ...]  # That of the checkpoint's `blocks`.
    scales_dtype: torch.dtype

    def __init__(
        self,
        words: torch.Tensor,
        scales: torch.Tensor,
        tops: torch.Tensor,
        spread: int,
        blocks_shape: tuple[int, ...],
        scales_dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.spread, self.blocks_shape, self.scales_dtype = spread, blocks_shape, scales_dtype

        for name, tensor in (("words", words), ("scales", scales), ("tops", tops)):
            self.register_buffer(name, tensor.contiguous(), persistent=False)

    @property  # type: ignore[no-redef]
    def spread(self) -> int:
        return mxfp4_spread.current(self._buffers["tops"], self._spread)  # type: ignore[arg-type]

    @spread.setter
    def spread(self, spread: int) -> None:
        self._spread = spread

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(E, N, K)`."""
        sizes = self.blocks_shape

        return sizes[0], sizes[1], sizes[2] * (32 if len(sizes) == 4 else 2)

    @property
    def dtype(self) -> torch.dtype:
        """That of the checkpoint's `blocks`."""
        return torch.uint8

    def to(self, device: torch.device | str | int) -> "Mxfp4Weight":  # type: ignore[override]
        """Return these weights on `device`. Like a tensor's `to`, it leaves this object alone."""
        device = torch.device(device)
        words, scales, tops = (tensor.to(device) for tensor in (self.words, self.scales, self.tops))

        return dataclasses.replace(self, words=words, scales=scales, tops=tops)

    def for_kernel(self, x: torch.Tensor, target: Target) -> tuple[WeightFormat, dict[str, Any]]:
        """Return how the GEMM decodes these weights to multiply `x`, and what it reads."""
        mxfp4_spread.note_use(self, x)
        relative = self.spread <= mxfp4_spread.MAX_SPREAD[x.dtype]
        dtype = str(x.dtype).removeprefix("torch.") if relative else None
        tensors = {"codes": self.words, "scales": self.scales, "zeros": None, "tops": self.tops}

        return mxfp4_tile.weight_format(dtype, target.ptx, target.free_joins), tensors

    def as_tensors(self) -> tuple[list[torch.Tensor], list[int]]:
        """Return what a registered op takes in place of these weights."""
        buffers: Any = self._buffers  # Each call asks, and properties and `__getattr__` are slow.
        spread = mxfp4_spread.current(tops := buffers["tops"], self._spread)

        return [buffers["words"], buffers["scales"], tops], [spread, *self.shape]

    @classmethod
    def from_tensors(cls, tensors: list[torch.Tensor], numbers: list[int]) -> "Mxfp4Weight":
        (words, scales, tops), (spread, experts, n, k) = tensors, numbers

        return cls(words, scales, tops, spread, (experts, n, k // 2), torch.uint8)

    def __repr__(self) -> str:
        return f"Mxfp4Weight(shape={self.shape}, device='{self.device}')"

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self.spread = self.spread  # The storage may know better, and is left behind.

        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"spread": self.spread}
        del state["_spread"]

        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle may hold the fields alone, without a module's state.
        super().__setstate__(vars(Mxfp4Weight(**state)) if "words" in state else state)
        self._spread = vars(self).pop("spread", state["spread"])

    def _unpacked(self) -> tuple[torch.Tensor | None, ...]:
        return unpack_mxfp4_weight(self)

    def _load(self, tensors: list[torch.Tensor], prefix: str, assign: bool) -> str | None:
        loaded = pack_mxfp4_weight(*tensors)

        if loaded.shape != self.shape:
            return f"`{prefix}blocks` must hold weights of {self.shape}; got {loaded.shape}."

        if not assign and loaded.spread > (most := mxfp4_spread.most_loadable(self.tops)):
            return (
                f"`{prefix}scales` must have a spread of at most {most}, since a CUDA graph has"
                f" captured a kernel that needs it; got {loaded.spread}. Load with `assign=True`,"
                " and capture the graph again."
            )

        self._take(loaded, assign)
        self.spread = loaded.spread
        mxfp4_spread.note_load(self.tops, loaded.spread)

        return None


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

    for some in runs.batches(experts, n * groups * 16):
        below = tops[some, :, None] - exponents[some]
        words[some] = runs.pack_codes(F.pad(grouped[some], (0, 0, *padding)), mxfp4_layout.BITS)
        relative[some] = mxfp4_layout.pack_scales(254 - F.pad(below, padding))

        # A row with a NaN scale gives NaN, and a block of zeros gives 0, at any distance.
        counts = (grouped[some] & 0x77).amax(3).bool() & (tops[some, :, None] != 255)
        spread = spread.maximum((below * counts).amax())

    return Mxfp4Weight(
        words, relative, tops, 0 if blocks.is_meta else int(spread), shape, scales.dtype
    )


def unpack_mxfp4_weight(weight: Mxfp4Weight) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `(blocks, scales)` that were packed: the same bytes, shapes and dtypes.

    Args:
        weight: From `pack_mxfp4_weight`.
    """
    check_weight("weight", weight)
    experts, n, k = weight.shape
    blocks = weight.tops.new_empty((experts, n, k // 32, 16))

    for some in runs.batches(experts, n * k // 2):
        blocks[some] = runs.unpack_codes(weight.words[some], mxfp4_layout.BITS)[:, :n, : k // 32]

    scales = (
        mxfp4_layout.unpack_scales(weight.scales)[:, :n, : k // 32] + weight.tops[:, :, None] - 254
    )

    return blocks.view(weight.blocks_shape), scales.contiguous().view(weight.scales_dtype)


def check_weight(name: str, weight: object) -> None:
    if not isinstance(weight, Mxfp4Weight):
        checks.fail(name, "come from `pack_mxfp4_weight`", type(weight).__name__, TypeError)
