"""The block-FP8 linear layer."""

import torch

from ntops_quant import checks, runtime, tuning
from ntops_quant.layers import block_scaled as fp8_launch


@runtime.public
def fp8_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    *,
    block: tuple[int, int] = (128, 128),
    bias: torch.Tensor | None = None,
    pow2_scale: bool = False,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """Cast `x` to e4m3, and return `x @ (weight * weight_scale).T + bias` as `[..., N]`.

    Up to the order of the sum, this is `fp8_quant_per_group` followed by `fp8_block_gemm`.

    Args:
        x: `[..., K]` in bf16 or fp16, which the result has too.
        weight: `[N, K]` in e4m3 or e5m2.
        weight_scale: A checkpoint's `weight_scale_inv` as stored: one multiplier for each block, in
            fp32, bf16 or fp16, or E8M0 as `float8_e8m0fnu` or uint8.
        block: The rows and the columns of a block of `weight`; -1 is the whole axis. Each row of
            `x` is cast in groups of as many columns.
        bias: `[N]` in any float dtype.
        pow2_scale: Round the scales of `x` up to powers of two.
        out: Where to write the result, which must overlap no other argument.
        batch_invariant: Make a row's bits independent of the other rows, at some cost for few rows.
    """
    checks.rows("x", x, checks.HALVES)
    checks.tensor("weight", weight, checks.FP8_FORMATS, ("N", x.shape[-1]), x.device)
    b = fp8_launch.operand("weight", weight, "weight_scale", weight_scale, "block", block)
    n, k = weight.shape

    if bias is not None:
        checks.tensor("bias", bias, checks.PARAMETERS, (n,), x.device)

    y = checks.result(out, x, (*x.shape[:-1], n), x.dtype)

    if not runtime.computes(y):
        return y

    m, group = y.numel() // n, b.block[1]

    inside = group == 128 and tuning.casts_inside(m, n, k, runtime.target_of(x.device))

    if inside and not batch_invariant:
        a = fp8_launch.Operand(x.reshape(m, k), None, (1, group))
        fp8_launch.multiply(y.view(m, n), a, b, bias, False, pow2_scale)
    else:
        a = fp8_launch.cast(x.reshape(m, k), group, pow2_scale, by_column=True)
        fp8_launch.multiply(y.view(m, n), a, b, bias, batch_invariant, after_cast=True)

    return y
