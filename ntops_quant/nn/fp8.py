"""Block-FP8 layers, on a checkpoint's own tensors."""

from collections.abc import Callable
from typing import Any

import torch

import ntops_quant
from ntops_quant.formats import scales
from ntops_quant.nn.base import QuantizedLinear, check_experts, frozen


class _Scaled(torch.nn.Module):
    """Keeps the dtypes of the codes that `_weights` names, and of each one's `<name>_scale_inv`."""

    _weights: tuple[str, ...]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        def moved(tensor: torch.Tensor) -> torch.Tensor:
            # `half()` and `to(dtype)` leave integers alone.
            bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]

            return fn(tensor.view(bits)).view(tensor.dtype)

        bias: Any = self._parameters.get("bias")

        return super()._apply(lambda t: fn(t) if t is bias else moved(t), recurse)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        # Torch would cast each tensor to our dtype: weights to codes, or E8M0 bytes to floats.
        assign, errors = metadata.get("assign_to_params_buffers", False), rest[-1]

        for name in (weight + end for weight in self._weights for end in ("", "_scale_inv")):
            ours, given = getattr(self, name), state.get(prefix + name)

            if not isinstance(given, torch.Tensor) or given.dtype == ours.dtype:
                continue

            if name not in self._weights and assign:
                continue

            if name not in self._weights and ours.dtype == torch.float32:
                state[prefix + name] = scales.values(given)
            else:
                return errors.append(f"`{prefix}{name}` must be {ours.dtype}; got {given.dtype}.")

        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Fp8Linear(_Scaled, QuantizedLinear):
    """`fp8_linear` on a checkpoint's tensors, which keep their dtypes when the model is cast.

    Args:
        weight, weight_scale_inv, bias, block, pow2_scale: As for `fp8_linear`.
        activation_scale: One fp32 element, for a checkpoint that fixes the scale of its inputs.
    """

    _weights = ("weight",)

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
        super().__init__()
        self.block, self.pow2_scale = block, pow2_scale
        self.weight = frozen(weight)
        self.weight_scale_inv: torch.Tensor = frozen(weight_scale_inv)
        self.activation_scale, self.bias = frozen(activation_scale), frozen(bias)
        self.out_features, self.in_features = weight.shape

        # A call without rows runs the checks, and launches nothing.
        self(weight.new_empty((0, self.in_features), dtype=torch.bfloat16))

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> "Fp8Linear":
        """Quantize a layer's weight in blocks of 128 x 128."""
        return cls(*ntops_quant.fp8_quant_per_block(linear.weight.detach()), linear.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight, scale, block, bias = self.weight, self.weight_scale_inv, self.block, self.bias

        if self.activation_scale is None:
            return ntops_quant.fp8_linear(
                x, weight, scale, block=block, bias=bias, pow2_scale=self.pow2_scale
            )

        a, scale_a = ntops_quant.fp8_quant_per_tensor(
            x.reshape(-1, x.shape[-1]), self.activation_scale
        )
        y = ntops_quant.fp8_block_gemm(
            a, weight, scale_a, scale, block_a=(-1, -1), block_b=block, bias=bias, out_dtype=x.dtype
        )

        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, block={self.block}"


class Fp8Experts(_Scaled):
    """`fp8_moe`, whose arguments these are, under the names of transformers' `FP8Experts`."""

    _weights = ("gate_up_proj", "down_proj")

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
        super().__init__()
        self.gate_up_proj, self.gate_up_proj_scale_inv = frozen(gate_up), frozen(gate_up_scale)
        self.down_proj, self.down_proj_scale_inv = frozen(down), frozen(down_scale)
        self.block, self.pow2_scale = block, pow2_scale
        self.activation, self.limit = activation, limit
        self.gate_cap, self.up_cap = gate_cap, up_cap
        check_experts(self, gate_up.shape[-1], down.device)

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        return ntops_quant.fp8_moe(
            x,
            topk_ids,
            topk_weights,
            self.gate_up_proj,
            self.down_proj,
            self.gate_up_proj_scale_inv,
            self.down_proj_scale_inv,
            block=self.block,
            activation=self.activation,
            limit=self.limit,
            gate_cap=self.gate_cap,
            up_cap=self.up_cap,
            pow2_scale=self.pow2_scale,
        )

    def extra_repr(self) -> str:
        return f"{tuple(self.down_proj.shape)}, block={self.block}, activation={self.activation!r}"
