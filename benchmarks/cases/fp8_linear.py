"""DeepSeek-V3's linear layers from bf16 activations: each side's own cast, then its GEMM."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import torch

import ntops_quant
from benchmarks.cases import fp8_block_gemm as gemm
from benchmarks.harness.case import Inputs, Rival, Run, Tensors, randn
from ntops_quant import reference


@dataclasses.dataclass(frozen=True)
class Linear(gemm.Gemm):
    op = "fp8_linear"

    @property
    def rule(self) -> str:
        return "fp8_block_gemm"

    def inputs(self, index: int, device: torch.device) -> Inputs:
        weight, scale = self.weights(device)

        return {"x": randn(self.m, self.k, device=device), "weight": weight, "weight_scale": scale}

    def expected(self, inputs: Inputs) -> Tensors:
        return (reference.fp8_linear(**inputs | {"x": inputs["x"].float()}),)

    def ours(self, inputs: Inputs) -> Run:
        return Run(lambda: ntops_quant.fp8_linear(**inputs, batch_invariant=self.invariant))

    def rivals(self) -> dict[str, Rival]:
        rivals = {
            name: Rival(f"per_token_group_quant_fp8, {calls}", functools.partial(_layer, name))
            for name, (calls, _) in gemm.GEMMS.items()
        }

        # vLLM picks it for these rows, where it swaps the operands.
        if self.m < 32:
            calls = "flashinfer.gemm.fp8_blockscale_gemm_sm90"
            rivals["flashinfer"] = Rival(calls, _flashinfer, ("flashinfer",), slow_start=True)

        return rivals


def _flashinfer(inputs: Inputs) -> Run:
    function, (x, weight, scale) = _flashinfer_gemm(), inputs.values()

    return Run(lambda: function(input=x, weight=weight, weight_scale=scale, out_dtype=x.dtype))


@functools.cache
def _flashinfer_gemm() -> Callable[..., torch.Tensor]:
    # Its module links to NVRTC, which pip puts where the loader does not look.
    with contextlib.suppress(ImportError, RuntimeError):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("nvrtc")

    from flashinfer.gemm import fp8_blockscale_gemm_sm90

    return fp8_blockscale_gemm_sm90


def _layer(name: str, inputs: Inputs) -> Run:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    x, weight, weight_scale = inputs.values()
    layout = {
        "column_major_scales": name != "vllm_triton",
        "tma_aligned_scales": name == "deepgemm",
    }

    def call() -> torch.Tensor:
        a, scale = per_token_group_quant_fp8(x, 128, use_ue8m0=False, **layout)

        return gemm.GEMMS[name][1](a, weight, scale, weight_scale)

    return Run(call)


# DeepSeek-V3's q_a, q_b, kv_a, kv_b and o, and the two of its dense MLP.
PROJECTIONS = (
    (1536, 7168),
    (24576, 1536),
    (576, 7168),
    (32768, 512),
    (7168, 16384),
    (18432, 7168),
    (7168, 18432),
)
_HEADLINE = [(case.m, case.n, case.k) for case in gemm.CASES if case.headline]
CASES = (
    *(Linear(*sizes) for sizes in _HEADLINE),
    *(
        Linear(m, n, k, headline=False)
        for n, k in PROJECTIONS
        for m in (1, 16, 64, 256, 1024, 4096, 16384)
        if (m, n, k) not in _HEADLINE
    ),
    Linear(1, 7168, 16384, invariant=True, headline=False),
    Linear(16, 576, 7168, invariant=True, headline=False),
)
SMALL = (Linear(3, 80, 256), Linear(70, 192, 256))
