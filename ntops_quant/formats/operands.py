"""The two forms in which a GEMM takes a matrix. A weight's format picks one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ntops_quant.language.functions import DeviceFunction

# A block of -1 is built as one that outgrows any axis, so that one kernel serves every row count.
WHOLE_AXIS = 1 << 30


class Scaled(NamedTuple):
    """FP8 codes with a scale for each block, or 16-bit values without."""

    values: torch.Tensor
    scale: torch.Tensor | None = None
    block: tuple[int, int] = (1, WHOLE_AXIS)


class Decoder(NamedTuple):
    """For 4-bit codes in the order of `runs.py`. A run of scales serves `group` columns."""

    name: str
    group: int
    scale_words: int  # For 16 rows and one group. Their zero points, if any, take 8.
    decode: DeviceFunction  # From tiles of an `Encoded`'s four tensors to `[rows, K]`.
    rescale: DeviceFunction | None = None  # Applies `row_scales` to the sums, if `decode` did not.
    widen: DeviceFunction | None = None  # Brings the activations to the decoded weights' dtype.
    fp8: bool = False  # Whether it decodes to FP8, for inputs that `fp8.interleaved` has ordered.
    step_scales: DeviceFunction | None = None  # A step's `[1, rows]`, if `decode` left them out.

    # Rearranges the codes and the scales. Padding is then not cleared, since that would wait for
    # each load, so `decode` must give finite values for any bits.
    view: Callable[..., Any] | None = None


class Encoded(NamedTuple):
    """Weights that the GEMM decodes in its registers."""

    shape: tuple[int, ...]
    decoder: Decoder
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None
    row_scales: torch.Tensor | None = None


def in_kernel(dtype: torch.dtype) -> tl.dtype:
    if dtype == torch.float8_e5m2:
        return tl.float8e5

    return getattr(tl, str(dtype).removeprefix("torch."))
