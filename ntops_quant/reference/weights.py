"""Weights as checkpoints store them. `matrix` dequantizes an expert or, with `...`, the whole."""

from types import EllipsisType
from typing import NamedTuple, Protocol

import torch

from ntops_quant.reference import formats
from ntops_quant.reference.nvfp4 import nvfp4_dequant

Which = int | EllipsisType


class Weight(Protocol):
    @property
    def scales(self) -> torch.Tensor: ...

    def matrix(self, which: Which, dtype: torch.dtype) -> torch.Tensor:
        """Return float64 values, for activations of `dtype`."""


class Fp8(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    block: tuple[int, int] = (128, 128)

    def matrix(self, which: Which, dtype: torch.dtype) -> torch.Tensor:
        codes = self.codes[which]

        return codes.double() * formats.per_element(self.scales[which], codes.shape, self.block)


class Mxfp4(NamedTuple):
    blocks: torch.Tensor
    scales: torch.Tensor

    def matrix(self, which: Which, dtype: torch.dtype) -> torch.Tensor:
        codes = formats.from_e2m1(self.blocks[which].flatten(1)).double()

        return codes * formats.per_element(self.scales[which], codes.shape, (1, 32))


class Nvfp4(NamedTuple):
    packed: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor

    def matrix(self, which: Which, dtype: torch.dtype) -> torch.Tensor:
        own = self.global_scale[which] if self.global_scale.ndim else self.global_scale

        return nvfp4_dequant(self.packed[which], self.scales[which], own, out_dtype=torch.float64)


class Int4(NamedTuple):
    """The layout is "compressed-tensors". Each weight is rounded to the activations' dtype."""

    packed: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None

    def matrix(self, which: Which, dtype: torch.dtype) -> torch.Tensor:
        codes, scales = _nibbles(self.packed[which]), self.scales[which]
        zeros = 8 if self.zeros is None else _nibbles(self.zeros[which].T).T[: len(codes), :, None]
        values = (codes.unflatten(1, (scales.shape[1], -1)) - zeros) * scales.float()[..., None]

        return values.flatten(1).to(dtype).double()


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    return torch.stack([words >> 4 * place & 15 for place in range(8)], -1).flatten(-2)
