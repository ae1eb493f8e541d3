"""The cast of rows to FP8, and back."""

from typing import Any, NamedTuple

import torch

from ntops_quant import checks, runtime, tuning, views
from ntops_quant.formats import scales
from ntops_quant.formats.fp8 import codes as fp8
from ntops_quant.formats.operands import WHOLE_AXIS, Scaled, in_kernel
from ntops_quant.formats.weight import PackedWeight
from ntops_quant.kernels.casts import fp8_dequant, fp8_quant_per_tensor
from ntops_quant.kernels.casts import fp8_quant_per_group as group_kernel
from ntops_quant.language.functions import DeviceFunction, bound

MOST_MAXIMA = 512  # Programs that search a tensor for its largest magnitude.


class Cast(NamedTuple):
    """A GEMM's input cast: each `group` of columns becomes e4m3, by a kernel's `rule`."""

    group: int
    rule: str
    interleave: bool = False  # Whether the codes are for weights that are decoded to FP8.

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
        a = self.empty(x, len(x), x.shape[1], by_column)
        self._fill(a, x, "interleaved" if self.interleave else "codes")

        return a

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        """Return the values that the cast's codes stand for, for a product in 16 bits."""
        scale = runtime.empty(x, (len(x), -(-x.shape[1] // self.group)), torch.float32)
        self._fill(Scaled(y := runtime.empty(x, x.shape), scale), x, "values")

        return y

    def _fill(self, a: Scaled, x: torch.Tensor, form: str) -> None:
        assert a.scale is not None
        options: Any = {"eps": 1e-10, "form": form, "launch_dependents_early": True}
        cast_groups(a.values, a.scale, x, min(self.group, x.shape[1]), self.rule, **options)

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
        """Return the function by which the kernel before casts its results, rounded to `dtype`."""
        options = {"dtype": in_kernel(dtype), "interleave": self.interleave, "ptx": target.ptx}

        return bound(fp8.cast_rows, **options, **self.of_operand(target).keywords)


def empty_results(
    like: torch.Tensor, shape: tuple[int, int], cast: Cast | None
) -> tuple[Scaled, torch.Tensor, DeviceFunction | None]:
    """Allocate the results of a kernel that may `cast` them. Otherwise they have `like`'s dtype.

    Also return the tensor that the kernel writes, and its function for the cast.
    """
    if cast is None:
        return Scaled(y := runtime.empty(like, shape)), y, None

    results, target = cast.empty(like, *shape), runtime.target_of(like.device)

    return results, results.values.view(torch.uint8), cast.of_results(like.dtype, target)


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
    form: str = "codes",
    launch_dependents_early: bool = False,
) -> None:
    """Fill `q` and `scale` from `x`, by a `rule` of the kernel. Nothing is checked."""
    if not runtime.computes(x):
        return

    target = runtime.target_of(x.device)
    count = 0 if x.shape[-1] % group else scale.shape[-1]
    fmt, q = ("e4m3", q) if form == "values" else (checks.FP8_FORMATS[q.dtype], q.view(torch.uint8))
    tensors = q, scales.stored(scale), x, *(() if up is None else (up,))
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
        form=form,
        fmt=fmt,
        native=target.fp8_dot,
        ptx=target.ptx,
        **tiles._asdict(),
    )(q=codes, x=x, up=ups[0] if ups else None, scales=factors, bound=upper_bound, eps=eps)


def maxima(x: torch.Tensor) -> torch.Tensor:
    """Return some magnitudes of `x`, among which is its largest."""
    x, target = views.elements(x), runtime.target_of(x.device)
    tiles = tuning.search(x.numel(), x.shape[-1])
    programs = min(-(-x.numel() // (tiles.block * tiles.chunk)), MOST_MAXIMA)
    found = runtime.empty(x, (programs,), dtype=torch.float32)
    sizes = {"leading": x.ndim - 1, "width": x.shape[-1], **tiles._asdict()}
    runtime.kernel(
        fp8_quant_per_tensor.premake_amax, target, launch_dependents_early=True, **sizes
    )(maxima=found, x=x)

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
