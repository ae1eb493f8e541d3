"""The gated norms. They override `forward`, since under Inductor vLLM skips `forward_cuda`."""

from typing import Any

import torch
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated

import ntops_quant
from ntops_quant import nn
from ntops_quant.integrations.vllm import layers


def install() -> None:
    for stock, ours in ((RMSNormGated, Norm), (Mixer2RMSNormGated, MambaNorm)):
        stock.register_oot(ours)


class Norm(RMSNormGated):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        unknown = self.activation not in ("swish", "silu", "sigmoid")
        obstacles = {f"the activation is {self.activation}": unknown}
        self._served = layers.serves("RMSNormGated", "rms_norm_gated", obstacles)

    def forward(self, x: torch.Tensor, z: torch.Tensor | None = None) -> torch.Tensor:
        if not self._served:
            return super().forward(x, z)

        # Our own module has the same attributes.
        return nn.RMSNormGated.forward(self, x, z)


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

        return ntops_quant.rms_norm_gated(
            x,
            self.weight,
            gate,
            eps=self.variance_epsilon,
            group_size=self.group_size,
            norm_before_gate=False,
        )
