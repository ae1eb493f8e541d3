"""The gated norms. They override `forward`, since under Inductor vLLM skips `forward_cuda`."""

from typing import Any

import torch
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated
from vllm.utils.torch_utils import direct_register_custom_op

import ntops_quant
from ntops_quant.integrations.vllm import layers


def install() -> None:
    for stock, ours in ((RMSNormGated, Norm), (Mixer2RMSNormGated, MambaNorm)):
        layers.substitute(stock, ours)


class Norm(RMSNormGated):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        unknown = self.activation not in ("swish", "silu", "sigmoid")
        obstacles = {f"the activation is {self.activation}": unknown}
        self._served = layers.serves("RMSNormGated", "rms_norm_gated", obstacles)

    def forward(self, x: torch.Tensor, z: torch.Tensor | None = None) -> torch.Tensor:
        if not self._served:
            return super().forward(x, z)

        options = self.eps, self.group_size, self.norm_before_gate, self.activation

        return torch.ops.vllm.ntops_quant_rms_norm_gated(
            x, self.weight, z, self.bias, *options, "RMSNormGated"
        )


class MambaNorm(Mixer2RMSNormGated):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        obstacles = {
            "it only gates": not self.use_rms_norm,
            "a group spans several ranks": self.n_groups % self.tp_size,
        }
        self._served = layers.serves("Mixer2RMSNormGated", "rms_norm_gated", obstacles)

    def forward(self, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        if not self._served:
            return super().forward(x, gate)

        options = self.variance_epsilon, self.group_size, False, "swish"

        return torch.ops.vllm.ntops_quant_rms_norm_gated(
            x, self.weight, gate, None, *options, "Mixer2RMSNormGated"
        )


def _norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    z: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    group_size: int | None,
    norm_before_gate: bool,
    activation: str,
    kind: str,
) -> torch.Tensor:
    # A traced `forward` cannot log, and one whose graph comes from vLLM's cache never runs.
    layers.runs(kind, "rms_norm_gated")

    return ntops_quant.rms_norm_gated(
        x,
        weight,
        z,
        bias=bias,
        eps=eps,
        group_size=group_size,
        norm_before_gate=norm_before_gate,
        activation=activation,
    )


direct_register_custom_op(
    "ntops_quant_rms_norm_gated", _norm, fake_impl=lambda x, *_: x.new_empty(x.shape)
)
