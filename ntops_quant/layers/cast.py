"""The cast of rows to FP8, and back."""

from typing import NamedTuple

import torch
import triton.language as tl

from ntops_quant import checks, runtime, tuning, views
from ntops_quant.formats import scales
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.formats.operands import WHOLE_AXIS, Scaled
from ntops_quant.formats.weight import PackedWeight
from ntops_quant.kernels.casts import fp8_dequant, fp8_quant_per_tensor
from ntops_quant.kernels.casts import fp8_quant_per_group as group_kernel
from ntops_quant.language.functions import DeviceFunction, bound

MOST_MAXIMA = 512  # Programs that search a tensor for its largest magnitude.


class Cast(NamedTuple):
    """A GEMM's input cast: each `group` of columns becomes e4m3, by a kernel's `rule`."""

    group: int
    rule: str

    @classmethod
    def by_group(cls, group: int, pow2: bool) -> "Cast":
        return cls(group, "pow2 group" if pow2 else "group")

    @classmethod
    def checked(cls, name: str | None, pow2: bool, weight: PackedWeight) -> "Cast | None":
        checks.choice("input_quant", name, (None, "fp8_per_group", "fp8_per_token"))

        if name == "fp8_per_group":
            return cls.by_group(weight.input_group, pow2)

        if pow2:
            checks.fail("pow2_scale", 'be False unless `input_quant` is "fp8_per_group"', pow2)

        return cls(WHOLE_AXIS, "token") if name else None

    def __call__(self, x: torch.Tensor, by_column: bool = True) -> Scaled:
        a, group = self.empty(x, len(x), x.shape[1], by_column), min(self.group, x.shape[1])
        assert a.scale is not None
        cast_groups(a.values, a.scale, x, group, self.rule, eps=1e-10, launch_dependents_early=True)

        return a

    def empty(self, like: torch.Tensor, rows: int, k: int, by_column: bool = True) -> Scaled:
        """The scales of rows that are read in order load fastest `by_column`."""
        groups, codes = -(-k // self.group), runtime.empty(like, (rows, k), torch.float8_e4m3fn)

        # With one kind of pitch, one kernel serves every count.
        shape = (groups, rows + -rows % 16) if by_column else (rows, groups)
        scale = runtime.empty(like, shape, torch.float32)

        return Scaled(codes, scale.T[:rows] if by_column else scale, (1, self.group))

    def of_operand(self, target: runtime.Target) -> DeviceFunction:
        """Return the function by which a GEMM casts a step of its input."""
        return bound(fp8.cast_operand, pow2=self.rule == "pow2 group", native=target.fp8_dot)

    def of_results(self, dtype: torch.dtype, target: runtime.Target) -> DeviceFunction:
        """Return the function by which the GEMM before casts its results, rounded to `dtype`."""
        return bound(fp8.cast_rows, dtype=in_kernel(dtype), **self.of_operand(target).keywords)


def in_kernel(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


def cast_groups(
    q: torch.Tensor,
    scale: torch.Tensor,
    x: torch.Tensor,
    group: int,
    rule: str,
    *,
    up: torch.Tensor | None = None,
    upper_bound: torch.Tensor | None = None,
    eps: float = 0.0,
    launch_dependents_early: bool = False,
) -> None:
    """Fill `q` and `scale` from `x`, by a `rule` of the kernel. Nothing is checked."""
    if not runtime.computes(x):
        return

    target = runtime.target_of(x.device)
    count = 0 if x.shape[-1] % group else scale.shape[-1]
    tensors = q.view(torch.uint8), scales.stored(scale), x, *(() if up is None else (up,))
    codes, factors, x, *ups = views.groups(count, *tensors)
    tiles = tuning.silu_cast(x.numel(), group) if ups else tuning.cast(x.numel(), group, True)
    runtime.kernel(
        group_kernel.premake,
        target,
        launch_dependents_early=launch_dependents_early,
        leading=x.ndim - 1,
        width=x.shape[-1],
        group=group,
        rule=rule,
        fmt=checks.FP8_FORMATS[q.dtype],
        native=target.fp8_dot,
        ptx=target.ptx,
        **tiles._asdict(),
    )(q=codes, x=x, up=ups[0] if ups else None, scales=factors, bound=upper_bound, eps=eps)


def maxima(x: torch.Tensor) -> torch.Tensor:
    """Return some magnitudes of `x`, among which is its largest."""
    x, target = views.elements(x), runtime.target_of(x.device)
    tiles = tuning.cast(x.numel(), x.shape[-1], False)
    programs = min(-(-x.numel() // (tiles.block * tiles.chunk)), MOST_MAXIMA)
    found = runtime.empty(x, (programs,), dtype=torch.float32)
    sizes = {"leading": x.ndim - 1, "width": x.shape[-1], **tiles._asdict()}
    runtime.kernel(fp8_quant_per_tensor.premake_amax, target, **sizes)(maxima=found, x=x)

    return found


def decoded(a: Scaled, dtype: torch.dtype) -> torch.Tensor:
    decode_blocks(y := runtime.empty(a.values, a.values.shape, dtype), a)

    return y


def decode_blocks(y: torch.Tensor, a: Scaled) -> None:
    assert a.scale is not None
    width, target = a.values.shape[-1], runtime.target_of(y.device)
    group = min(a.block[1], width)
    runtime.kernel(
        fp8_dequant.premake,
        target,
        leading=views.leading(a.values, a.scale),
        width=width,
        height=a.block[0],
        group=group,
        fmt=checks.FP8_FORMATS[a.values.dtype],
        native=target.fp8_dot,
        **tuning.cast(y.numel(), group, False)._asdict(),
    )(y=y.view(-1, width), q=a.values.view(torch.uint8), scales=a.scale)
