"""What the cases of the casts share. Our bytes must equal the reference's."""

import dataclasses

import torch

import ntops_quant
from benchmarks.harness.case import Case, Inputs, Rival, Run, Tensors, as_tuple
from ntops_quant import reference

SHAPES = ((16, 7168), (4096, 7168), (16384, 4096))


@dataclasses.dataclass(frozen=True)
class Cast(Case):
    axes = "rows x width"
    rtol = atol = 0.0

    rows: int
    width: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.width}" + ", fp32" * (self.dtype == torch.float32)

    @property
    def rule(self) -> str:
        return "cast"

    def arguments(self, x: torch.Tensor) -> Inputs:
        """Return the operator's arguments for the random matrix `x`."""
        return {"x": x}

    def inputs(self, index: int, device: torch.device) -> Inputs:
        return self.arguments(torch.randn(self.rows, self.width, dtype=self.dtype, device=device))

    def traffic(self, inputs: Inputs) -> int:
        """Count each input and each result once, even where a scale needs a pass of its own."""
        shapes = {k: v.to("meta") if torch.is_tensor(v) else v for k, v in inputs.items()}
        tensors = *inputs.values(), *as_tuple(getattr(ntops_quant, self.op)(**shapes))

        return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))

    def expected(self, inputs: Inputs) -> Tensors:
        return as_tuple(getattr(reference, self.op)(**inputs))

    def ours(self, inputs: Inputs) -> Run:
        function = getattr(ntops_quant, self.op)

        return Run(lambda: function(**inputs))

    def rivals(self) -> dict[str, Rival]:
        return {}


def decoded(result: Tensors) -> Tensors:
    """Read a fused operator's FP8 groups of 128 as values, beside any further results."""
    q, scale, *rest = result

    return reference.fp8_dequant(q, scale, block=(1, 128), out_dtype=torch.float32), *rest
