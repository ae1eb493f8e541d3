"""`torch.nn.functional`'s scaled products, for the FP8 and the MXFP4 W4A16 recipes."""

from collections.abc import Sequence
from typing import Any

import torch

import ntops_quant
from ntops_quant import Mxfp4Weight, checks
from ntops_quant.dropin.packing import packed

_FP8_BLOCKS = {
    "TensorWise": (-1, -1),
    "RowWise": (1, -1),
    "BlockWise1x128": (1, 128),
    "BlockWise128x128": (128, 128),
}
_MXFP4 = "BlockWise1x32"

# Torch has the second from 2.8 on.
_FP4 = [getattr(torch, name) for name in ("uint8", "float4_e2m1fn_x2") if hasattr(torch, name)]


def scaled_mm(
    mat_a: torch.Tensor,
    mat_b: Any,
    scale_a: Any,
    scale_recipe_a: Any,
    scale_b: Any,
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: torch.Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """Return `mat_a @ mat_b` for `[M, K]` and `[K, N]` in FP8, or as `scaled_grouped_mm` does.

    A recipe is a `ScalingType` or its name. Its scales, with any strides, are one element for
    `TensorWise`; `[M, 1]` or `[1, N]` for `RowWise`; `[rows, K/128]` for `BlockWise1x128`; and
    `[K/128, rows/128]` for `BlockWise128x128`, whose first axis may be padded to a multiple of 4.
    An `output_dtype` of None is that of `mat_a`. An FP8 result is unscaled, and saturates.
    `use_fast_accum` changes nothing.
    """
    _check_options(swizzle_a, swizzle_b, contraction_dim, 2, 2)

    if _name("scale_recipe_b", scale_recipe_b) == _MXFP4:
        checks.tensor("mat_a", mat_a, checks.HALVES, ("M", "K"), why=f" for {_MXFP4}")
        weight = _w4a16(mat_a, mat_b, scale_a, scale_recipe_a, scale_b, output_dtype, ())
        bias = None if bias is None else bias[None]

        return ntops_quant.mxfp4_grouped_gemm(mat_a[None], weight, bias=bias)[0]

    recipe_a = _fp8_recipe("scale_recipe_a", scale_recipe_a)
    recipe_b = _fp8_recipe("scale_recipe_b", scale_recipe_b)
    checks.tensor("mat_a", mat_a, checks.FP8_FORMATS, ("M", "K"))
    checks.tensor("mat_b", mat_b, checks.FP8_FORMATS, (mat_a.shape[1], "N"), mat_a.device)
    dtype = output_dtype or mat_a.dtype
    checks.choice("output_dtype", dtype, (*checks.FLOATS, *checks.FP8_FORMATS))
    fmt = checks.FP8_FORMATS.get(dtype)
    y = ntops_quant.fp8_block_gemm(
        mat_a,
        mat_b.T,
        _fp8_scales("scale_a", scale_a, recipe_a, mat_a),
        _fp8_scales("scale_b", scale_b, recipe_b, mat_b.T),
        block_a=_FP8_BLOCKS[recipe_a],
        block_b=_FP8_BLOCKS[recipe_b],
        bias=bias,
        out_dtype=torch.float32 if fmt else dtype,
    )

    return ntops_quant.fp8_quant_per_tensor(y, y.new_ones(1), fmt=fmt)[0] if fmt else y


def scaled_grouped_mm(
    mat_a: torch.Tensor,
    mat_b: Any,
    scale_a: Any,
    scale_recipe_a: Any,
    scale_b: Any,
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: torch.Tensor | None = None,
    offs: torch.Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """`mxfp4_grouped_gemm` of an unscaled 16-bit `mat_a`, whose scale and recipe are None.

    `mat_b` is `[E, K/2, N]` in uint8 or `float4_e2m1fn_x2`, with E8M0 scales `[E, K/32, N]` and the
    recipe `BlockWise1x32`. The first call packs it and keeps a copy. Each later call compares the
    two, which waits for the device, and packs again if they differ. To avoid that cost, pass an
    `Mxfp4Weight`, and None as its scales.
    """
    _check_options(swizzle_a, swizzle_b, contraction_dim, getattr(mat_a, "ndim", 2), 3)

    if (recipe := _name("scale_recipe_b", scale_recipe_b)) != _MXFP4:
        checks.fail("scale_recipe_b", f"be {_MXFP4}, the only grouped recipe", recipe)

    weight = _w4a16(mat_a, mat_b, scale_a, scale_recipe_a, scale_b, output_dtype, ("E",))

    return ntops_quant.mxfp4_grouped_gemm(mat_a, weight, offs, bias=bias)


def _single(name: str, value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value

    if len(value) > 1:
        got = [getattr(item, "name", type(item).__name__) for item in value]
        checks.fail(name, "have one level of scales, unlike NVFP4", got)

    return value[0] if value else None


def _name(name: str, value: Any) -> Any:
    value = _single(name, value)

    return getattr(value, "name", value)


def _check_options(
    swizzle_a: Any, swizzle_b: Any, contraction_dim: Sequence[int], ndim_a: int, ndim_b: int
) -> None:
    for name, swizzle in (("swizzle_a", swizzle_a), ("swizzle_b", swizzle_b)):
        checks.choice(name, _name(name, swizzle), (None, "NO_SWIZZLE"))

    # Torch checks the sizes of other axes too, and then multiplies along these all the same.
    usual = [(a, b) for a in (-1, ndim_a - 1) for b in (-2, ndim_b - 2)]
    checks.choice("contraction_dim", tuple(contraction_dim), ((), *usual))


def _fp8_recipe(name: str, value: Any) -> str:
    checks.choice(name, recipe := _name(name, value), _FP8_BLOCKS)

    return recipe


def _fp8_scales(name: str, value: Any, recipe: str, operand: torch.Tensor) -> torch.Tensor:
    """Check scales in Torch's layout, and view them with a row for each row of blocks."""
    scale, (rows, k) = _single(name, value), operand.shape
    steps, bands = -(-k // 128), -(-rows // 128)
    checks.tensor(name, scale, (*checks.FLOATS, *checks.E8M0))

    def shaped(*shape: int) -> torch.Tensor:
        checks.tensor(name, scale, (scale.dtype,), shape, why=f" for {recipe}")

        return scale

    if recipe == "RowWise":
        return shaped(rows, 1) if name == "scale_a" else shaped(1, rows).T

    if recipe == "BlockWise128x128":
        return shaped(steps if scale.shape[:1] == (steps,) else steps + -steps % 4, bands)[:steps].T

    return scale


def _w4a16(
    mat_a: torch.Tensor,
    mat_b: Any,
    scale_a: Any,
    recipe_a: Any,
    scale_b: Any,
    output_dtype: torch.dtype | None,
    leading: tuple[str, ...],
) -> Mxfp4Weight:
    """Check the recipe's arguments, and return the packed weights."""
    if (recipe := _name("scale_recipe_a", recipe_a)) is not None:
        checks.fail("scale_recipe_a", "be None, since MXFP4 weights take 16-bit inputs", recipe)

    if _single("scale_a", scale_a) is not None:
        checks.fail("scale_a", "be None, since MXFP4 weights take 16-bit inputs", "scales")

    checks.rows("mat_a", mat_a, checks.HALVES, multiple=32)
    checks.choice("output_dtype", output_dtype, (mat_a.dtype, None))

    if isinstance(mat_b, Mxfp4Weight):
        return mat_b

    k, scales, device = mat_a.shape[-1], _single("scale_b", scale_b), mat_a.device
    checks.tensor("mat_b", mat_b, _FP4, (*leading, k // 2, "N"), device)
    checks.tensor(
        "scale_b", scales, checks.E8M0, (*mat_b.shape[:-2], k // 32, mat_b.shape[-1]), device
    )

    return packed(mat_b, scales)
