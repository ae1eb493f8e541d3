"""The layers as modules, for inference. Each `state_dict` has a checkpoint's names and layout."""

from collections.abc import Callable
from typing import Any

import torch

import ntops_quant
from ntops_quant import Mxfp4Weight
from ntops_quant.torch import scales

__all__ = ["Fp8Linear", "Mxfp4Experts", "Mxfp4Linear", "RMSNormGated"]


class RMSNormGated(torch.nn.Module):
    """`rms_norm_gated`, with the arguments and defaults of vLLM's module of this name."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        activation: str = "swish",
    ) -> None:
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.norm_before_gate, self.activation = norm_before_gate, activation
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.bias: torch.Tensor | None
        self.register_parameter("bias", None)

    @property
    def variance_epsilon(self) -> float:
        """transformers' name for `eps`."""
        return self.eps

    def forward(self, x: torch.Tensor, z: torch.Tensor | None = None) -> torch.Tensor:
        return ntops_quant.rms_norm_gated(
            x,
            self.weight,
            z,
            bias=self.bias,
            eps=self.eps,
            group_size=self.group_size,
            norm_before_gate=self.norm_before_gate,
            activation=self.activation,
        )


class _QuantizedLinear(torch.nn.Linear):
    """A `Linear` by type, so that PEFT puts adapters on it. Its `weight` holds codes."""

    # PEFT makes its adapters in this dtype. Without it, they would get that of the codes.
    compute_dtype = torch.float32

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)

    def reset_parameters(self) -> None:
        raise TypeError(f"`{type(self).__name__}` holds codes, which cannot be initialised.")


class Fp8Linear(_QuantizedLinear):
    """`fp8_linear` on a checkpoint's tensors, which keep their dtypes when the model is cast.

    Args:
        weight, weight_scale_inv, bias, block, pow2_scale: As for `fp8_linear`.
        activation_scale: One fp32 element, for a checkpoint that fixes the scale of its inputs.
    """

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
        self.weight = _frozen(weight)
        self.weight_scale_inv: torch.Tensor = _frozen(weight_scale_inv)
        self.activation_scale, self.bias = _frozen(activation_scale), _frozen(bias)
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

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        def moved(tensor: torch.Tensor) -> torch.Tensor:
            # `half()` and `to(dtype)` leave integers alone.
            bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]

            return fn(tensor.view(bits)).view(tensor.dtype)

        return super()._apply(lambda t: fn(t) if t is self.bias else moved(t), recurse)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        # Torch would cast each tensor to our dtype: weights to codes, or E8M0 bytes to floats.
        assign, errors = metadata.get("assign_to_params_buffers", False), rest[-1]

        for name in ("weight", "weight_scale_inv"):
            ours, given = getattr(self, name), state.get(prefix + name)

            if not isinstance(given, torch.Tensor) or given.dtype == ours.dtype:
                continue

            if name == "weight_scale_inv" and assign:
                continue

            if name == "weight_scale_inv" and ours.dtype == torch.float32:
                state[prefix + name] = scales.values(given)
            else:
                return errors.append(f"`{prefix}{name}` must be {ours.dtype}; got {given.dtype}.")

        super()._load_from_state_dict(state, prefix, metadata, *rest)


class _Packed(torch.nn.Module):
    """Stores each `Mxfp4Weight` as gpt-oss does, under `<name>_blocks` and `<name>_scales`."""

    def __init__(self, **weights: Mxfp4Weight) -> None:
        super().__init__()

        for name, weight in weights.items():
            self.add_module(name, weight)

        self.register_state_dict_post_hook(_to_stored_names)
        self.register_load_state_dict_pre_hook(_from_stored_names)


class Mxfp4Linear(_Packed, _QuantizedLinear):
    """A linear layer on MXFP4 weights: `mxfp4_grouped_gemm` with one expert, `[1, N, K]`."""

    weight: Mxfp4Weight  # type: ignore[assignment]

    def __init__(self, weight: Mxfp4Weight, bias: torch.Tensor | None = None) -> None:
        super().__init__(weight=weight)
        self.bias = _frozen(bias)
        _, self.out_features, self.in_features = weight.shape
        self(weight.tops.new_empty((0, self.in_features), dtype=torch.bfloat16))

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, scale_mode: str = "even") -> "Mxfp4Linear":
        """Quantize a layer whose `in_features` is a multiple of 32."""
        checkpoint = ntops_quant.mxfp4_quant(linear.weight.detach()[None], scale_mode=scale_mode)

        return cls(ntops_quant.pack_mxfp4_weight(*checkpoint), linear.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows, bias = x.reshape(-1, x.shape[-1]), None if self.bias is None else self.bias[None]
        y = ntops_quant.mxfp4_grouped_gemm(rows[None], self.weight, bias=bias)

        return y.view(*x.shape[:-1], self.out_features)


class Mxfp4Experts(_Packed):
    """`mxfp4_moe`, whose arguments these are, under gpt-oss's names."""

    gate_up_proj: Mxfp4Weight
    down_proj: Mxfp4Weight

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
    ) -> None:
        super().__init__(gate_up_proj=gate_up, down_proj=down)
        self.gate_up_proj_bias, self.down_proj_bias = _frozen(gate_up_bias), _frozen(down_bias)
        self.alpha, self.limit, self.activation = alpha, limit, activation
        x = down.tops.new_empty((0, down.shape[1]), dtype=torch.bfloat16)
        self(x, x.int(), x)

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        return ntops_quant.mxfp4_moe(
            x,
            topk_ids,
            topk_weights,
            self.gate_up_proj,
            self.down_proj,
            gate_up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            alpha=self.alpha,
            limit=self.limit,
            activation=self.activation,
        )


def _frozen(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else torch.nn.Parameter(tensor.detach(), requires_grad=False)


def _to_stored_names(module: _Packed, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(module, state, prefix, ".", "_")


def _from_stored_names(module: _Packed, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(module, state, prefix, "_", ".")


def _rename(module: _Packed, state: dict[str, Any], prefix: str, old: str, new: str) -> None:
    for name, _ in module.named_children():
        for part in ("blocks", "scales"):
            if (key := prefix + name + old + part) in state:
                state[prefix + name + new + part] = state.pop(key)
