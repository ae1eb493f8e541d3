"""T2: the block-scaled FP8 GEMM."""

import math

import torch

from ntops_quant import runtime, tuning
from ntops_quant.kernels import fp8_block_gemm as pointer_kernel
from ntops_quant.kernels import fp8_block_gemm_tma as tma_kernel
from ntops_quant.kernels import sum_splits
from ntops_quant.torch import checks, scales

# A block of -1 is built as one that outgrows any axis, so that one kernel serves every M.
_WHOLE_AXIS = 1 << 30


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
) -> torch.Tensor:
    """Return `(a * scale_a) @ (b * scale_b).T + bias` as `[..., N]`.

    The product of at most 128 of K is scaled and added in fp32, and the sum is rounded once.

    Args:
        a: `[M, K]` in e4m3 or e5m2; or `[..., K]`, if `block_a` is one row high.
        b: `[N, K]` in e4m3 or e5m2.
        scale_a, scale_b: One multiplier for each block of the operand, a short last block included,
            with any strides. They are fp32, or E8M0 as `float8_e8m0fnu` or uint8.
        block_a, block_b: The rows and the columns of a block; -1 is the whole axis.
        bias: `[N]` in any float dtype.
        out_dtype: bf16, fp16 or fp32.
    """
    checks.rows("a", a, checks.FP8_FORMATS)
    checks.tensor("b", b, checks.FP8_FORMATS, ("N", a.shape[-1]), a.device)
    checks.choice("out_dtype", out_dtype, checks.FLOATS)
    scale_a, block_a = _checked_scales("a", a, scale_a, block_a)
    scale_b, block_b = _checked_scales("b", b, scale_b, block_b)
    n, k = b.shape

    if bias is not None:
        checks.tensor("bias", bias, checks.PARAMETERS, (n,), a.device)

    result = a.new_empty((*a.shape[:-1], n), dtype=out_dtype)

    if result.numel():
        a, scale_a = a.reshape(-1, k), scale_a.reshape(-1, scale_a.shape[-1])
        _launch(result.view(-1, n), a, b, scale_a, scale_b, block_a, block_b, bias)

    return result


def _launch(
    y: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    block_a: tuple[int, int],
    block_b: tuple[int, int],
    bias: torch.Tensor | None,
) -> None:
    (n, k), target = b.shape, runtime.target_of(y.device)
    step = _step(k, block_a[1], block_b[1])
    tma = target.native and step == 128 and all(map(runtime.fits_descriptor, (a, b)))
    tiles = tuning.fp8_block_gemm(len(y), n, k, step, tma, target)
    split = tiles.splits > 1
    partials = y.new_empty((tiles.splits, *y.shape), dtype=torch.float32) if split else y[None]

    # An absent bias has a stand-in, which the kernels leave alone.
    has_bias, bias = bias is not None, y if bias is None else bias[None]
    options = {"n": n, "k": k, "block_a": block_a, "block_b": block_b, **tiles._asdict()}
    options |= {"has_bias": has_bias and not split, "prefetch": tiles.stages}

    if isinstance(tiles, tuning.Fp8TmaTiles):
        gemm = runtime.kernel(tma_kernel.premake, target, **options)
        a = runtime.descriptor(a, (tiles.block_m, 128))
        b = runtime.descriptor(b, (tiles.block_n, 128))
    else:
        formats = {"fmt_a": checks.FP8_FORMATS[a.dtype], "fmt_b": checks.FP8_FORMATS[b.dtype]}
        gemm = runtime.kernel(pointer_kernel.premake, target, step=step, **formats, **options)
        a, b = (a, b) if target.native else (a.view(torch.uint8), b.view(torch.uint8))

    gemm(y=partials, a=a, b=b, scale_a=scale_a, scale_b=scale_b, bias=bias)

    if split:
        sizes = {"n": n, "splits": tiles.splits, "block": 512}
        add = runtime.kernel(sum_splits.premake, target, warps=4, has_bias=has_bias, **sizes)
        add(y=y, partials=partials, bias=bias)


def _checked_scales(
    name: str, operand: torch.Tensor, scale: torch.Tensor, block: tuple[int, int]
) -> tuple[torch.Tensor, tuple[int, int]]:
    """Check one operand's scales and block, and return them as the kernels take them."""
    checks.block(f"block_{name}", block)

    # The per-tensor cast returns its scale as `[1]`.
    if tuple(block) == (-1, -1) and isinstance(scale, torch.Tensor) and scale.numel() == 1:
        scale = scale.view(1, 1)

    if operand.ndim != 2 and block[0] != 1:
        checks.fail(f"block_{name}", f"be one row high unless `{name}` is a matrix", block)

    scales.check(f"scale_{name}", scale, name, operand, block)
    height, width = (_WHOLE_AXIS if size == -1 else min(size, _WHOLE_AXIS) for size in block)

    return scales.stored(scale), (height, width)


def _step(k: int, *widths: int) -> int:
    """Return the longest run of K, up to 128, that never straddles two scale blocks."""
    common = math.gcd(*(width for width in widths if width < k))

    return next(step for step in range(128, 0, -1) if common % step == 0)
