"""MXFP4 layers, stored as gpt-oss stores its experts."""

from typing import Any

import torch

from ntops_quant import Mxfp4Weight
from ntops_quant.formats.registry import FORMATS
from ntops_quant.nn.base import QuantizedExperts, QuantizedLinear
from ntops_quant.torch.mxfp4_gemm import limit_for

_SPEC = FORMATS["mxfp4"].default


class Mxfp4Linear(QuantizedLinear):
    """A linear layer on MXFP4 weights, which are stored as one expert: `[1, N, K]`."""

    format = "mxfp4"

    def __init__(self, weight: Mxfp4Weight, bias: torch.Tensor | None = None) -> None:
        super().__init__(_SPEC, weight, bias)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, scale_mode: str = "even") -> "Mxfp4Linear":
        """Quantize a layer whose `in_features` is a multiple of 32."""
        return cls._quantized(linear, _SPEC, scale_mode=scale_mode)


class Mxfp4Experts(QuantizedExperts):
    """`mxfp4_moe`, whose arguments these are, under gpt-oss's names."""

    format = "mxfp4"

    def __init__(
        self,
        gate_up: Mxfp4Weight,
        down: Mxfp4Weight,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        *,
        alpha: float = 1.702,
        limit: float = 7.0,
        activation: str = "swigluoai",
        gate_cap: float = 4.0,
        up_cap: float | None = 25.0,
    ) -> None:
        options: Any = {"alpha": alpha, "gate_cap": gate_cap, "up_cap": up_cap}
        options |= {"activation": activation, "limit": limit_for(activation, limit)}
        super().__init__(_SPEC, gate_up, down, gate_up_bias, down_bias, **options)
