"""FP8 layers, on a checkpoint's own tensors."""

from collections.abc import Callable
from typing import Any

import torch

import ntops_quant
from ntops_quant import pack_fp8_weight
from ntops_quant.formats.spec import QuantSpec
from ntops_quant.nn.base import QuantizedExperts, QuantizedLinear


class Fp8Linear(QuantizedLinear):
    """`fp8_linear` on a checkpoint's tensors, which keep their dtypes when the model is cast.

    Args:
        weight, weight_scale_inv, bias, block, pow2_scale: As for `fp8_linear`.
        activation_scale: One fp32 element, for a checkpoint that fixes the scale of its inputs.
    """

    format = "fp8"

    def __init__(
        self,
        weight: torch.Tensor,
        weight_scale_inv: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        block: tuple[int, int] = (128, 128),
        pow2_scale: bool = False,
        activation_scale: torch.Tensor | None = None,
    ) -> None:
        packed = pack_fp8_weight(weight.detach(), weight_scale_inv.detach(), block=block)
        cast = "fp8_per_group" if activation_scale is None else "fp8_static"
        spec = QuantSpec("fp8", packed.block, input_quant=cast, pow2_scale=pow2_scale)
        super().__init__(spec, packed, bias, activation_scale=activation_scale)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> "Fp8Linear":
        """Quantize a layer's weight in blocks of 128 x 128."""
        return cls._quantized(linear, QuantSpec("fp8", (128, 128), input_quant="fp8_per_group"))

    @property
    def block(self) -> tuple[int, int]:
        return self.weight.block

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        spec, codes, scales = self.spec, self.weight.codes, self.weight.scales

        # Unlike `linear`, this casts the inputs in groups as wide as any block.
        if spec.input_quant == "fp8_per_group":
            options: Any = {"block": self.block, "bias": self.bias, "pow2_scale": self.pow2_scale}

            return ntops_quant.fp8_linear(x, codes, scales, **options)

        rows = x.reshape(-1, x.shape[-1])

        if spec.input_quant == "fp8_static":
            a, scale = ntops_quant.fp8_quant_per_tensor(rows, self.activation_scale)  # type: ignore[arg-type]
        elif spec.input_bound:
            a, scale = ntops_quant.fp8_quant_per_token(rows, scale_ub=spec.input_bound)
        else:
            return super().forward(x)

        options = {"block_a": (1 if spec.input_bound else -1, -1), "block_b": self.block}
        y = ntops_quant.fp8_block_gemm(
            a, codes, scale, scales, bias=self.bias, out_dtype=x.dtype, **options
        )

        return y.view(*x.shape[:-1], self.out_features)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        static: Any = self._parameters.get("activation_scale")

        # `half()` and `to(dtype)` leave integers alone.
        return super()._apply(
            lambda t: fn(t.view(torch.int32)).view(t.dtype) if t is static else fn(t), recurse
        )


class Fp8Experts(QuantizedExperts):
    """`fp8_moe`, whose arguments these are, under the names of transformers' `FP8Experts`."""

    format = "fp8"

    def __init__(
        self,
        gate_up: torch.Tensor,
        down: torch.Tensor,
        gate_up_scale: torch.Tensor,
        down_scale: torch.Tensor,
        *,
        block: tuple[int, int] = (128, 128),
        activation: str = "silu",
        limit: float | None = None,
        gate_cap: float = 4.0,
        up_cap: float | None = 25.0,
        pow2_scale: bool = False,
    ) -> None:
        first = pack_fp8_weight(gate_up.detach(), gate_up_scale.detach(), block=block)
        second = pack_fp8_weight(down.detach(), down_scale.detach(), block=block)
        spec = QuantSpec("fp8", first.block, input_quant="fp8_per_group", pow2_scale=pow2_scale)
        caps: Any = {"limit": limit, "gate_cap": gate_cap, "up_cap": up_cap}
        super().__init__(spec, first, second, activation=activation, **caps)
