"""The sums that end a GEMM which was split along K. `partials` is `[splits, M, N]`."""

import torch

from ntops_quant import runtime, tuning
from ntops_quant.formats.operands import Scaled
from ntops_quant.kernels.device.activation import gated
from ntops_quant.kernels.gemm import sum_splits
from ntops_quant.layers.activation import Activation
from ntops_quant.layers.cast import Cast, empty_results


def add_up(y: torch.Tensor, partials: torch.Tensor, bias: torch.Tensor | None) -> None:
    """`bias` is `[1, N]`."""
    sizes = {"n": y.shape[1], "splits": len(partials), **tuning.SPLIT_SUM._asdict()}
    target = runtime.target_of(y.device)
    runtime.kernel(sum_splits.premake, target, dependent_launch=True, **sizes)(
        y=y, partials=partials, bias=bias
    )


def activated(
    x: torch.Tensor, partials: torch.Tensor, activation: Activation, next_cast: Cast | None
) -> Scaled:
    """Return the activations in the dtype of `x`, or cast if a program's block is one group."""
    gates, ups = activation.split(partials, 2)
    (count, rows, n), target, tiles = gates.shape, runtime.target_of(x.device), tuning.GATED_SUM
    casts = next_cast and next_cast.group == tiles.block
    hidden, y, cast = empty_results(x, (rows, n), next_cast if casts else None)
    runtime.kernel(
        sum_splits.premake_gated,
        target,
        launch_dependents_early=True,
        n=n,
        splits=count,
        activate=activation.of(gated),
        cast=cast,
        **tiles._asdict(),
    )(y=y, y_scales=hidden.scale, gates=gates, ups=ups, **activation.scalars)

    return hidden
