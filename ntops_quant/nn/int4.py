"""INT4 layers, stored in the layout of compressed-tensors whichever they were packed from."""

from typing import Any

import torch

import ntops_quant
from ntops_quant import Int4Weight, checks
from ntops_quant.nn.base import QuantizedLinear, check_experts, frozen

LAYOUT = "compressed-tensors"

_STORED = {".packed": "_packed", ".scales": "_scale", ".zeros": "_zero_point"}


class _Packed(torch.nn.Module):
    """Stores each `Int4Weight` as `<name>_packed`, `_scale`, `_shape` and any `_zero_point`."""

    def __init__(self, **weights: Int4Weight) -> None:
        super().__init__()

        for name, weight in weights.items():
            Int4Weight.check(name, weight)

            if weight.shape[-1] % 8:
                checks.fail(name, "have rows of whole words, 8 codes each", weight.shape)

            # The twin shares the tensors, which are the same for every layout.
            twin = weight.to(weight.device)
            twin.layout = LAYOUT
            self.add_module(name, twin)

        self.register_state_dict_post_hook(_to_stored_names)
        self.register_load_state_dict_pre_hook(_from_stored_names)


class Int4Linear(_Packed, QuantizedLinear):
    """`int4_linear` on weights `[N, K]` from `pack_int4_weight`."""

    weight: Int4Weight  # type: ignore[assignment]

    def __init__(self, weight: Int4Weight, bias: torch.Tensor | None = None) -> None:
        super().__init__(weight=weight)
        self.bias = frozen(bias)
        self.out_features, self.in_features = weight.shape[-2:]
        self(weight.words.new_empty((0, self.in_features), dtype=torch.bfloat16))

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, group_size: int = 128) -> "Int4Linear":
        """Round a layer's weight to nearest, without zero points. The scales get its dtype.

        Args:
            group_size: 32, 64, 128 or 256, which divides `in_features`, or -1 for a row.
        """
        weight = linear.weight.detach()
        width = weight.shape[1]

        if width % checks.group_size("group_size", group_size, width):
            checks.fail("group_size", f"divide the {width} input features", group_size)

        # The codes are rounded against the scales as they are stored.
        scales = ntops_quant.int4_quant(weight, group_size=group_size)[1].to(weight.dtype)
        packed, _ = ntops_quant.int4_quant(weight, scales.float(), group_size=group_size)

        return cls(ntops_quant.pack_int4_weight(packed[:, : width // 2], scales), linear.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ntops_quant.int4_linear(x, self.weight, bias=self.bias)


class Int4Experts(_Packed):
    """`int4_moe`, whose arguments these are."""

    gate_up_proj: Int4Weight
    down_proj: Int4Weight

    def __init__(
        self,
        gate_up: Int4Weight,
        down: Int4Weight,
        *,
        activation: str = "silu",
        limit: float | None = None,
        gate_cap: float = 4.0,
        up_cap: float | None = 25.0,
    ) -> None:
        super().__init__(gate_up_proj=gate_up, down_proj=down)
        self.activation, self.limit = activation, limit
        self.gate_cap, self.up_cap = gate_cap, up_cap
        check_experts(self, down.shape[-2], down.device)

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        return ntops_quant.int4_moe(
            x,
            topk_ids,
            topk_weights,
            self.gate_up_proj,
            self.down_proj,
            activation=self.activation,
            limit=self.limit,
            gate_cap=self.gate_cap,
            up_cap=self.up_cap,
        )


def _to_stored_names(module: _Packed, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, weight in module.named_children():
        state[f"{prefix}{name}_shape"] = torch.tensor(weight.shape)

        for ours, stored in _STORED.items():
            if prefix + name + ours in state:
                state[prefix + name + stored] = state.pop(prefix + name + ours)


def _from_stored_names(module: _Packed, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, _weight in module.named_children():
        state.pop(f"{prefix}{name}_shape", None)  # The codes' own shape says as much.

        for ours, stored in _STORED.items():
            if prefix + name + stored in state:
                state[prefix + name + ours] = state.pop(prefix + name + stored)
