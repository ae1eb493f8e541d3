"""What the quantized modules have in common."""

from typing import Any

import torch


class QuantizedLinear(torch.nn.Linear):
    """A `Linear` by type, so that PEFT puts adapters on it. Its `weight` holds codes."""

    # PEFT makes its adapters in this dtype. Without it, they would get that of the codes.
    compute_dtype = torch.float32

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)

    def reset_parameters(self) -> None:
        raise TypeError(f"`{type(self).__name__}` holds codes, which cannot be initialised.")


def frozen(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else torch.nn.Parameter(tensor.detach(), requires_grad=False)


def check_experts(module: torch.nn.Module, hidden: int, device: torch.device) -> None:
    """A call without tokens runs the operator's checks, and launches nothing."""
    x = torch.empty((0, hidden), dtype=torch.bfloat16, device=device)
    module(x, x.int(), x)
