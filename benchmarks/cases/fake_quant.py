"""The forward pass of fake quantization, held against the memory ceiling."""

import torch

from benchmarks.cases.common.cast import SHAPES, Cast
from benchmarks.harness.case import Inputs


class Integer(Cast):
    op = "fake_quant"

    def arguments(self, x: torch.Tensor) -> Inputs:
        return {"x": x, "scale": torch.full((1,), 0.3, device=x.device)}


class Fp8(Integer):
    op = "fake_quant_fp8"


CASES = tuple(cast(*shape) for cast in (Integer, Fp8) for shape in SHAPES)
SMALL = (Integer(3, 256), Fp8(3, 256))
