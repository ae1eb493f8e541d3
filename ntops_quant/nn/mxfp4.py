"""MXFP4 layers, stored as gpt-oss stores its experts."""

from typing import Any

import torch

from ntops_quant import Mxfp4Weight
from ntops_quant.formats.spec import QuantSpec
from ntops_quant.layers import Activation
from ntops_quant.nn.base import QuantizedExperts, QuantizedLinear

_SPEC = QuantSpec("mxfp4", (1, 32))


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
        options |= {"limit": limit} if limit != 7.0 or Activation.takes(activation, "limit") else {}
        biases = gate_up_bias, down_bias
        super().__init__(_SPEC, gate_up, down, *biases, activation=activation, **options)
