"""The cast of rows to FP8."""

import torch

from ntops_quant import checks, runtime, tuning, views
from ntops_quant.formats import scales
from ntops_quant.kernels.casts import fp8_quant_per_group as group_kernel


def cast_groups(
    q: torch.Tensor,
    scale: torch.Tensor,
    x: torch.Tensor,
    group: int,
    rule: str,
    *,
    up: torch.Tensor | None = None,
    bound: torch.Tensor | None = None,
    eps: float = 0.0,
    launch_dependents_early: bool = False,
) -> None:
    """Fill `q` and `scale` from `x`, by a `rule` of the kernel. Nothing is checked."""
    if not runtime.computes(x):
        return

    target = runtime.target_of(x.device)
    count = 0 if x.shape[-1] % group else scale.shape[-1]
    tensors = q.view(torch.uint8), scales.stored(scale), x, *(() if up is None else (up,))
    codes, factors, x, *ups = views.groups(count, *tensors)
    tiles = tuning.silu_cast(x.numel(), group) if ups else tuning.cast(x.numel(), group, True)
    runtime.kernel(
        group_kernel.premake,
        target,
        launch_dependents_early=launch_dependents_early,
        leading=x.ndim - 1,
        width=x.shape[-1],
        group=group,
        rule=rule,
        fmt=checks.FP8_FORMATS[q.dtype],
        native=target.fp8_dot,
        ptx=target.ptx,
        **tiles._asdict(),
    )(q=codes, x=x, up=ups[0] if ups else None, scales=factors, bound=bound, eps=eps)
