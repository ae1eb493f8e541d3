"""The linear layer and the experts, for weights of any format."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch

import ntops_quant
from ntops_quant import checks, migrations
from ntops_quant.formats.registry import FORMATS
from ntops_quant.formats.spec import QuantSpec


class QuantizedLayer(torch.nn.Module):
    """Its children are packed weights, which no code can take for tensors of plain values.

    Attributes:
        spec: The format, and what is done to the inputs.
    """

    format: ClassVar[str | None] = None  # That of a subclass for one format.

    def __init__(self, spec: QuantSpec, **weights: Any) -> None:
        torch.nn.Module.__init__(self)
        self.spec = spec

        for name, weight in weights.items():
            FORMATS[spec.format].weight.check(name, weight)
            self.add_module(name, weight)

    @classmethod
    def from_spec(cls, spec: QuantSpec, *arguments: Any, **options: Any) -> Any:
        """Make the subclass for the spec's format, from the arguments of this class."""
        kind = next((kind for kind in cls.__subclasses__() if kind.format == spec.format), cls)
        cls.__init__(layer := kind.__new__(kind), spec, *arguments, **options)

        return layer

    @property
    def pow2_scale(self) -> bool:
        return bool(self.spec.pow2_scale)

    def state_dict(self, *arguments: Any, prefix: str = "", **options: Any) -> Any:
        state = super().state_dict(*arguments, prefix=prefix, **options)

        for name, weight in self.named_children() if FORMATS[self.spec.format].stores_shape else ():
            state[f"{prefix}{name}_shape"] = torch.tensor(weight.shape)

        state.update({new: state.pop(own) for own, new in self._keys(prefix) if own in state})

        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.update({own: state.pop(new) for own, new in self._keys(prefix) if new in state})

        for name in self._modules:
            state.pop(f"{prefix}{name}_shape", None)  # The codes' own shape says as much.

        super()._load_from_state_dict(state, prefix, *rest)

    def _keys(self, prefix: str) -> Iterator[tuple[str, str]]:
        """Pair the keys of the weights' own `state_dict`s with those of checkpoints."""
        fmt = FORMATS[self.spec.format]

        for name in self._modules:
            for entry, suffix in zip(fmt.weight._ENTRIES, fmt.suffixes.values(), strict=True):
                yield f"{prefix}{name}.{entry}", prefix + name + suffix

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "spec" not in state:
            state = migrations.layer(state, self.format, QuantSpec, ntops_quant.pack_fp8_weight)

        super().__setstate__(state)


class QuantizedLinear(QuantizedLayer, torch.nn.Linear):
    """`linear` on a packed weight. It is a `Linear` by type, so that PEFT puts adapters on it."""

    weight: Any

    # PEFT makes its adapters in this dtype. Without it, they would get that of the codes.
    compute_dtype = torch.float32

    def __init__(
        self, spec: QuantSpec, weight: Any, bias: torch.Tensor | None = None, **tensors: Any
    ) -> None:
        super().__init__(spec, weight=weight)
        self.out_features, self.in_features = weight.shape[-2:]

        for name, tensor in (tensors | {"bias": bias}).items():
            self.register_parameter(name, _frozen(tensor))

        # A call without rows runs the checks, and launches nothing.
        self(torch.empty((0, self.in_features), dtype=torch.bfloat16, device=weight.device))

    @classmethod
    def _quantized(cls, linear: Any, spec: QuantSpec, **options: Any) -> Any:
        fmt, weight = FORMATS[spec.format], linear.weight.detach()
        check_finite("linear.weight", weight)

        if reason := fmt.obstacle(spec, *weight.shape):
            checks.fail("linear", f"fit the format {spec.format!r}", f"a layer of which {reason}")

        packed = fmt.pack(spec, *fmt.quantize(spec, weight, **options))

        return QuantizedLinear.from_spec(spec, packed, linear.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        cast, pow2 = self.spec.input_quant, self.pow2_scale

        return ntops_quant.linear(x, self.weight, bias=self.bias, input_quant=cast, pow2_scale=pow2)

    def reset_parameters(self) -> None:
        raise TypeError(f"`{type(self).__name__}` holds codes, which cannot be initialised.")


class QuantizedExperts(QuantizedLayer):
    """`moe`, whose arguments these are, under the names of transformers' experts."""

    gate_up_proj: Any
    down_proj: Any

    def __init__(
        self,
        spec: QuantSpec,
        gate_up: Any,
        down: Any,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        *,
        activation: str = "silu",
        alpha: float = 1.702,
        limit: float | None = None,
        gate_cap: float = 4.0,
        up_cap: float | None = 25.0,
    ) -> None:
        super().__init__(spec, gate_up_proj=gate_up, down_proj=down)
        self.gate_up_proj_bias, self.down_proj_bias = _frozen(gate_up_bias), _frozen(down_bias)
        self.activation, self.alpha, self.limit = activation, alpha, limit
        self.gate_cap, self.up_cap = gate_cap, up_cap
        x = torch.empty((0, down.shape[-2]), dtype=torch.bfloat16, device=down.device)
        self(x, x.int(), x)

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        return ntops_quant.moe(
            x,
            topk_ids,
            topk_weights,
            self.gate_up_proj,
            self.down_proj,
            activation=self.activation,
            alpha=self.alpha,
            limit=self.limit,
            gate_cap=self.gate_cap,
            up_cap=self.up_cap,
            gate_up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            input_quant=self.spec.input_quant,
            pow2_scale=self.pow2_scale,
        )


def check_finite(name: str, weight: torch.Tensor) -> None:
    """Codes cannot hold NaN or Inf, so quantizing would hide them."""
    if not (weight.is_meta or torch.stack(weight.aminmax()).isfinite().all()):
        checks.fail(name, "be finite to be quantized", f"{(~weight.isfinite()).sum()} NaN or Inf")


def _frozen(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else torch.nn.Parameter(tensor.detach(), requires_grad=False)
