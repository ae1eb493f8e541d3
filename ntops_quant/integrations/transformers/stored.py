"""Reads from a checkpoint's tensors which weights are quantized, and how."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ntops_quant import checks
from ntops_quant.formats import scales

# What follows a layer's name in the names of its scales.
_SCALES = ("weight_scale_inv", "weight_scale", "scale", "scale_weight", "qscale_weight")
_INPUT_SCALES = ("activation_scale", "input_scale", "scale_input", "qscale_act")

# INT4's codes, scales, zero points and groups of the columns. AWQ has GPTQ's names.
GPTQ_KEYS: tuple[str, ...] = ("qweight", "scales", "qzeros", "g_idx")
COMPRESSED_KEYS = tuple(
    f"weight_{end}" for end in ("packed", "scale", "zero_point", "g_idx", "shape")
)

COMPANIONS = (
    *_SCALES,
    *_INPUT_SCALES,
    "weight_blocks",
    "weight_scales",
    *GPTQ_KEYS,
    *COMPRESSED_KEYS,
)

_BLOCKS = ((128, 128), (-1, -1), (1, -1), (1, 128), (1, 32), (64, 64), (32, 32), (256, 256))
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclasses.dataclass
class Weight:
    """One quantized weight. The tensors are views of the file, and cost no memory yet."""

    fmt: str
    name: str  # The key that it would have if it were plain.
    keys: list[str]  # Those of the codes, the scales, and any scale of the inputs.
    tensors: list[torch.Tensor]
    block: tuple[int, int] = (1, 32)

    @property
    def shape(self) -> tuple[int, ...]:
        codes, scale = self.tensors[:2]

        return (
            tuple(codes.shape) if self.fmt == "fp8" else (*scale.shape[:-1], 32 * scale.shape[-1])
        )

    @property
    def plain_shape(self) -> tuple[int, ...]:
        """`Mxfp4Linear` stores its matrix as one expert."""
        return (
            self.shape[-2:]
            if self.name.endswith(".weight") and self.shape[:-2] == (1,)
            else self.shape
        )

    def grid(self, scale: torch.Tensor) -> torch.Tensor:
        """Give `scale` one axis for each of the weight's, unless it is a single number."""
        single = scale.numel() == 1 and self.block == (-1, -1)

        return scale if single else scale.reshape(_grid(self.shape, self.block))

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """Return the weight in fp32, on the device of `codes`, which may have been cast."""
        if self.fmt == "mxfp4":
            table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=codes.device)
            pairs = codes.int()
            codes = table[torch.stack([pairs & 15, pairs >> 4 & 15], -1)].view(self.shape)

        scale = self.grid(scales.values(self.tensors[1].to(codes.device)))

        for axis, size in zip((-2, -1), self.block, strict=True):
            if size != -1:
                scale = scale.repeat_interleave(size, axis).narrow(axis, 0, self.shape[axis])

        return codes.float() * scale


def are_powers_of_two(scale: torch.Tensor) -> bool:
    return bool((scales.values(scale).frexp().mantissa == 0.5).all())


def find(
    tensors: Mapping[str, torch.Tensor],
    expected: Callable[[str], bool],
    declared: Callable[[str], Any],
) -> list[Weight]:
    """Pair each tensor of FP8 or MXFP4 codes with its scales, and refuse either alone.

    Args:
        expected: Says whether the plain model has a place for a key.
        declared: Gives the block that the configuration claims for a key, or None.
    """
    found = []

    for key, tensor in tensors.items():
        end = "_packed" if key.endswith("_packed") and tensor.dtype != torch.int32 else "_blocks"
        name = key if expected(key) else key.removesuffix(end)

        if not expected(name):
            continue

        usual = _companions(name, blocks=key == f"{name}_blocks")
        scale, static = ([k for k in some if k in tensors and not expected(k)] for some in usual)
        coded = name != key or (tensor.is_floating_point() and tensor.itemsize == 1)
        scaled = any(tensor.itemsize == 1 or "weight_scale" in k for k in scale)

        if not (coded or scaled):
            continue

        if len(scale) != 1:
            raise ValueError(
                f"`{key}` holds codes, so it must have one tensor of scales, such as"
                f" `{usual[0][0]}`; got {scale or 'none'}."
            )

        keys = [key, *scale, *static[:1]]
        found.append(_weight(name, keys, [tensors[k] for k in keys], declared(key)))

    return found


def _companions(name: str, blocks: bool) -> tuple[list[str], list[str]]:
    """Return the keys that a weight's scales may have, and those for the scale of its inputs."""
    if blocks:
        return [f"{name}_scales"], []

    if not name.endswith(".weight"):
        return [f"{name}_scale_inv", f"{name}_scale"], [f"{name}_activation_scale"]

    layer = name.removesuffix("weight")

    return [layer + end for end in _SCALES], [layer + end for end in _INPUT_SCALES]


def _weight(name: str, keys: list[str], tensors: list[torch.Tensor], declared: Any) -> Weight:
    codes, scale = tensors[:2]
    got = f"got {codes.dtype} of {tuple(codes.shape)} with {scale.dtype} of {tuple(scale.shape)}"
    e8m0 = scale.dtype in checks.E8M0

    if codes.dtype in (torch.uint8, torch.int8) and e8m0 and scale.ndim > 1:
        rows = scale.shape[:-1]

        if codes.shape in ((*scale.shape, 16), (*rows, 16 * scale.shape[-1])):
            return Weight("mxfp4", name, keys, tensors)

    fp8 = codes.is_floating_point() and codes.itemsize == 1 and codes.ndim > 1

    if not (fp8 and (e8m0 or (scale.is_floating_point() and scale.itemsize > 1))):
        raise ValueError(f"`{keys[0]}` and `{keys[1]}` must be FP8 or MXFP4 with scales; {got}.")

    # A number or a vector is no grid of blocks, whatever the configuration says.
    if scale.ndim < codes.ndim and scale.shape in ((), (1,), codes.shape[:-2], codes.shape[:-1]):
        return Weight(
            "fp8", name, keys, tensors, (1 if scale.shape == codes.shape[:-1] else -1, -1)
        )

    # ModelOpt stores a grid as `[rows, 1, columns, 1]`.
    grid = scale.shape[::2] if scale.shape[1::2] == (1, 1) and codes.ndim == 2 else scale.shape

    for height, width in (declared or _BLOCKS[0], *_BLOCKS):
        if _grid(codes.shape, (height, width)) == grid:
            return Weight("fp8", name, keys, tensors, (height, width))

    raise ValueError(
        f"`{keys[1]}` must have a scale for the tensor, each row, or each block of"
        f" {tuple(declared or _BLOCKS[0])}; {got}."
    )


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    counts = (1 if size == -1 else -(-n // size) for n, size in zip(shape[-2:], block, strict=True))

    return *shape[:-2], *counts
