"""Launches the sum that ends a GEMM which was split along K."""

import torch

from ntops_quant import runtime, tuning
from ntops_quant.kernels.gemm import sum_splits


def add_up(y: torch.Tensor, partials: torch.Tensor, bias: torch.Tensor | None) -> None:
    """`partials` is `[splits, M, N]`, and `bias` is `[1, N]`."""
    sizes = {"n": y.shape[1], "splits": len(partials), **tuning.SPLIT_SUM._asdict()}
    target = runtime.target_of(y.device)
    runtime.kernel(sum_splits.premake, target, **sizes)(y=y, partials=partials, bias=bias)
