"""The E5M6 casts. vLLM has none, so they are held against the memory ceiling."""

import torch

from benchmarks.cases.common.cast import SHAPES, Cast
from benchmarks.harness.case import Inputs
from ntops_quant import reference


class Encode(Cast):
    op = "e5m6_encode"


class Decode(Cast):
    op = "e5m6_decode"

    def arguments(self, x: torch.Tensor) -> Inputs:
        packed, scale = reference.e5m6_encode(x)

        return {"packed": packed, "scale": scale, "out_dtype": x.dtype}


CASES = (
    *(cast(*shape) for cast in (Encode, Decode) for shape in (*SHAPES, (8192, 5120), (128, 1536))),
    *(
        cast(*shape, torch.float32)
        for cast in (Encode, Decode)
        for shape in ((1, 640), (1024, 4096))
    ),
)
SMALL = (Encode(3, 256), Decode(3, 256))
