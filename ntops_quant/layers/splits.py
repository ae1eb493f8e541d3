"""The sums that end a GEMM which was split along K. `partials` is `[splits, M, N]`."""

import torch

from ntops_quant import runtime, tuning
from ntops_quant.kernels.device.activation import gated
from ntops_quant.kernels.gemm import sum_splits
from ntops_quant.layers.activation import Activation


def add_up(y: torch.Tensor, partials: torch.Tensor, bias: torch.Tensor | None) -> None:
    """`bias` is `[1, N]`."""
    sizes = {"n": y.shape[1], "splits": len(partials), **tuning.SPLIT_SUM._asdict()}
    target = runtime.target_of(y.device)
    runtime.kernel(sum_splits.premake, target, dependent_launch=True, **sizes)(
        y=y, partials=partials, bias=bias
    )


def activate(y: torch.Tensor, partials: torch.Tensor, activation: Activation) -> None:
    gates, ups = activation.split(partials, 2)
    sizes = {"n": y.shape[1], "splits": len(partials), **tuning.GATED_SUM._asdict()}
    runtime.kernel(
        sum_splits.premake_gated,
        runtime.target_of(y.device),
        launch_dependents_early=True,
        activate=activation.of(gated),
        **sizes,
    )(y=y, gates=gates, ups=ups, **activation.scalars)
