"""What the expert layers' cases share: their sizes, their names and their random routes."""

import dataclasses

import torch

from benchmarks.harness.case import Case, Inputs, randn


@dataclasses.dataclass(frozen=True)
class Routed(Case):
    axes = "tokens, experts x hidden x intermediate"

    tokens: int
    experts: int
    hidden: int
    inner: int
    top: int
    skewed: bool = False  # Expert `e` is drawn in proportion to `1 / (e + 1)`, and not evenly.

    @property
    def name(self) -> str:
        return f"{self.tokens}{' skewed' * self.skewed}, {self.experts}x{self.hidden}x{self.inner}"

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.top * self.hidden * self.inner

    def routes(self, device: torch.device) -> Inputs:
        odds = torch.arange(1.0, self.experts + 1, device=device) ** -float(self.skewed)

        return {
            "x": randn(self.tokens, self.hidden, device=device),
            "ids": odds.expand(self.tokens, -1).multinomial(self.top).int(),
            "weights": torch.rand(self.tokens, self.top, device=device).softmax(1),
        }

    def traffic(self, inputs: Inputs) -> int:
        whole = inputs["gate_up"].nbytes + inputs["down"].nbytes

        return whole * inputs["ids"].unique().numel() // self.experts + 2 * inputs["x"].nbytes


def marlin_sum(routes: torch.Tensor, y: torch.Tensor, *_: object) -> torch.Tensor:
    """The `moe_sum` that vLLM gives `fused_marlin_moe`."""
    from vllm import _custom_ops as ops

    ops.moe_sum(routes, y)

    return y
