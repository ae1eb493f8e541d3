"""INT4 weights, packed for the weight-only GEMM."""

import functools
from typing import Any

import torch

from ntops_quant import checks
from ntops_quant.formats import runs
from ntops_quant.formats.int4 import layout as layouts
from ntops_quant.formats.int4 import tile
from ntops_quant.formats.int4.layout import LAYOUTS
from ntops_quant.formats.operands import Encoded, in_kernel
from ntops_quant.formats.weight import PackedWeight
from ntops_quant.runtime import Target


class Int4Weight(PackedWeight):
    """Weights `[N, K]` or `[E, N, K]` as `pack_int4_weight` lays them out.

    Their `state_dict` entries are the `packed`, `scales` and any `zeros` that were packed.

    Attributes:
        shape: `(N, K)` or `(E, N, K)`.
        group_size: The columns that share a scale.
        scales_dtype: That of the checkpoint's scales.
        layout: That of the checkpoint.
    """

    _TAG, _PACKER = 2, "pack_int4_weight"
    _BUFFERS = "words", "scales", "zeros"
    _FIELDS = "shape", "group_size", "scales_dtype", "layout"
    _ENTRIES = "packed", "scales", "zeros"

    words: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    group_size: int
    scales_dtype: torch.dtype
    layout: str

    @property
    def dtype(self) -> torch.dtype:
        """That of the packed codes."""
        return self.words.dtype

    def operand(self, x: torch.Tensor, target: Target, fp8: bool) -> Encoded:
        whole = self.group_size == self.shape[-1]
        group = self.group_size + (-self.group_size % 256 if whole else 0)  # No tile straddles it.
        stored, dtype = in_kernel(self.scales_dtype), in_kernel(x.dtype)

        # Each step of an FP8 product, which is 128 columns, has one scale.
        if fp8 and group % 128 == 0:
            decoder = tile.fp8_decoder(group, stored, target.ptx)
        else:
            decoder = tile.decoder(group, stored, dtype, target.ptx, target.free_joins)

        return Encoded(self.shape, decoder, self.words, self.scales, self.zeros)

    @classmethod
    def from_tensors(cls, tensors: list[torch.Tensor], numbers: list[int], **_: Any) -> Any:
        kinds = {"scales_dtype": checks.FLOATS[numbers[4]], "layout": LAYOUTS[numbers[5]]}

        return super().from_tensors(tensors, numbers, group_size=numbers[3], **kinds)

    def _as_numbers(self) -> list[int]:
        kinds = checks.FLOATS.index(self.scales_dtype), LAYOUTS.index(self.layout)

        return [*super()._as_numbers(), self.group_size, *kinds]

    def _kind(self) -> str:
        return (
            f"{self.shape} in groups of {self.group_size}, with {self.scales_dtype} scales and"
            f" {'no ' * (self.zeros is None)}zero points"
        )

    def _unpacked(self) -> tuple[torch.Tensor | None, ...]:
        return unpack_int4_weight(self, layout=self.layout)

    def _repacked(self, *tensors: torch.Tensor) -> "Int4Weight":
        return pack_int4_weight(*tensors, layout=self.layout)

    def _required(self) -> tuple[str, ...]:
        return self._ENTRIES[: 2 + (self.zeros is not None)]


def pack_int4_weight(
    packed: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    *,
    layout: str = "ntops",
    group_size: int | None = None,
) -> Int4Weight:
    """Pack a checkpoint's weights, `(code - zero) * scale`, on the device that holds them.

    Call it once, at load time. The result holds no view of its arguments. Each tensor may have any
    strides, and all may have a first axis of experts. GPTQ's `g_idx` is not read: with act-order,
    first sort the columns by it, in the weights and in each input.

    Args:
        packed: The codes. By `layout`: uint8 `[N, K/2]`, or int32 `[N, K/8]`, `[K/8, N]` or
            `[K, N/8]`. Cut off the padding of `int4_quant`'s rows.
        scales: `[N, groups]`, or `[groups, N]` for "gptq" and "awq", in bf16, fp16 or fp32. The
            GEMM is fastest when they have the activations' dtype.
        zeros: The packed zero points in int32: `[ceil(N/8), groups]`, or `[groups, N/8]` for "gptq"
            (which stores each less one) and "awq". Without them, each is 8.
        layout: "ntops" for what `int4_quant` gives, "compressed-tensors", "gptq", "awq", or
            "gptq_v2", which is "gptq" with the zero points themselves.
        group_size: 32, 64, 128 or 256, which divides `K`, or -1 for the whole row. By default,
            each scale covers an equal share of its row.
    """
    shape, size = _checked(packed, scales, zeros, layout)
    experts, n, k = (1, *shape)[-3:]

    if group_size is not None and checks.group_size("group_size", group_size, k) != size:
        checks.fail(
            "group_size", f"be {size}, an equal share of K = {k} for each scale", group_size
        )

    # No checkpoint has only zero points of 9.
    if (
        layout == "gptq"
        and zeros is not None
        and not zeros.is_meta
        and (zeros == layouts.EIGHTS).all()
    ):
        checks.fail("layout", 'be "gptq_v2" for stored zero points that are all 8', repr(layout))

    packed, scales = (tensor.reshape(experts, *tensor.shape[-2:]) for tensor in (packed, scales))
    words = runs.pack(packed, layouts.BITS, n, k, lambda part: layouts.read_codes(part, layout))
    groups = [scales.detach().mT if layouts.is_transposed(layout) else scales.detach()]

    if zeros is not None:
        groups.append(layouts.read_zeros(zeros, layout, n).reshape(experts, n, -1).short())

    tensors = [words, *map(layouts.pack_groups, groups)]

    return Int4Weight(
        tensors, shape=shape, group_size=size, scales_dtype=scales.dtype, layout=layout
    )


def unpack_int4_weight(
    weight: Int4Weight, *, layout: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Return `(packed, scales, zeros)`: the bytes that were packed, or those of another layout.

    Args:
        weight: From `pack_int4_weight`.
        layout: As for `pack_int4_weight`. One that cannot hold these weights exactly is an error.

    Returns:
        `zeros` is None if none were packed, unless the weights go to "gptq" or "awq" from another
        layout: their checkpoints always have zero points.
    """
    Int4Weight.check("weight", weight)
    checks.choice("layout", layout, LAYOUTS)
    (*batch, n, k), transposed = weight.shape, layouts.is_transposed(layout)
    scales = layouts.unpack_groups(weight.scales, weight.scales_dtype, n)
    zeros = weight.zeros
    zeros = None if zeros is None else layouts.unpack_groups(zeros, torch.int16, n).byte()

    if layout != weight.layout:
        if layout == "ntops" and zeros is not None and (zeros != 8).any():
            checks.fail("layout", "hold zero points, as these weights have some", repr(layout))

        if (layout != "ntops" and layout != "awq" and k % 8) or (transposed and n % 8):
            checks.fail("layout", f"hold weights of {weight.shape} in whole words", repr(layout))

        if layout == "ntops":
            scales, zeros = scales.float(), None
        elif transposed and zeros is None:
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)

    write = functools.partial(layouts.write_codes, layout=layout)
    packed = runs.unpack(weight.words, layouts.BITS, n, k, write)

    def stored(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone(memory_format=torch.contiguous_format).view(*batch, *tensor.shape[1:])

    points = None if zeros is None else stored(layouts.write_zeros(zeros, layout))

    return packed if batch else packed[0], stored(scales.mT if transposed else scales), points


def _checked(
    packed: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, layout: str
) -> tuple[tuple[int, ...], int]:
    """Return the weights' shape, and the size of a group."""
    checks.choice("layout", layout, LAYOUTS)
    checks.tensor("packed", packed, (torch.uint8 if layout == "ntops" else torch.int32,))
    checks.matrices("packed", packed)
    batch, (n, k) = packed.shape[:-2], layouts.sizes(packed, layout)
    order = -1 if layouts.is_transposed(layout) else 1
    why = f" for `packed` of {tuple(packed.shape)} in the layout {layout!r}"
    checks.tensor(
        "scales", scales, checks.FLOATS, (*batch, *(n, "groups")[::order]), packed.device, why
    )
    groups = scales.shape[-2:][::order][1]
    size = k // groups if groups and not k % groups else 1

    if k % 2 or size not in (32, 64, 128, 256, k):
        expected = f"cut an even K into groups of 32, 64, 128, 256, or the whole row{why}"
        checks.fail("scales", expected, f"{groups} groups for K = {k}")

    if zeros is not None:
        if layout == "ntops":
            checks.fail("zeros", "be None in the layout 'ntops'", type(zeros).__name__)

        shape = *batch, *(-(-n // 8), groups)[::order]
        checks.tensor("zeros", zeros, (torch.int32,), shape, packed.device, why)

    return (*batch, n, k), size
