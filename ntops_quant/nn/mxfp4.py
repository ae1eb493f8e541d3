"""MXFP4 layers, stored as gpt-oss stores its experts."""

from typing import Any

import torch

import ntops_quant
from ntops_quant import Mxfp4Weight
from ntops_quant.nn.base import QuantizedLinear, check_experts, frozen


class _Packed(torch.nn.Module):
    """Stores each `Mxfp4Weight` as gpt-oss does, under `<name>_blocks` and `<name>_scales`."""

    def __init__(self, **weights: Mxfp4Weight) -> None:
        super().__init__()

        for name, weight in weights.items():
            self.add_module(name, weight)

        self.register_state_dict_post_hook(_to_stored_names)
        self.register_load_state_dict_pre_hook(_from_stored_names)


class Mxfp4Linear(_Packed, QuantizedLinear):
    """A linear layer on MXFP4 weights: `mxfp4_grouped_gemm` with one expert, `[1, N, K]`."""

    weight: Mxfp4Weight  # type: ignore[assignment]

    def __init__(self, weight: Mxfp4Weight, bias: torch.Tensor | None = None) -> None:
        super().__init__(weight=weight)
        self.bias = frozen(bias)
        _, self.out_features, self.in_features = weight.shape
        self(weight.row_scales.new_empty((0, self.in_features), dtype=torch.bfloat16))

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

    # A pickle may lack these.
    gate_cap: float = 4.0
    up_cap: float | None = 25.0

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
        super().__init__(gate_up_proj=gate_up, down_proj=down)
        self.gate_up_proj_bias, self.down_proj_bias = frozen(gate_up_bias), frozen(down_bias)
        self.alpha, self.limit, self.activation = alpha, limit, activation
        self.gate_cap, self.up_cap = gate_cap, up_cap
        check_experts(self, down.shape[1], down.device)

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
            gate_cap=self.gate_cap,
            up_cap=self.up_cap,
        )


def _to_stored_names(module: _Packed, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(module, state, prefix, ".", "_")


def _from_stored_names(module: _Packed, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(module, state, prefix, "_", ".")


def _rename(module: _Packed, state: dict[str, Any], prefix: str, old: str, new: str) -> None:
    for name, _ in module.named_children():
        for part in ("blocks", "scales"):
            if (key := prefix + name + old + part) in state:
                state[prefix + name + new + part] = state.pop(key)
