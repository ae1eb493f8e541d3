"""Launches the block-scaled FP8 GEMM, alone or for a linear layer."""

import math
from typing import Any, NamedTuple

import torch

from ntops_quant import runtime, tuning
from ntops_quant.kernels.gemm import fp8_block_gemm as pointer_kernel
from ntops_quant.kernels.gemm import fp8_block_gemm_tma as tma_kernel
from ntops_quant.kernels.gemm import sum_splits
from ntops_quant.torch import checks, scales

# A block of -1 is built as one that outgrows any axis, so that one kernel serves every M.
_WHOLE_AXIS = 1 << 30


class Operand(NamedTuple):
    values: torch.Tensor
    scale: torch.Tensor
    block: tuple[int, int]


def operand(
    name: str,
    values: torch.Tensor,
    scale_name: str,
    scale: torch.Tensor,
    block_name: str,
    block: tuple[int, int],
) -> Operand:
    """Check one operand's scales and block, and return them as the kernels take them."""
    checks.block(block_name, block)

    if values.ndim != 2 and block[0] != 1:
        checks.fail(block_name, f"be one row high unless `{name}` is a matrix", block)

    scale = scale.view(1, 1) if scales.is_per_tensor(scale, block) else scale
    scales.check(scale_name, scale, name, values, block, (*scales.DTYPES, *checks.HALVES))
    height, width = (_WHOLE_AXIS if size == -1 else min(size, _WHOLE_AXIS) for size in block)

    return Operand(values, scales.stored(scale), (height, width))


def multiply(
    y: torch.Tensor,
    a: Operand,
    b: Operand,
    bias: torch.Tensor | None,
    invariant: bool,
    cast: str = "",
) -> None:
    """With a `cast` of "plain" or "pow2", `a` is 16-bit and the kernel finds its scales."""
    (n, k), target = b.values.shape, runtime.target_of(y.device)
    step = _step(k, a.block[1], b.block[1])
    fits = not cast and runtime.fits_descriptor(a.values) and runtime.fits_descriptor(b.values)
    tiles = tuning.fp8_block_gemm(
        len(y), n, k, step, target.native and step == 128 and fits, invariant, target
    )
    split = tiles.splits > 1
    partials = runtime.empty(y, (tiles.splits, *y.shape), dtype=torch.float32) if split else y[None]

    # An absent bias has a stand-in, which the kernels leave alone.
    has_bias, bias = bias is not None, y if bias is None else bias[None]
    options = {"n": n, "k": k, "block_a": a.block, "block_b": b.block, **tiles._asdict()}
    options |= {"has_bias": has_bias and not split, "prefetch": tiles.stages}
    arguments: dict[str, Any] = {
        "y": partials,
        "scale_a": a.scale,
        "scale_b": b.scale,
        "bias": bias,
    }

    if isinstance(tiles, tuning.Fp8TmaTiles):
        down = -(-len(y) // (tiles.halves * tiles.block_m))
        bands = -(-down // options.pop("band"))
        runtime.kernel(tma_kernel.premake, target, **options)(
            a=runtime.descriptor(a.values, (tiles.block_m, 128)),
            b=runtime.descriptor(b.values, (tiles.block_n, 128)),
            programs=2 * target.processors,
            band=-(-down // bands),
            **arguments,
        )
    else:
        for name, values in (("a", a.values), ("b", b.values)):
            options[f"fmt_{name}"] = checks.FP8_FORMATS.get(values.dtype, "e4m3")
            as_bytes = values.itemsize == 1 and not target.native
            arguments[name] = values.view(torch.uint8) if as_bytes else values

        runtime.kernel(pointer_kernel.premake, target, step=step, cast=cast, **options)(**arguments)

    if split:
        sizes = {"n": n, "splits": tiles.splits, **tuning.SPLIT_SUM._asdict()}
        add = runtime.kernel(sum_splits.premake, target, has_bias=has_bias, **sizes)
        add(y=y, partials=partials, bias=bias)


def _step(k: int, *widths: int) -> int:
    """Return the longest run of K, up to 128, that never straddles two scale blocks."""
    common = math.gcd(*(width for width in widths if width < k))

    return next(step for step in range(128, 0, -1) if common % step == 0)
