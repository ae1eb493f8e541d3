"""T3: gated RMSNorm, alone or fused with the FP8 cast of its result."""

import dataclasses
import math
import numbers
from typing import Any

import torch

from ntops_quant import checks, runtime, tuning, views
from ntops_quant.formats import scales
from ntops_quant.kernels.rms_norm_gated import premake
from ntops_quant.torch.fp8_quant import fp8_quant_per_group

_ACTIVATIONS = {"swish": "swish", "silu": "swish", "sigmoid": "sigmoid"}


@runtime.public
def rms_norm_gated(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    z: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    activation: str = "swish",
) -> Any:
    """Return `rms_norm(x + residual) * weight + bias`, gated by `activation(z)`.

    Everything is computed in fp32 and rounded once. No argument is overwritten.

    Args:
        x: `[..., D]` in bf16, fp16 or fp32, with any strides.
        weight: `[D]` in any float dtype, or None for a norm without a learned scale.
        z: The gate, of the same shape, in any of those dtypes. None leaves the gate out.
        bias: `[D]` in any float dtype.
        residual: Of the same shape, in any of those dtypes. It is added to `x` first.
        eps: Added to the mean square.
        group_size: The number of values that share a mean square. It divides `D`, its default.
        norm_before_gate: Gate the result if true, and the norm's input if false.
        activation: "swish" (also called "silu") or "sigmoid".

    Returns:
        `y` with the shape and dtype of `x`. With `residual`, `(y, residual_out)`, where
        `residual_out` is `x + residual` in the residual's dtype.
    """
    norm = _Norm(x, weight, z, bias, residual, eps, group_size, norm_before_gate, activation)
    y = runtime.empty(x, x.shape)
    residual_out = norm.launch(y)

    return y if residual is None else (y, residual_out)


@runtime.public
def rms_norm_gated_fp8(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    z: torch.Tensor | None = None,
    *,
    quant_group_size: int = 128,
    pow2_scale: bool = False,
    scale_layout: str = "row",
    scale_dtype: torch.dtype = torch.float32,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    activation: str = "swish",
) -> Any:
    """Return the e4m3 bytes and scales of `fp8_quant_per_group(rms_norm_gated(...))`.

    It is one kernel if `quant_group_size` is a power of two up to 16384 and no cast group straddles
    two norm groups. Otherwise the two run in turn.

    Args:
        x: As in `rms_norm_gated`.
        weight: As in `rms_norm_gated`.
        z: As in `rms_norm_gated`.
        quant_group_size: The values that share an FP8 scale.
        pow2_scale: As in `fp8_quant_per_group`.
        scale_layout: As in `fp8_quant_per_group`.
        scale_dtype: As in `fp8_quant_per_group`.
        bias: As in `rms_norm_gated`.
        residual: As in `rms_norm_gated`.
        eps: As in `rms_norm_gated`.
        group_size: As in `rms_norm_gated`.
        norm_before_gate: As in `rms_norm_gated`.
        activation: As in `rms_norm_gated`.

    Returns:
        `(q, scale)`, or with `residual`, `(q, scale, residual_out)`.
    """
    norm = _Norm(x, weight, z, bias, residual, eps, group_size, norm_before_gate, activation)
    width = x.shape[-1]
    quant = checks.group_size("quant_group_size", quant_group_size, width)
    layout: dict[str, Any] = {
        "pow2_scale": pow2_scale,
        "scale_layout": scale_layout,
        "scale_dtype": scale_dtype,
    }
    scale = scales.allocate(x, (*x.shape[:-1], -(-width // quant)), **layout)
    chunk = tuning.rms_norm_gated(norm.group).chunk

    # A single cast group may as well be as wide as the tile.
    unit = chunk if quant == width <= chunk else quant

    if chunk % unit == 0 and (norm.group == width or norm.group % quant == 0):
        q = runtime.empty(x, x.shape, dtype=torch.float8_e4m3fn)
        residual_out = norm.launch(
            q.view(torch.uint8), scales.stored(scale), unit, bool(pow2_scale)
        )
    else:
        y = runtime.empty(x, x.shape)
        residual_out = norm.launch(y)
        q, scale = fp8_quant_per_group(y, group_size=quant, **layout)

    return (q, scale) if residual is None else (q, scale, residual_out)


@dataclasses.dataclass
class _Norm:
    """A call's arguments, checked."""

    x: torch.Tensor
    weight: torch.Tensor | None
    z: torch.Tensor | None
    bias: torch.Tensor | None
    residual: torch.Tensor | None
    eps: float
    group_size: int | None
    norm_before_gate: bool
    activation: str

    def __post_init__(self) -> None:
        x, size, eps = self.x, self.group_size, self.eps
        checks.rows("x", x, checks.FLOATS)
        width = x.shape[-1]
        checks.parameter("weight", self.weight, (width,), x.device)
        checks.parameter("bias", self.bias, (width,), x.device)
        checks.choice("activation", self.activation, _ACTIVATIONS)

        for name, value in (("z", self.z), ("residual", self.residual)):
            if value is not None:
                checks.tensor(name, value, checks.FLOATS, x.shape, x.device, ", like `x`")

        if size is not None and not (isinstance(size, int) and size > 0 and width % size == 0):
            checks.fail("group_size", f"be a positive divisor of the width {width}", repr(size))

        if not (isinstance(eps, numbers.Real) and 0 <= eps < math.inf):
            checks.fail("eps", "be a finite number that is not negative", repr(eps))

    @property
    def group(self) -> int:
        return self.group_size or self.x.shape[-1]

    def launch(
        self, y: torch.Tensor, scale: torch.Tensor | None = None, quant: int = 0, pow2: bool = False
    ) -> torch.Tensor | None:
        """Fill `y`, with `quant` also `scale`, and return the new residual."""
        x, z, residual, target = self.x, self.z, self.residual, runtime.target_of(self.x.device)
        residual_out = None if residual is None else runtime.empty(residual, x.shape)

        if not runtime.computes(x):
            return residual_out

        named = {"residual_out": residual_out, "x": x, "z": z, "residual": residual}
        given = {name: tensor for name, tensor in named.items() if tensor is not None}
        given = dict(zip(given, views.merge_leading([*given.values()]), strict=True))
        runtime.kernel(
            premake,
            target,
            leading=given["x"].ndim - 1,
            width=x.shape[-1],
            group=self.group,
            act=_ACTIVATIONS[self.activation],
            gate_first=z is not None and not self.norm_before_gate,
            quant=quant,
            pow2=pow2,
            native=target.fp8_dot,
            **tuning.rms_norm_gated(self.group)._asdict(),
        )(
            y=views.rows(y),
            scales=None if scale is None else views.rows(scale),
            **named | given,
            weight=None if self.weight is None else self.weight[None],
            bias=None if self.bias is None else self.bias[None],
            eps=float(self.eps),
        )

        return residual_out
