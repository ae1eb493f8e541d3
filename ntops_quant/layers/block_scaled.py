"""Launches the block-scaled FP8 GEMM, alone or for a linear layer."""

import math
from typing import Any, NamedTuple

import torch

from ntops_quant import checks, runtime, tuning
from ntops_quant.formats import scales
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.kernels.gemm import block_scaled, widen
from ntops_quant.language.functions import bound
from ntops_quant.layers import splits
from ntops_quant.layers.cast import cast_groups

# A block of -1 is built as one that outgrows any axis, so that one kernel serves every M.
_WHOLE_AXIS = 1 << 30


class Operand(NamedTuple):
    values: torch.Tensor
    scale: torch.Tensor | None  # Without one, the values are 16-bit and the kernel casts them.
    block: tuple[int, int]


def operand(
    name: str,
    values: torch.Tensor,
    scale_name: str,
    scale: torch.Tensor,
    block_name: str,
    block: tuple[int, int],
    by_expert: bool = False,
) -> Operand:
    """Check one operand's scales and block, and return them as the kernels take them."""
    checks.block(block_name, block)

    if values.ndim != 2 + by_expert and block[0] != 1:
        checks.fail(block_name, f"be one row high unless `{name}` is a matrix", block)

    scale = scale.view(1, 1) if scales.is_per_tensor(scale, block) and not by_expert else scale
    scales.check(scale_name, scale, name, values, block, (*scales.DTYPES, *checks.HALVES))
    height, width = (_WHOLE_AXIS if size == -1 else min(size, _WHOLE_AXIS) for size in block)

    return Operand(values, scales.stored(scale), (height, width))


def empty_operand(like: torch.Tensor, rows: int, k: int, group: int, by_column: bool) -> Operand:
    """Allocate e4m3 rows. The scales of those that are read in order load fastest `by_column`."""
    groups, codes = -(-k // group), runtime.empty(like, (rows, k), torch.float8_e4m3fn)

    if not by_column:
        return Operand(codes, runtime.empty(like, (rows, groups), torch.float32), (1, group))

    # With one kind of pitch, one kernel serves every count.
    scale = runtime.empty(like, (groups, rows + -rows % 16), torch.float32)

    return Operand(codes, scale.T[:rows], (1, group))


def cast(x: torch.Tensor, group: int, pow2: bool, by_column: bool) -> Operand:
    """Cast a matrix of activations for the GEMM that follows."""
    rows, k = x.shape
    a, rule = empty_operand(x, rows, k, group, by_column), "pow2 group" if pow2 else "group"
    assert a.scale is not None
    cast_groups(a.values, a.scale, x, min(group, k), rule, eps=1e-10, launch_dependents_early=True)

    return a


def multiply(
    y: torch.Tensor,
    a: Operand,
    b: Operand,
    bias: torch.Tensor | None,
    invariant: bool,
    pow2: bool = False,
    after_cast: bool = False,
) -> None:
    """`pow2` says whether the scales that the kernel finds for `a` are powers of two.

    Right after `cast`, the GEMM starts early enough to fetch weights while it waits.
    """
    (n, k), target = b.values.shape, runtime.target_of(y.device)
    step = step_of(k, a.block[1], b.block[1])
    fits = a.scale is not None and all(runtime.fits_descriptor(x.values) for x in (a, b))
    regular = fits and step == 128
    tiles = tuning.fp8_block_gemm(
        len(y), n, k, step, b.block[0], target.tma and regular, invariant, target
    )
    tiles = tiles if after_cast else tiles._replace(prefetch_steps=0)
    split = tiles.splits > 1
    partials = runtime.empty(y, (tiles.splits, *y.shape), dtype=torch.float32) if split else y[None]
    bias = None if bias is None else bias[None]
    words = regular and k % 4 == 0 and not (target.fp8_dot or tiles.widened or invariant)
    each = 4 if words else 1  # The codes in an element of the kernel's operands.
    (left, left_decoder), (right, right_decoder) = (
        _as_words(x.values) if words else for_dot(x.values, tiles.widened, target) for x in (a, b)
    )

    runtime.kernel(
        block_scaled.premake,
        target,
        n=n,
        k=k // each,
        step=step // each,
        blocks=tuple((height, width // each) for height, width in (a.block, b.block)),
        decoders=(left_decoder, right_decoder),
        cast=bound(fp8.cast_operand, pow2=pow2, native=target.fp8_dot) if a.scale is None else None,
        **tiles.settings(),
    )(y=partials, a=left, b=right, scale_a=a.scale, scale_b=b.scale, bias=None if split else bias)

    if split:
        splits.add_up(y, partials, bias)


def for_dot(values: torch.Tensor, ahead: bool, target: runtime.Target) -> tuple[torch.Tensor, Any]:
    """Return an operand and its decoder. Without FP8 types, it is widened, maybe `ahead`."""
    if target.fp8_dot or values.itemsize > 1:
        return values, None

    fmt, codes = checks.FP8_FORMATS[values.dtype], values.view(torch.uint8)

    if not ahead:
        return codes, bound(fp8.widen_operand, fmt=fmt)

    wide = runtime.empty(values, values.shape, torch.float16)
    sizes = {"k": values.shape[1], **tuning.WIDEN._asdict()}
    runtime.kernel(widen.premake, target, fmt=fmt, **sizes)(y=wide, codes=codes)

    return wide, None


def _as_words(values: torch.Tensor) -> tuple[torch.Tensor, Any]:
    return values.view(torch.int32), bound(fp8.widen_words, fmt=checks.FP8_FORMATS[values.dtype])


def step_of(k: int, *widths: int) -> int:
    """Return the longest run of K, up to 128, that never straddles two scale blocks."""
    common = math.gcd(*(width for width in widths if width < k))

    return next(step for step in range(128, 0, -1) if common % step == 0)
