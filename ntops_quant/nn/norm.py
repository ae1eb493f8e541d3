"""The gated RMSNorm."""

import torch

import ntops_quant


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
