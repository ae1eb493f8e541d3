"""INT4 weights, packed for the weight-only GEMM."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ntops_quant import checks
from ntops_quant.formats import runs
from ntops_quant.formats.decoder import WeightFormat
from ntops_quant.formats.int4 import layout as int4_layout
from ntops_quant.formats.int4 import tile as int4_tile
from ntops_quant.formats.int4.layout import LAYOUTS
from ntops_quant.formats.weight import PackedWeight
from ntops_quant.runtime import Target


class _Form(NamedTuple):
    shape: tuple[int, ...]
    group_size: int
    scales_dtype: torch.dtype
    layout: str


class Int4Weight(PackedWeight):
    """Weights `[N, K]` or `[E, N, K]` as `pack_int4_weight` lays them out.

    As an attribute of a module it moves with that module. Its `state_dict` entries are the
    `packed`, `scales` and any `zeros` that it was packed from. Store those: the layout here may
    change between releases.

    Attributes:
        shape: `(N, K)` or `(E, N, K)`.
        group_size: The columns that share a scale.
        scales_dtype: That of the checkpoint's scales.
        layout: That of the checkpoint.
    """

    _ENTRIES = "packed", "scales", "zeros"

    scales: torch.Tensor
    zeros: torch.Tensor | None

    def __init__(self, tensors: list[torch.Tensor], form: _Form) -> None:
        super().__init__()
        self.shape, self.group_size, self.scales_dtype, self.layout = form
        experts, n, k = (0, *self.shape)[-3:]
        kinds = checks.FLOATS.index(self.scales_dtype), LAYOUTS.index(self.layout)
        self._numbers = [experts, n, k, self.group_size, *kinds]

        for name, tensor in zip(("words", "scales", "zeros"), (*tensors, None), strict=False):
            self.register_buffer(name, tensor, persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        """That of the packed codes."""
        return self.words.dtype

    def to(self, device: torch.device | str | int) -> "Int4Weight":  # type: ignore[override]
        """Return these weights on `device`. Like a tensor's `to`, it leaves this object alone."""
        return self.from_tensors(
            [t.to(torch.device(device)) for t in self.buffers()], self._numbers
        )

    def for_kernel(self, x: torch.Tensor, target: Target) -> tuple[WeightFormat, dict[str, Any]]:
        """Return how the GEMM decodes these weights to multiply `x`, and what it reads."""
        dtypes = (str(dtype).removeprefix("torch.") for dtype in (self.scales_dtype, x.dtype))
        whole = self.group_size == self.shape[-1]
        group = self.group_size + (-self.group_size % 256 if whole else 0)  # No tile straddles it.
        tensors = {"codes": self.words, "scales": self.scales, "zeros": self.zeros, "tops": None}

        return int4_tile.weight_format(group, *dtypes, target.ptx, target.free_joins), tensors

    def as_tensors(self) -> tuple[list[torch.Tensor], list[int]]:
        """Return what a registered op takes in place of these weights."""
        return [tensor for tensor in self._buffers.values() if tensor is not None], self._numbers

    @classmethod
    def from_tensors(cls, tensors: list[torch.Tensor], numbers: list[int]) -> "Int4Weight":
        experts, n, k, group, dtype, layout = numbers
        shape = (experts, n, k) if experts else (n, k)

        return cls(
            [t.contiguous() for t in tensors],
            _Form(shape, group, checks.FLOATS[dtype], LAYOUTS[layout]),
        )

    def __repr__(self) -> str:
        return (
            f"Int4Weight(shape={self.shape}, group_size={self.group_size}, device='{self.device}')"
        )

    def _unpacked(self) -> tuple[torch.Tensor | None, ...]:
        return unpack_int4_weight(self, layout=self.layout)

    def _required(self) -> tuple[str, ...]:
        return self._ENTRIES[: 2 + (self.zeros is not None)]

    def _load(self, tensors: list[torch.Tensor], prefix: str, assign: bool) -> str | None:
        loaded = pack_int4_weight(*tensors, layout=self.layout)
        ours, theirs = (
            f"{w.shape} in groups of {w.group_size}, with {w.scales_dtype} scales and"
            f" {'no ' * (w.zeros is None)}zero points"
            for w in (self, loaded)
        )

        if ours != theirs:
            return f"`{prefix}*` must hold weights of {ours}; got {theirs}."

        self._take(loaded, assign)

        return None


def pack_int4_weight(
    packed: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    *,
    layout: str = "ntops",
) -> Int4Weight:
    """Pack a checkpoint's weights, `(code - zero) * scale`, on the device that holds them.

    Call it once, at load time. The result holds no view of its arguments. Each tensor may have any
    strides, and all may have a first axis of experts. The scales' shape gives the size of a group,
    which is 32, 64, 128, 256, or the whole row. GPTQ's `g_idx` is not read: with
    act-order, first sort the columns by it, in the weights and in each input.

    Args:
        packed: The codes. By `layout`: uint8 `[N, K/2]`, or int32 `[N, K/8]`, `[K/8, N]` or
            `[K, N/8]`. Cut off the padding of `int4_quant`'s rows.
        scales: `[N, groups]`, or `[groups, N]` for "gptq" and "awq", in bf16, fp16 or fp32. The
            GEMM is fastest when they have the activations' dtype.
        zeros: The packed zero points in int32: `[ceil(N/8), groups]`, or `[groups, N/8]` for "gptq"
            (which stores each less one) and "awq". Without them, each is 8.
        layout: "ntops" for what `int4_quant` gives, "compressed-tensors", "gptq" or "awq".
    """
    form = _checked(packed, scales, zeros, layout)
    experts, n, k = (1, *form.shape)[-3:]
    packed, scales = (tensor.reshape(experts, *tensor.shape[-2:]) for tensor in (packed, scales))
    words = packed.new_empty((experts, -(-k // 64), -(-n // 16) * 128), dtype=torch.int32)

    for some in runs.batches(experts, n * k // 2):
        codes = F.pad(int4_layout.read_codes(packed[some], layout), (0, -k % 64 // 2, 0, -n % 16))
        words[some] = runs.pack_codes(codes.unflatten(-1, (-1, 16)), int4_layout.BITS)

    groups = [scales.detach().mT if int4_layout.is_transposed(layout) else scales.detach()]

    if zeros is not None:
        groups.append(int4_layout.read_zeros(zeros, layout, n).reshape(experts, n, -1).short())

    return Int4Weight([words, *map(int4_layout.pack_groups, groups)], form)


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
    check_weight("weight", weight)
    checks.choice("layout", layout, LAYOUTS)
    (*batch, n, k), transposed = weight.shape, int4_layout.is_transposed(layout)
    scales = int4_layout.unpack_groups(weight.scales, weight.scales_dtype, n)
    zeros = (
        None
        if weight.zeros is None
        else int4_layout.unpack_groups(weight.zeros, torch.int16, n).byte()
    )

    if layout != weight.layout:
        if layout == "ntops" and zeros is not None and (zeros != 8).any():
            checks.fail("layout", "hold zero points, as these weights have some", repr(layout))

        if (layout != "ntops" and layout != "awq" and k % 8) or (transposed and n % 8):
            checks.fail("layout", f"hold weights of {weight.shape} in whole words", repr(layout))

        if layout == "ntops":
            scales, zeros = scales.float(), None
        elif transposed and zeros is None:
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)

    codes = (
        runs.unpack_codes(weight.words[some], int4_layout.BITS).flatten(2)[:, :n, : k // 2]
        for some in runs.batches(len(scales), n * k // 2)
    )
    packed = torch.cat([int4_layout.write_codes(part, layout) for part in codes])

    def stored(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone(memory_format=torch.contiguous_format).view(*batch, *tensor.shape[1:])

    points = None if zeros is None else stored(int4_layout.write_zeros(zeros, layout))

    return stored(packed), stored(scales.mT if transposed else scales), points


def check_weight(name: str, weight: object, axes: str = "") -> None:
    if not isinstance(weight, Int4Weight):
        checks.fail(name, "come from `pack_int4_weight`", type(weight).__name__, TypeError)

    if axes and len(weight.shape) != len(axes):
        checks.fail(name, f"have shape ({', '.join(axes)})", weight.shape)


def _checked(
    packed: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, layout: str
) -> _Form:
    checks.choice("layout", layout, LAYOUTS)
    checks.tensor("packed", packed, (torch.uint8 if layout == "ntops" else torch.int32,))

    if packed.ndim not in (2, 3) or not packed.numel():
        checks.fail("packed", "have two or three axes, none empty", f"shape {tuple(packed.shape)}")

    batch, (n, k) = packed.shape[:-2], int4_layout.sizes(packed, layout)
    order = -1 if int4_layout.is_transposed(layout) else 1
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

        checks.tensor(
            "zeros",
            zeros,
            (torch.int32,),
            (*batch, *(-(-n // 8), groups)[::order]),
            packed.device,
            why,
        )

    return _Form((*batch, n, k), size, scales.dtype, layout)
