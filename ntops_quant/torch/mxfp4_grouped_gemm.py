"""T1: the MXFP4 W4A16 grouped expert GEMM."""

import torch

from ntops_quant import runtime
from ntops_quant.formats.mxfp4.weight import Mxfp4Weight, check_weight
from ntops_quant.layers import weight_only as packed_launch


@runtime.public
def mxfp4_grouped_gemm(
    x: torch.Tensor,
    weight: Mxfp4Weight,
    offs: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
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
        out: Where to write the result, which must overlap no other argument.
        batch_invariant: A row's bits never depend on the other rows, so this changes nothing.

    Returns:
        `[M, N]` or `[E, M, N]`. Rows from `offs[-1]` on are left uninitialised.
    """
    check_weight("weight", weight)

    return packed_launch.grouped(x, weight, offs, bias, out)
