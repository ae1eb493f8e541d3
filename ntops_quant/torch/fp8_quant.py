"""FP8 casts with a scale for each tensor, token, group or block.

Each takes bf16, fp16 or fp32 with any strides, and returns `(q, scale)` with `x ≈ q * scale`. `fmt`
is "e4m3" or "e5m2", whose largest values, `MAX`, are 448 and 57344. Codes saturate there.
"""

import numbers

import torch

from ntops_quant import checks, runtime, tuning, views
from ntops_quant.formats import scales
from ntops_quant.kernels.casts import fp8_quant_per_block as block_kernel
from ntops_quant.kernels.casts import fp8_quant_per_tensor as tensor_kernel
from ntops_quant.layers import cast

Quantized = tuple[torch.Tensor, torch.Tensor]

_USUAL_HEIGHT = 128  # Of a block.


@runtime.public
def fp8_quant_per_tensor(
    x: torch.Tensor,
    scale: torch.Tensor | float | None = None,
    *,
    fmt: str = "e4m3",
    rounding: str = "even",
) -> Quantized:
    """Encode `x * (1 / scale)`, and return it with a new `[1]` scale.

    Args:
        x: bf16, fp16 or fp32, with any strides.
        scale: One fp32 element. By default it is `amax / MAX`, found on the device. Where it is 0,
            all bytes are 0 and the scale returned is 1.
        fmt: "e4m3" or "e5m2", whose largest values, `MAX`, are 448 and 57344. Codes saturate there.
        rounding: "even", or "half_away" for InfiniCore's e4m3 bytes.
    """
    checks.tensor("x", x, checks.FLOATS)
    checks.choice("rounding", rounding, ("even", "half_away"))
    q = _codes_like(x, fmt)

    if rounding == "half_away" and fmt != "e4m3":
        checks.fail("fmt", "be 'e4m3' for 'half_away' rounding", repr(fmt))

    given = None if scale is None else scales.single("scale", scale, x.device)

    if not runtime.computes(x):
        return q, x.new_ones(1, dtype=torch.float32) if given is None else given.clone()

    x, target = views.elements(x), runtime.target_of(x.device)
    width = x.shape[-1]
    tiles = tuning.tensor_cast(x.numel(), width, scale is None, target.fp8_dot)
    sizes = {"leading": x.ndim - 1, "width": width, **tiles._asdict()}
    given = cast.maxima(x) if given is None else given
    span = tuning.FEW_MAXIMA if len(given) <= tuning.FEW_MAXIMA else cast.MOST_MAXIMA
    result = runtime.empty(given, (1,))
    runtime.kernel(
        tensor_kernel.premake,
        target,
        dependent_launch=scale is None,
        maxima=span if scale is None else 0,
        fmt=fmt,
        half_away=rounding == "half_away",
        native=target.fp8_dot,
        **sizes,
    )(q=q.view(torch.uint8).view(-1, width), x=x, given=given, scale=result)

    return q, result


@runtime.public
def fp8_quant_per_token(
    x: torch.Tensor, *, fmt: str = "e4m3", scale_ub: torch.Tensor | float | None = None
) -> Quantized:
    """Return `x / scale` in FP8, and scales `[..., 1]` of `max(amax / MAX, 1 / (MAX * 512))`.

    Args:
        x: `[..., K]` in bf16, fp16 or fp32, with any strides.
        fmt: "e4m3" or "e5m2", whose largest values, `MAX`, are 448 and 57344. Codes saturate there.
        scale_ub: One fp32 element that caps each row's `amax`.
    """
    checks.rows("x", x, checks.FLOATS)
    q, scale = _codes_like(x, fmt), scales.allocate(x, (*x.shape[:-1], 1))
    bound = None if scale_ub is None else scales.single("scale_ub", scale_ub, x.device)
    cast.cast_groups(q, scale, x, x.shape[-1], "token", upper_bound=bound)

    return q, scale


@runtime.public
def fp8_quant_per_group(
    x: torch.Tensor,
    *,
    group_size: int = 128,
    fmt: str = "e4m3",
    eps: float = 1e-10,
    pow2_scale: bool = False,
    scale_layout: str = "row",
    scale_dtype: torch.dtype = torch.float32,
) -> Quantized:
    """Encode `x / scale`, with scales `[..., ceil(K / group_size)]` of `max(amax, eps) / MAX`.

    Args:
        x: `[..., K]` in bf16, fp16 or fp32, with any strides.
        group_size: The neighbours in a row that share a scale. A last group may be short.
        fmt: "e4m3" or "e5m2", whose largest values, `MAX`, are 448 and 57344. Codes saturate there.
        eps: The least `amax`, which keeps a group of zeros from dividing by zero.
        pow2_scale: Round the scales up to powers of two (UE8M0), from 1e-10 on.
        scale_layout: "row" is contiguous, "column" has strides `(1, rows)`, and "tma" also starts
            each column on a 16-byte boundary. All leading axes count as rows.
        scale_dtype: fp32 or, with `pow2_scale`, E8M0 bytes as `float8_e8m0fnu` or uint8.
    """
    checks.rows("x", x, checks.FLOATS)

    if not (isinstance(eps, numbers.Real) and 1e-18 <= eps <= 1e38):
        checks.fail("eps", "be a number from 1e-18 to 1e38", repr(eps))

    return _per_group(x, None, group_size, fmt, eps, pow2_scale, scale_layout, scale_dtype)


@runtime.public
def silu_mul_fp8(
    x: torch.Tensor,
    *,
    group_size: int = 128,
    pow2_scale: bool = False,
    scale_layout: str = "row",
    scale_dtype: torch.dtype = torch.float32,
) -> Quantized:
    """Return `fp8_quant_per_group(silu(x[..., :D]) * x[..., D:])` in e4m3, in one pass.

    The SiLU and the product are each rounded to `x.dtype`, as they are when run apart.

    Args:
        x: `[..., 2D]` in bf16, fp16 or fp32, with the gates first.
        group_size: As in `fp8_quant_per_group`.
        pow2_scale: As in `fp8_quant_per_group`.
        scale_layout: As in `fp8_quant_per_group`.
        scale_dtype: As in `fp8_quant_per_group`.
    """
    checks.rows("x", x, checks.FLOATS, multiple=2)
    gate, up = x.chunk(2, -1)

    return _per_group(gate, up, group_size, "e4m3", 1e-10, pow2_scale, scale_layout, scale_dtype)


@runtime.public
def fp8_quant_per_block(
    x: torch.Tensor,
    *,
    block: tuple[int, int] = (128, 128),
    fmt: str = "e4m3",
    pow2_scale: bool = False,
    scale_layout: str = "row",
    scale_dtype: torch.dtype = torch.float32,
) -> Quantized:
    """Return `x * (1 / scale)` in FP8, and a scale of `max(amax, 1e-4) / MAX` for each block.

    The scales are `[..., ceil(M / block[0]), ceil(K / block[1])]`.

    Args:
        x: `[..., M, K]` in bf16, fp16 or fp32. Each matrix has blocks of its own.
        block: The rows and the columns of a block; -1 is the whole axis.
        fmt: "e4m3" or "e5m2", whose largest values, `MAX`, are 448 and 57344. Codes saturate there.
        pow2_scale: As in `fp8_quant_per_group`.
        scale_layout: As in `fp8_quant_per_group`.
        scale_dtype: As in `fp8_quant_per_group`.
    """
    checks.rows("x", x, checks.FLOATS)
    checks.block("block", block)
    grid = scales.grid("x", x, block)
    q = _codes_like(x, fmt)
    scale = scales.allocate(x, grid, pow2_scale, scale_layout, scale_dtype)

    if not runtime.computes(x):
        return q, scale

    x, target = x[(None,) * (3 - x.ndim)], runtime.target_of(x.device)
    rows, width = x.shape[-2:]

    # One kernel serves every row count. Up to the usual height, that of the block itself does.
    height = -1 if block[0] > max(rows, _USUAL_HEIGHT) else block[0]
    tall = _USUAL_HEIGHT if height == -1 else height
    group = checks.group_size("block", block[1], width)
    runtime.kernel(
        block_kernel.premake,
        target,
        leading=x.ndim - 1,
        width=width,
        height=height,
        group=group,
        fmt=fmt,
        pow2=bool(pow2_scale),
        native=target.fp8_dot,
        **tuning.block_cast(x.numel(), tall, group, target.fp8_dot)._asdict(),
    )(
        q=q.view(torch.uint8).view(-1, rows, width),
        x=x,
        scales=scales.stored(scale).view(-1, 1 if height == -1 else -(-rows // height), grid[-1]),
    )

    return q, scale


def _codes_like(x: torch.Tensor, fmt: str) -> torch.Tensor:
    checks.choice("fmt", fmt, checks.FP8_DTYPES)

    return runtime.empty(x, x.shape, dtype=checks.FP8_DTYPES[fmt])


def _per_group(
    x: torch.Tensor,
    up: torch.Tensor | None,
    group_size: int,
    fmt: str,
    eps: float,
    pow2: bool,
    layout: str,
    dtype: torch.dtype,
) -> Quantized:
    group = checks.group_size("group_size", group_size, x.shape[-1])
    shape = (*x.shape[:-1], -(-x.shape[-1] // group))
    q = _codes_like(x, fmt)
    scale = scales.allocate(x, shape, pow2, layout, dtype)
    cast.cast_groups(q, scale, x, group, "pow2 group" if pow2 else "group", up=up, eps=float(eps))

    return q, scale
