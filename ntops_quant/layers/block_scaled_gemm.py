"""Launches the GEMM of two matrices with block scales: dense, or by expert."""

import math
from typing import Any

import torch

from ntops_quant import checks, runtime, tuning
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.formats.operands import WHOLE_AXIS, Scaled, in_kernel
from ntops_quant.kernels.gemm import block_scaled, block_scaled_experts, widen
from ntops_quant.language.functions import DeviceFunction, bound
from ntops_quant.layers import splits
from ntops_quant.layers.rows import Rows

Bias = torch.Tensor | None


def dense(
    y: torch.Tensor,
    a: Scaled,
    b: Scaled,
    bias: Bias,
    invariant: bool,
    cast: DeviceFunction | None = None,
    after_cast: bool = False,
) -> None:
    """The GEMM applies any `cast` to each step of `a`. `after_cast` is the tile rule's."""
    (n, k), target, step = b.values.shape, runtime.target_of(y.device), step_of(a, b)
    regular = _is_regular(a, b)
    tiles = tuning.fp8_block_gemm(
        len(y), n, k, step, _tall(b), _takes_pipeline(a, b, target), invariant, target, after_cast
    )
    tiles = tiles if a.scale is not None or cast else tuning.for_16_bits(tiles)
    split = tiles.splits > 1
    partials = runtime.empty(y, (tiles.splits, *y.shape), dtype=torch.float32) if split else y[None]
    bias = None if bias is None else bias[None]
    words = regular and k % 4 == 0 and not (target.fp8_dot or tiles.widened or invariant)
    each = 4 if words else 1  # The codes in an element of the kernel's operands.
    (left, left_decoder), (right, right_decoder) = (
        _as_words(x.values) if words else _for_dot(x.values, tiles.widened, target) for x in (a, b)
    )

    if a.scale is None and not cast:
        right, right_decoder = _widened_to(b.values, a.values.dtype, target)

    runtime.kernel(
        block_scaled.premake,
        target,
        n=n,
        k=k // each,
        step=step // each,
        blocks=tuple((height, width // each) for height, width in (a.block, b.block)),
        decoders=(left_decoder, right_decoder),
        cast=cast,
        block_m=tiles.block_m,
        splits=tiles.splits,
        launch_dependents_early=split,
        **tiles.settings(),
    )(y=partials, a=left, b=right, scale_a=a.scale, scale_b=b.scale, bias=None if split else bias)

    if split:
        splits.add_up(y, partials, bias)


def expert_tiles(
    a: Scaled, b: Scaled, rows: Rows, role: str, invariant: bool, in_fp8: bool
) -> tuning.Fp8Tiles:
    tiles = ruled_tiles(b, rows, role, invariant, _takes_pipeline(a, b, rows.target, 128))

    return tiles if in_fp8 else tuning.for_16_bits(tiles)


def ruled_tiles(b: Scaled, rows: Rows, role: str, invariant: bool, tma: bool) -> tuning.Fp8Tiles:
    """`tma` says whether the operands suit the Hopper back end."""
    searches = rows.few and len(rows.ids) > 1
    count = tuning.INVARIANT_ROWS * rows.experts if invariant else rows.expected
    experts, n, k = b.values.shape
    tiles = tuning.fp8_experts(count, experts, n, k, role, tma and not searches, rows.target)

    return tiles._replace(block_m=tuning.FEW_ROUTES) if searches else tiles


def by_expert(
    a: Scaled,
    weights: dict[str, tuple[Scaled, Bias]],
    rows: Rows,
    tiles: tuning.Fp8Tiles,
    role: str,
    options: dict[str, Any],
    **arguments: Any,
) -> None:
    """`weights`, `options` and `arguments` are under the names of the pair."""
    # A table that is listed only now is not complete until the GEMM has waited for it.
    if not rows.is_listed(tiles.block_m, tiles.block_m):
        tiles = tiles._replace(prefetch_steps=0)

    located, tables = rows.locate(tiles.block_m, tiles.block_m, tiles.listed, role)
    left, left_decoder = _for_dot(a.values, False, rows.target)

    for name, (b, bias) in weights.items():
        arguments[name], right_decoder = (
            _for_dot(b.values, False, rows.target)
            if a.scale is not None or options.get("cast")
            else _widened_to(b.values, a.values.dtype, rows.target)
        )
        arguments |= {f"scale_{name}": b.scale, f"bias_{name}": bias}

    runtime.kernel(
        block_scaled_experts.premake,
        rows.target,
        n=b.values.shape[1],
        k=b.values.shape[2],
        blocks=(a.block, b.block),
        decoders=(left_decoder, right_decoder),
        step=step_of(a, b),
        splits=tiles.splits,
        gated=len(weights) == 2,
        **{"name": "fp8_grouped_gemm", "activate": None, "cast": None} | options,
        **located | tiles.settings(),
    )(a=left, scale_a=a.scale, **tables, **arguments)


def grouped(y: torch.Tensor, a: Scaled, b: Scaled, bias: Bias, rows: Rows, invariant: bool) -> None:
    tiles = expert_tiles(a, b, rows, "plain", invariant, a.scale is not None)
    by_expert(a, {"b": (b, bias)}, rows, tiles, "plain", {}, y=y)


def step_of(a: Scaled, b: Scaled) -> int:
    """Return the longest run of K, up to 128, that never straddles two scale blocks."""
    common = math.gcd(*(x.block[1] for x in (a, b) if x.block[1] < b.values.shape[-1]))

    return next(step for step in range(128, 0, -1) if common % step == 0)


def _tall(b: Scaled) -> int:
    """Return how many rows of weights share a scale within the loop over K."""
    return WHOLE_AXIS if b.block[1] == WHOLE_AXIS else b.block[0]


def _takes_pipeline(a: Scaled, b: Scaled, target: runtime.Target, least: int = 1) -> bool:
    """Say whether the Hopper back end can take two FP8 operands, and log the reason if not."""
    if a.scale is None or not target.tma:
        return False

    fits = _is_regular(a, b) and _tall(b) % least == 0

    if target.ptx and not fits:
        runtime.report_fallback(
            f"A GEMM on FP8 weights {tuple(b.values.shape)} runs on the slower Triton back end:"
            " Hopper's needs rows that start on 16-byte boundaries, and scales for blocks of 128."
        )

    return fits


def _is_regular(a: Scaled, b: Scaled) -> bool:
    """Say whether both are codes in aligned rows, and a step takes 128 of them."""
    aligned = all(runtime.fits_descriptor(x.values) for x in (a, b))

    return a.scale is not None and aligned and step_of(a, b) == 128


def _for_dot(values: torch.Tensor, ahead: bool, target: runtime.Target) -> tuple[torch.Tensor, Any]:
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


def _widened_to(
    codes: torch.Tensor, dtype: torch.dtype, target: runtime.Target
) -> tuple[torch.Tensor, Any]:
    """Return weights and their decoder, for a product in the 16-bit `dtype`."""
    options = {"fmt": checks.FP8_FORMATS[codes.dtype], "native": target.fp8_dot}

    return codes.view(torch.uint8), bound(fp8.widen_weights, dtype=in_kernel(dtype), **options)


def _as_words(values: torch.Tensor) -> tuple[torch.Tensor, Any]:
    return values.view(torch.int32), bound(fp8.widen_words, fmt=checks.FP8_FORMATS[values.dtype])
