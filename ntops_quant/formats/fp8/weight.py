"""FP8 weights. The GEMMs read a checkpoint's tensors as they are, so nothing is copied."""

from typing import Any

import torch

from ntops_quant import checks
from ntops_quant.formats import scales as scale_tensors
from ntops_quant.formats.operands import WHOLE_AXIS, Scaled
from ntops_quant.formats.weight import PackedWeight
from ntops_quant.runtime import Target


class Fp8Weight(PackedWeight):
    """Weights `[N, K]` or `[E, N, K]` from `pack_fp8_weight`.

    Attributes:
        shape: That of `codes`.
        codes: The tensor that was packed, and an entry of the `state_dict`.
        scales: Likewise.
        block: The rows and the columns that share a scale.
    """

    _TAG, _PACKER = 0, "pack_fp8_weight"
    _BUFFERS = _ENTRIES = "codes", "scales"
    _FIELDS = "shape", "block"

    codes: torch.Tensor
    scales: torch.Tensor
    block: tuple[int, int]

    @property
    def dtype(self) -> torch.dtype:
        """That of the codes."""
        return self.codes.dtype

    def operand(self, x: torch.Tensor, target: Target, fp8: bool) -> Scaled:
        return scaled(self.codes, self.scales, self.block, by_expert=len(self.shape) == 3)

    @property
    def input_group(self) -> int:
        return self.block[1] if self.block[1] in (32, 64) else 128

    def check_halves(self, interleaved: bool) -> None:
        height, inner = self.block[0], self.shape[1] // 2

        if 1 < height < 2 * inner and (height % 2 if interleaved else inner % height):
            expected = "an even number of rows" if interleaved else f"rows that divide I = {inner}"
            checks.fail("gate_up", f"have blocks with {expected}", self.block)

    @classmethod
    def from_tensors(cls, tensors: list[torch.Tensor], numbers: list[int], **_: Any) -> Any:
        return cls(tensors, shape=tuple(tensors[0].shape), block=tuple(numbers[:2]))

    def _as_numbers(self) -> list[int]:
        return list(self.block)

    def _kind(self) -> str:
        return f"{self.shape} in {self.dtype}, with {self.scales.dtype} scales for {self.block}"

    def _unpacked(self) -> tuple[torch.Tensor, ...]:
        return self.codes.detach(), self.scales.detach()

    def _repacked(self, *tensors: Any) -> "Fp8Weight":
        return pack_fp8_weight(*tensors, block=self.block)


def pack_fp8_weight(
    codes: torch.Tensor, scales: torch.Tensor, *, block: tuple[int, int] = (128, 128)
) -> Fp8Weight:
    """Describe a checkpoint's FP8 weights, `code * scale`. Later writes to the tensors show.

    Args:
        codes: `[N, K]` or `[E, N, K]` in e4m3 or e5m2.
        scales: One multiplier for each block, a short last block included: fp32, bf16 or fp16, or
            E8M0 as `float8_e8m0fnu` or uint8. Only float64 is copied, to fp32.
        block: The rows and the columns of a block; -1 is the whole axis. So `(1, -1)` is a scale
            for each output channel, and `(-1, -1)` one for each matrix.
    """
    checks.tensor("codes", codes, checks.FP8_FORMATS)
    checks.matrices("codes", codes)
    scales = scales.float() if getattr(scales, "dtype", None) == torch.float64 else scales
    scaled(codes, scales, block, by_expert=codes.ndim == 3)

    return Fp8Weight.from_tensors([codes, scales], list(block))


def scaled(
    codes: torch.Tensor,
    scales: torch.Tensor,
    block: tuple[int, int],
    names: tuple[str, str, str] = ("codes", "scales", "block"),
    by_expert: bool = False,
) -> Scaled:
    """Check an operand's scales and block, and return them as the kernels take them."""
    checks.block(names[2], block)

    if codes.ndim != 2 + by_expert and block[0] != 1:
        checks.fail(names[2], f"be one row high unless `{names[0]}` is a matrix", block)

    if scale_tensors.is_per_tensor(scales, block) and not by_expert:
        scales = scales.view(1, 1)

    dtypes = *scale_tensors.DTYPES, *checks.HALVES
    scale_tensors.check(names[1], scales, names[0], codes, block, dtypes)
    height, width = (WHOLE_AXIS if size == -1 else min(size, WHOLE_AXIS) for size in block)

    return Scaled(codes, scale_tensors.stored(scales), (height, width))
