"""Launches the sum that ends a GEMM which was split along K."""

import torch

from ntops_quant import runtime, tuning
from ntops_quant.kernels.device.activation import gated
from ntops_quant.kernels.gemm import sum_splits
from ntops_quant.layers.rows import Activation


def add_up(y: torch.Tensor, partials: torch.Tensor, bias: torch.Tensor | None) -> None:
    """`partials` is `[splits, M, N]`, and `bias` is `[1, N]`."""
    sizes = {"n": y.shape[1], "splits": len(partials), **tuning.SPLIT_SUM._asdict()}
    target = runtime.target_of(y.device)
    runtime.kernel(sum_splits.premake, target, dependent_launch=True, **sizes)(
        y=y, partials=partials, bias=bias
    )


def activate(y: torch.Tensor, partials: torch.Tensor, activation: Activation) -> None:
    """`partials` is `[splits, M, 2 * N]`, of gates and up values."""
    pairs = partials[..., ::2], partials[..., 1::2]
    gates, ups = pairs if activation.interleaved else partials.chunk(2, -1)
    sizes = {"n": y.shape[1], "splits": len(partials), **tuning.GATED_SUM._asdict()}
    target, function = runtime.target_of(y.device), activation.of(gated)
    runtime.kernel(
        sum_splits.premake_gated, target, launch_dependents_early=True, activate=function, **sizes
    )(y=y, gates=gates, ups=ups, first=activation.first, second=activation.second)
