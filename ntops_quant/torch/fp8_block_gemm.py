"""T2: the block-scaled FP8 GEMM."""

import torch

from ntops_quant import checks, runtime
from ntops_quant.layers import block_scaled as fp8_launch


@runtime.public
def fp8_block_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    block_a: tuple[int, int] = (1, 128),
    block_b: tuple[int, int] = (128, 128),
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """Return `(a * scale_a) @ (b * scale_b).T + bias` as `[..., N]`.

    The product of at most 128 of K is scaled and added in fp32, and the sum is rounded once.

    Args:
        a: `[M, K]` in e4m3 or e5m2; or `[..., K]`, if `block_a` is one row high.
        b: `[N, K]` in e4m3 or e5m2.
        scale_a: One multiplier for each block of `a`, a short last block included, with any
            strides. It is fp32, bf16 or fp16, or E8M0 as `float8_e8m0fnu` or uint8.
        scale_b: The same for `b`.
        block_a: The rows and the columns of a block of `a`; -1 is the whole axis.
        block_b: The same for `b`.
        bias: `[N]` in any float dtype.
        out_dtype: bf16, fp16 or fp32.
        out: Where to write the result, which must overlap no other argument.
        batch_invariant: Make a row's bits independent of the other rows, at some cost for few rows.
    """
    checks.rows("a", a, checks.FP8_FORMATS)
    checks.tensor("b", b, checks.FP8_FORMATS, ("N", a.shape[-1]), a.device)
    checks.choice("out_dtype", out_dtype, checks.FLOATS)
    left = fp8_launch.operand("a", a, "scale_a", scale_a, "block_a", block_a)
    right = fp8_launch.operand("b", b, "scale_b", scale_b, "block_b", block_b)
    n, k = b.shape

    if bias is not None:
        checks.tensor("bias", bias, checks.PARAMETERS, (n,), a.device)

    y = checks.result(out, a, (*a.shape[:-1], n), out_dtype)

    if runtime.computes(y) and left.scale is not None:
        left = left._replace(
            values=a.reshape(-1, k), scale=left.scale.reshape(-1, left.scale.shape[-1])
        )
        fp8_launch.multiply(y.view(-1, n), left, right, bias, batch_invariant)

    return y
