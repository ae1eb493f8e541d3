"""The FP8 casts, their decoder, and the fusion with SiLU."""

import dataclasses

import torch

from benchmarks.cases.common.cast import SHAPES, Cast, decoded
from benchmarks.harness.case import Inputs, Rival, Run, Tensors
from ntops_quant import reference

FP8 = torch.float8_e4m3fn


@dataclasses.dataclass(frozen=True)
class PerTensor(Cast):
    op = "fp8_quant_per_tensor"

    static: bool = False

    @property
    def name(self) -> str:
        return super().name + (", static" if self.static else ", dynamic")

    @property
    def rule(self) -> str:
        return "tensor_cast"

    def arguments(self, x: torch.Tensor) -> Inputs:
        return {"x": x, "scale": torch.full((1,), 0.011, device=x.device) if self.static else None}

    def rivals(self) -> dict[str, Rival]:
        def prepare(inputs: Inputs) -> Run:
            from vllm import _custom_ops as ops

            return Run(lambda: ops.scaled_fp8_quant(inputs["x"], inputs["scale"]))

        return {"vllm": Rival("scaled_fp8_quant", prepare)}


class PerToken(Cast):
    op = "fp8_quant_per_token"

    def rivals(self) -> dict[str, Rival]:
        def prepare(inputs: Inputs) -> Run:
            from vllm import _custom_ops as ops

            return Run(lambda: ops.scaled_fp8_quant(inputs["x"], use_per_token_if_dynamic=True))

        return {"vllm": Rival("scaled_fp8_quant(use_per_token_if_dynamic=True)", prepare)}


class PerGroup(Cast):
    op = "fp8_quant_per_group"

    def rivals(self) -> dict[str, Rival]:
        def prepare(inputs: Inputs) -> Run:
            from vllm.model_executor.layers.quantization.utils import fp8_utils

            return Run(
                lambda: fp8_utils.per_token_group_quant_fp8(inputs["x"], 128, use_ue8m0=False)
            )

        return {"vllm": Rival("per_token_group_quant_fp8", prepare)}


class PerBlock(Cast):
    op = "fp8_quant_per_block"

    @property
    def rule(self) -> str:
        return "block_cast"


class Dequant(Cast):
    op = "fp8_dequant"

    def arguments(self, x: torch.Tensor) -> Inputs:
        q, scale = reference.fp8_quant_per_group(x)

        return {"q": q, "scale": scale, "block": (1, 128)}


class SiluMul(Cast):
    """The rivals do not all round between their steps, so all are held to the unrounded product."""

    op = "silu_mul_fp8"
    rtol, atol = 2**-4 + 2**-6, 2**-10

    def expected(self, inputs: Inputs) -> Tensors:
        gate, up = inputs["x"].float().chunk(2, -1)

        return (torch.nn.functional.silu(gate) * up,)

    def ours(self, inputs: Inputs) -> Run:
        return Run(super().ours(inputs).call, decoded)

    def rivals(self) -> dict[str, Rival]:
        def cuda(inputs: Inputs) -> Run:
            from vllm import _custom_ops as ops

            return Run(lambda: ops.silu_and_mul_per_block_quant(inputs["x"], 128, FP8), decoded)

        def triton(inputs: Inputs) -> Run:
            from vllm.model_executor.layers.quantization.utils import fp8_utils

            fused = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor

            return Run(lambda: fused(inputs["x"], use_ue8m0=False), decoded)

        rivals = {"vllm": Rival("silu_and_mul_per_block_quant", cuda)}

        # The kernel of vLLM's DeepGEMM experts takes whole blocks of rows only.
        if self.rows % 128 == 0:
            rivals["vllm_triton"] = Rival("silu_mul_per_token_group_quant_fp8_colmajor", triton)

        return rivals


CASES = (
    *(PerTensor(*shape, static=static) for static in (True, False) for shape in SHAPES),
    *(
        cast(*shape)
        for cast in (PerToken, PerGroup, PerBlock, Dequant, SiluMul)
        for shape in SHAPES
    ),
    *(cast(300, 5120, headline=False) for cast in (PerTensor, PerToken, PerGroup, SiluMul)),
    PerToken(1024, 53248, headline=False),
)
SMALL = tuple(cast(3, 256) for cast in (PerTensor, PerToken, PerGroup, PerBlock, Dequant, SiluMul))
