"""NVFP4 weights, packed for the weight-only GEMM."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ntops_quant import checks
from ntops_quant.formats import e2m1, runs
from ntops_quant.formats.nvfp4 import tile
from ntops_quant.formats.operands import Encoded, in_kernel
from ntops_quant.formats.weight import PackedWeight
from ntops_quant.runtime import Target


class Nvfp4Weight(PackedWeight):
    """Weights `[N, K]` or `[E, N, K]` as `pack_nvfp4_weight` lays them out.

    Their `state_dict` entries are the `packed`, `scales` and `global_scale` that were packed.
    """

    _TAG, _PACKER = 3, "pack_nvfp4_weight"
    _BUFFERS = "words", "scales", "row_scales", "global_scale"
    _FIELDS = ("shape",)
    _ENTRIES = "packed", "scales", "global_scale"

    words: torch.Tensor  # The codes, times the signs of their scales.
    scales: torch.Tensor
    row_scales: torch.Tensor  # `[E, N]`: each row's global scale, or NaN if it has a NaN scale.
    global_scale: torch.Tensor

    def operand(self, x: torch.Tensor, target: Target, fp8: bool) -> Encoded:
        """A step of an FP8 product would span several scales, so it is always in 16 bits."""
        decoder = tile.decoder(in_kernel(x.dtype), target.ptx and target.free_joins)

        return Encoded(self.shape, decoder, self.words, self.scales, None, self.row_scales)

    def _kind(self) -> str:
        return f"{self.shape} with a global scale of {tuple(self.global_scale.shape)}"

    def _unpacked(self) -> tuple[torch.Tensor, ...]:
        return unpack_nvfp4_weight(self)

    def _repacked(self, *tensors: torch.Tensor) -> "Nvfp4Weight":
        return pack_nvfp4_weight(*tensors)


def pack_nvfp4_weight(
    packed: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor
) -> Nvfp4Weight:
    """Pack a checkpoint's weights, `code * (scale * global_scale)`, on the device that holds them.

    Call it once, at load time. The result holds no view of its arguments, which may have any
    strides and a first axis of experts.

    Args:
        packed: `[N, K/2]` in uint8. Each byte holds two E2M1 codes, the even column in the low
            nibble.
        scales: `[N, K/16]` in e4m3, not swizzled.
        global_scale: fp32. Its shape is `[]` for all the rows, `[E]` for each expert's, or
            `[parts]` or `[E, parts]` for each run of `N / parts` rows. It multiplies, so pass the
            reciprocal of compressed-tensors' `weight_global_scale`.
    """
    check(packed, scales, global_scale)
    checks.matrices("packed", packed)
    *batch, n, pairs = packed.shape
    codes, exponents = (t.view(torch.uint8).reshape(-1, n, t.shape[-1]) for t in (packed, scales))
    words = runs.pack(_signed(codes, exponents), e2m1.BITS, n, 2 * pairs)

    ordered = F.pad(exponents, (0, -pairs // 8 % 4, 0, -n % 16))
    ordered = ordered.reshape(len(codes), -1, 2, 8, words.shape[1], 4).permute(0, 4, 1, 3, 2, 5)
    ordered = ordered.clone(memory_format=torch.contiguous_format).flatten(2).view(torch.int32)

    global_scale = global_scale.detach().clone()
    parts = global_scale.reshape(len(codes) if global_scale.ndim else 1, -1, 1)
    row_scales = parts.expand(len(codes), -1, n // parts.shape[1]).flatten(1)
    row_scales = torch.where((exponents & 0x7F).amax(2) == 0x7F, torch.nan, row_scales)

    return Nvfp4Weight.from_tensors(
        [words, ordered, row_scales, global_scale], [0, *batch, n, 2 * pairs][-3:]
    )


def unpack_nvfp4_weight(weight: Nvfp4Weight) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the `(packed, scales, global_scale)` that were packed: the same bytes and shapes.

    Args:
        weight: From `pack_nvfp4_weight`.
    """
    Nvfp4Weight.check("weight", weight)
    (*batch, n, k), (experts, chunks, _) = weight.shape, weight.scales.shape
    ordered = weight.scales.view(torch.uint8).view(experts, chunks, -1, 8, 2, 4)
    scales = ordered.permute(0, 2, 4, 3, 1, 5).reshape(experts, -1, chunks * 4)[:, :n, : k // 16]
    codes = _signed(runs.unpack(weight.words, e2m1.BITS, n, k), scales)
    scales = scales.clone(memory_format=torch.contiguous_format).view(torch.float8_e4m3fn)

    return codes.view(*batch, n, -1), scales.view(*batch, n, -1), weight.global_scale.clone()


def check(packed: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> None:
    checks.rows("packed", packed, (torch.uint8,), multiple=8)
    *rows, pairs = packed.shape
    why = f" for `packed` of {tuple(packed.shape)}"
    checks.tensor("scales", scales, (torch.float8_e4m3fn,), (*rows, pairs // 8), packed.device, why)
    check_global_scale(global_scale, rows, packed.device)


def check_global_scale(scale: torch.Tensor, rows: Sequence[int], device: torch.device) -> None:
    """`rows` are the axes before the columns. Each value must cover an equal run of them."""
    checks.tensor("global_scale", scale, (torch.float32,), device=device)
    shape, batch = tuple(scale.shape), tuple(rows[:-1])
    by_part = rows and shape and shape[:-1] == batch and shape[-1] and rows[-1] % shape[-1] == 0

    if shape and shape != batch and not by_part:
        expected = f"have no axis, the axes {batch}, or those and one that divides the rows"
        checks.fail("global_scale", f"{expected} of {tuple(rows)}", f"shape {shape}")


def _signed(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Flip the signs of the codes whose scale is negative."""
    flips = (scales >> 7) * 0x88

    return (codes.unflatten(-1, (-1, 8)) ^ flips[..., None]).flatten(-2)
