"""NVFP4 layers, stored as ModelOpt stores them."""

from typing import Any

import torch

from ntops_quant import Nvfp4Weight
from ntops_quant.formats.registry import FORMATS
from ntops_quant.nn.base import QuantizedExperts, QuantizedLinear

_SPEC = FORMATS["nvfp4"].default


class Nvfp4Linear(QuantizedLinear):
    """`linear` on weights `[N, K]` from `pack_nvfp4_weight`."""

    format = "nvfp4"

    def __init__(self, weight: Nvfp4Weight, bias: torch.Tensor | None = None) -> None:
        super().__init__(_SPEC, weight, bias)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> "Nvfp4Linear":
        """Quantize a layer whose `in_features` is a multiple of 16."""
        return cls._quantized(linear, _SPEC)


class Nvfp4Experts(QuantizedExperts):
    """`moe` on weights from `pack_nvfp4_weight`, with its biases and its activation's options."""

    format = "nvfp4"

    def __init__(self, gate_up: Nvfp4Weight, down: Nvfp4Weight, **options: Any) -> None:
        super().__init__(_SPEC, gate_up, down, **options)
