"""T1: the MXFP4 W4A16 grouped expert GEMM."""

import torch

from ntops_quant import runtime, tuning
from ntops_quant.kernels.mxfp4_grouped_gemm import premake
from ntops_quant.torch import checks
from ntops_quant.torch.mxfp4_weight import Mxfp4Weight, check_weight

# The widest spread of a row's scales that each dtype holds exactly; in bf16, with room left for
# small activations. Weights beyond it are decoded to fp32 instead.
_MAX_SPREAD = {torch.bfloat16: 64, torch.float16: 24}


def mxfp4_grouped_gemm(
    x: torch.Tensor,
    weight: Mxfp4Weight,
    offs: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multiply each expert's rows of `x` by its transposed weights, and add its bias.

    The sum is taken in fp32 and rounded once to `x.dtype`. Nothing waits for the device.

    Args:
        x: bf16 or fp16, with any strides: `[M, K]` sorted by expert with `offs`, or `[E, M, K]`
            without.
        weight: `[E, N, K]`, from `pack_mxfp4_weight`.
        offs: `[E]` in int32 or int64, the row at which each expert ends. Equal neighbours mean an
            empty expert.
        bias: `[E, N]` in any float dtype.

    Returns:
        `[M, N]` or `[E, M, N]`. Rows from `offs[-1]` on are left uninitialised.
    """
    check_weight("weight", weight)
    (experts, n, k), device = weight.shape, weight.device

    if offs is None:
        checks.tensor("x", x, checks.HALVES, (experts, "M", k), device, " without `offs`")
    else:
        checks.tensor("x", x, checks.HALVES, ("M", k), device, " with `offs`")
        checks.tensor("offs", offs, checks.INDICES, (experts,), device)

    if bias is not None:
        checks.tensor("bias", bias, checks.PARAMETERS, (experts, n), device)

    y = x.new_empty((*x.shape[:-1], n))

    if not y.numel():
        return y

    m, target = x.shape[-2], runtime.target_of(device)
    relative = weight.spread <= _MAX_SPREAD[x.dtype]
    tiles = tuning.mxfp4_grouped_gemm(y.numel() // n, experts, n, relative, target)

    if offs is None:
        row_tiles = experts * -(-m // tiles.block_m)
    else:
        # The most that any `offs` can need: a tile for each expert's first row, then full ones.
        busy = min(m, experts)
        row_tiles = busy + (m - busy) // tiles.block_m

    # An absent tensor has a stand-in, which the kernel leaves alone.
    runtime.kernel(
        premake,
        target,
        experts=experts,
        n=n,
        k=k,
        uniform=offs is None,
        relative=relative,
        has_bias=bias is not None,
        ptx=target.ptx,
        **tiles._asdict(),
    )(
        words=weight.words,
        scales=weight.scales,
        tops=weight.tops,
        bias=weight.tops if bias is None else bias,
        ends=weight.tops[:, 0] if offs is None else offs,
        x=x if offs is None else x[None],
        y=y if offs is None else y[None],
        tiles=row_tiles,
    )

    return y
