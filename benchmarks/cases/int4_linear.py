"""Llama-3-8B's gate/up and down projections in symmetric INT4, with groups of 128."""

import dataclasses

import torch

import ntops_quant
from benchmarks.cases.common.int4_weights import projection
from benchmarks.harness.case import Case, Inputs, Rival, Run, Tensors, randn
from ntops_quant import reference

_GROUP = 128


@dataclasses.dataclass(frozen=True)
class Int4Linear(Case):
    op = "int4_linear"
    axes = "M x N x K"
    arithmetic = "bf16"
    atol = 2**-6  # The weights are rounded to bf16; the reference's are not.
    l2 = 2**-7

    m: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def rule(self) -> str:
        return "packed_linear"

    def inputs(self, index: int, device: torch.device) -> Inputs:
        weight = projection((self.n, self.k), _GROUP, index, device)

        return {"x": randn(self.m, self.k, device=device), "weight": weight}

    def traffic(self, inputs: Inputs) -> int:
        return inputs["weight"].nbytes + 2 * self.m * (self.k + self.n)

    def expected(self, inputs: Inputs) -> Tensors:
        return (reference.int4_linear(inputs["x"].float(), inputs["weight"].checkpoint),)

    def ours(self, inputs: Inputs) -> Run:
        x, weight = inputs["x"], inputs["weight"].ours

        return Run(lambda: ntops_quant.int4_linear(x, weight))

    def rivals(self) -> dict[str, Rival]:
        return {
            "humming": Rival("humming_forward", self._humming, ("humming",)),
            "machete": Rival("machete_mm", self._machete),
            "marlin/linear": Rival("apply_gptq_marlin_linear", self._marlin, slow_start=True),
        }

    def _humming(self, inputs: Inputs) -> Run:
        x, gemm = inputs["x"], inputs["weight"].humming.for_routes(self.m)

        return Run(lambda: gemm(x))

    def _machete(self, inputs: Inputs) -> Run:
        from vllm import _custom_ops as ops
        from vllm.scalar_type import scalar_types

        x, (packed, scales), kind = inputs["x"], inputs["weight"].machete, scalar_types.uint4b8

        return Run(
            lambda: ops.machete_mm(
                x, b_q=packed, b_type=kind, b_group_scales=scales, b_group_size=_GROUP
            )
        )

    def _marlin(self, inputs: Inputs) -> Run:
        from vllm.model_executor.layers.quantization.utils import marlin_utils
        from vllm.scalar_type import scalar_types

        x, (packed, scales) = inputs["x"], inputs["weight"].marlin
        none, locks = packed.new_empty(0), marlin_utils.marlin_make_workspace_new(x.device)
        weight = packed, scales, none, locks, scalar_types.uint4b8, self.n, self.k

        return Run(lambda: marlin_utils.apply_gptq_marlin_linear(x, *weight))


_WEIGHTS = (28672, 4096), (4096, 14336)
CASES = (
    *(Int4Linear(m, *sizes) for sizes in _WEIGHTS for m in (1, 16, 128, 1024, 8192)),
    *(Int4Linear(m, *sizes, headline=False) for sizes in _WEIGHTS for m in (4, 48, 384)),
    *(Int4Linear(m, 10240, 5120, headline=False) for m in (300, 3000)),
    Int4Linear(90, 6144, 4096, headline=False),
)
SMALL = (Int4Linear(3, 48, 256),)
