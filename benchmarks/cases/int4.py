"""The INT4 casts in groups of 128, held against the memory ceiling."""

import torch

from benchmarks.cases.common.cast import SHAPES, Cast
from benchmarks.harness.case import Inputs
from ntops_quant import reference


class Quant(Cast):
    op = "int4_quant"


class Dequant(Cast):
    op = "int4_dequant"

    def arguments(self, x: torch.Tensor) -> Inputs:
        packed, scale = reference.int4_quant(x)

        return {"packed": packed, "scale": scale, "cols": self.width}


CASES = tuple(cast(*shape) for cast in (Quant, Dequant) for shape in SHAPES)
SMALL = (Quant(3, 256), Dequant(3, 256))
