"""Scale tensors: their layouts, and the forms in which the kernels take them."""

import math
import numbers
from collections.abc import Sequence

import torch

from ntops_quant import checks, runtime

DTYPES = (torch.float32, *checks.E8M0)


def allocate(
    like: torch.Tensor,
    shape: Sequence[int],
    pow2_scale: bool = False,
    scale_layout: str = "row",
    scale_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Check a cast's scale options, and allocate its scales. All leading axes count as rows."""
    checks.choice("scale_layout", scale_layout, ("row", "column", "tma"))
    checks.choice("scale_dtype", scale_dtype, DTYPES)

    if scale_dtype != torch.float32 and not pow2_scale:
        checks.fail("scale_dtype", "be torch.float32 unless `pow2_scale` is set", scale_dtype)

    if scale_layout == "row":
        return runtime.empty(like, shape, dtype=scale_dtype)

    rows = math.prod(shape[:-1])
    pitch = rows + (-rows % (16 // scale_dtype.itemsize) if scale_layout == "tma" else 0)

    strides = [math.prod(shape[axis + 1 : -1]) for axis in range(len(shape) - 1)]

    return runtime.empty(like, (shape[-1], pitch), scale_dtype).as_strided(shape, (*strides, pitch))


def stored(scale: torch.Tensor) -> torch.Tensor:
    """Triton has no E8M0 type, so such scales go as bytes."""
    return scale.view(torch.uint8) if scale.dtype in checks.E8M0 else scale


def single(
    name: str,
    value: torch.Tensor | float,
    device: torch.device,
    dtypes: Sequence[torch.dtype] = (torch.float32,),
) -> torch.Tensor:
    """Check a number or a one-element tensor, and return it as a tensor of shape `[1]`."""
    if not isinstance(value, torch.Tensor):
        if not isinstance(value, numbers.Real if dtypes[0].is_floating_point else numbers.Integral):
            checks.fail(
                name, f"be a tensor or a number of type {dtypes[0]}", repr(value), TypeError
            )

        return torch.full((1,), value, dtype=dtypes[0], device=device)

    checks.single(name, value, device, dtypes)

    return value.detach().view(1)


def grid(name: str, operand: torch.Tensor, block: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of the scales for the blocks of a row, a matrix, or a batch of matrices."""
    if operand.ndim < 2 and block[0] != 1:
        expected = "have two axes or more, unless its blocks are one row high"
        checks.fail(name, expected, f"shape {tuple(operand.shape)}")

    sizes = zip(operand.shape, (*[1] * operand.ndim, *block)[-operand.ndim :], strict=True)

    return tuple(1 if size == -1 else -(-length // size) for length, size in sizes)


def is_per_tensor(scale: object, block: Sequence[int]) -> bool:
    """The per-tensor cast returns its scale as `[1]`, whatever the rank of its input."""
    return tuple(block) == (-1, -1) and isinstance(scale, torch.Tensor) and scale.numel() == 1


def check(
    name: str,
    scale: torch.Tensor,
    operand_name: str,
    operand: torch.Tensor,
    block: Sequence[int],
    dtypes: Sequence[torch.dtype] = DTYPES,
) -> None:
    """Check that `scale` has one element for each block of `operand`."""
    why = f" for `{operand_name}` of {tuple(operand.shape)} in blocks of {tuple(block)}"
    checks.tensor(name, scale, dtypes, grid(operand_name, operand, block), operand.device, why)


def values(scale: torch.Tensor) -> torch.Tensor:
    """Return a checkpoint's scales in fp32. This serves loading: the kernels decode their own."""
    if scale.dtype not in checks.E8M0:
        return scale.float()

    table = [2.0 ** (byte - 127) for byte in range(255)] + [math.nan]

    return torch.tensor(table, dtype=torch.float32, device=scale.device)[stored(scale).int()]
