"""The MXFP4 casts, held against the memory ceiling."""

import torch

from benchmarks.cases.common.cast import SHAPES, Cast
from benchmarks.harness.case import Inputs
from ntops_quant import reference


class Quant(Cast):
    op = "mxfp4_quant"


class Dequant(Cast):
    op = "mxfp4_dequant"

    def arguments(self, x: torch.Tensor) -> Inputs:
        packed, scales = reference.mxfp4_quant(x)

        return {"packed": packed, "scales": scales}


CASES = tuple(cast(*shape) for cast in (Quant, Dequant) for shape in SHAPES)
SMALL = (Quant(3, 256), Dequant(3, 256))
