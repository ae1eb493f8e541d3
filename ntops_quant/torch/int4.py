"""INT4 casts with one scale for each group of a row."""

import torch

from ntops_quant import checks, runtime, tuning, views
from ntops_quant.formats import scales
from ntops_quant.kernels.casts.int4 import premake_dequant, premake_quant

_FLIPS = {"signed": 0, "offset8": 8}  # What each encoding XORs onto two's complement.
_ALIGNMENT = 64


@runtime.public
def int4_quant(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    *,
    group_size: int = 128,
    encoding: str = "signed",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Round `x / scale` to the nearest even integer from -8 to 7, and return `(packed, scale)`.

    `packed` is uint8 with the even column in the low nibble. Each row starts on a 64-byte boundary
    and is padded with zeros to the next. Under a given scale, Inf saturates and NaN gives 0.

    Args:
        x: `[..., K]` in bf16, fp16 or fp32, with any strides.
        scale: `[..., ceil(K / group_size)]` in fp32. By default it is `amax / 7.5`, or 2^-23 for 0.
        group_size: An even number, or -1 for the whole row.
        encoding: "signed" stores two's complement, and "offset8" stores the value plus 8.
    """
    checks.rows("x", x, checks.FLOATS)
    checks.choice("encoding", encoding, _FLIPS)
    *rows, width = x.shape
    pitch = _pitch(width)
    group = _group(group_size, width)
    grid = (*rows, -(-width // group))

    if scale is not None:
        checks.tensor("scale", scale, (torch.float32,), grid, x.device)

    # Torch's allocators align to 64 bytes or more.
    packed = runtime.empty(x, (*rows, pitch), dtype=torch.uint8)
    result = scales.allocate(x, grid) if scale is None else scale

    if runtime.computes(x):
        whole = width == 2 * pitch and width % group == 0
        x, codes, factors = views.groups(grid[-1] if whole else 0, x, packed, result)
        runtime.kernel(
            premake_quant,
            target := runtime.target_of(x.device),
            leading=views.leading(x, factors),
            width=x.shape[-1],
            pitch=codes.shape[-1],
            group=group,
            dynamic=scale is None,
            flip=_FLIPS[encoding],
            warp_size=target.warp_size,
            **tuning.cast(x.numel(), group, True, 4)._asdict(),
        )(packed=codes, x=x, scales=factors)

    return packed, result


@runtime.public
def int4_dequant(
    packed: torch.Tensor,
    scale: torch.Tensor,
    *,
    cols: int,
    group_size: int = 128,
    encoding: str = "signed",
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """Decode what `int4_quant` returned, padded or not, to `[..., cols]`.

    Args:
        packed: uint8 rows of at least `ceil(cols / 2)` bytes, the even column in the low nibble.
        scale: `[..., ceil(cols / group_size)]` in fp32.
        cols: The width of the result, which the rows' padding hides.
        group_size: As given to `int4_quant`.
        encoding: As given to `int4_quant`.
        out_dtype: bf16, fp16 or fp32.
    """
    checks.rows("packed", packed, (torch.uint8,))
    checks.choice("encoding", encoding, _FLIPS)
    checks.choice("out_dtype", out_dtype, checks.FLOATS)

    if not (isinstance(cols, int) and cols > 0):
        checks.fail("cols", "be a positive integer", repr(cols))

    *rows, size = packed.shape
    payload, group = -(-cols // 2), _group(group_size, cols)

    if not payload <= size <= _pitch(cols):
        expected = (
            f"have {payload} bytes a row for {cols} columns, or up to {_pitch(cols)} with padding"
        )
        checks.fail("packed", expected, size)

    checks.tensor("scale", scale, (torch.float32,), (*rows, -(-cols // group)), packed.device)
    y = runtime.empty(packed, (*rows, cols), dtype=out_dtype)

    if runtime.computes(y):
        packed, scale = views.rows(packed), views.rows(scale)
        runtime.kernel(
            premake_dequant,
            runtime.target_of(y.device),
            leading=views.leading(packed, scale),
            width=cols,
            group=group,
            flip=_FLIPS[encoding],
            **tuning.cast(y.numel(), group, False, 4)._asdict(),
        )(y=views.rows(y), packed=packed, scales=scale)

    return y


def _pitch(width: int) -> int:
    return -(-width // (2 * _ALIGNMENT)) * _ALIGNMENT


def _group(group_size: int, width: int) -> int:
    group = checks.group_size("group_size", group_size, width)

    if group == width:
        return 2 * _pitch(width)

    if group % 2:
        checks.fail("group_size", "be even, so that no byte lies in two groups", group_size)

    return group
