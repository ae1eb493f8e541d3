"""T2 on DeepSeek-V3's projections, with 1x128 activation scales and 128x128 weight scales."""

import dataclasses
import functools

import torch
from torch import Tensor

import ntops_quant
from benchmarks.cases.common.fp8_weights import tma_aligned
from benchmarks.harness.case import Case, Inputs, Rival, Run, Tensors, randn
from ntops_quant import reference


@dataclasses.dataclass(frozen=True)
class Gemm(Case):
    op = "fp8_block_gemm"
    axes = "M x N x K"
    arithmetic = "fp8"
    atol = 2**-8  # Hopper's FP8 tensor cores keep about 14 bits within a K block.

    m: int
    n: int
    k: int
    invariant: bool = False

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + ", batch-invariant" * self.invariant

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def weights(self, device: torch.device) -> Tensors:
        return (
            randn(self.n, self.k, device=device).to(torch.float8_e4m3fn),
            torch.rand(-(-self.n // 128), self.k // 128, device=device) + 0.5,
        )

    def inputs(self, index: int, device: torch.device) -> Inputs:
        a = randn(self.m, self.k, device=device).to(torch.float8_e4m3fn)
        b, scale_b = self.weights(device)

        # The activation scales are column-major, as vLLM's cast writes them for its fast kernels.
        scale_a = (torch.rand(self.k // 128, self.m, device=device) + 0.5).T

        return {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}

    def traffic(self, inputs: Inputs) -> int:
        return sum(tensor.nbytes for tensor in inputs.values()) + 2 * self.m * self.n

    def expected(self, inputs: Inputs) -> Tensors:
        return (reference.fp8_block_gemm(**inputs, out_dtype=torch.float32),)

    def ours(self, inputs: Inputs) -> Run:
        return Run(lambda: ntops_quant.fp8_block_gemm(**inputs, batch_invariant=self.invariant))

    def rivals(self) -> dict[str, Rival]:
        return {
            name: Rival(calls, functools.partial(_rival, name))
            for name, (calls, _) in GEMMS.items()
        }


def _rival(name: str, inputs: Inputs) -> Run:
    a, b, scale_a, scale_b = inputs.values()

    if name == "deepgemm":
        scale_a = tma_aligned(scale_a)
    elif name == "vllm_triton":
        scale_a = scale_a.contiguous()

    return Run(lambda: GEMMS[name][1](a, b, scale_a, scale_b))


def _deepgemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    # Through vLLM's wrapper, which turns on DeepGEMM's dependent launch.
    from vllm.utils import deep_gemm

    y = a.new_empty((len(a), len(b)), dtype=torch.bfloat16)
    deep_gemm.fp8_gemm_nt((a, scale_a), (b, scale_b), y, is_deep_gemm_e8m0_used=False)

    return y


def _cutlass(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    from vllm import _custom_ops as ops

    return ops.cutlass_scaled_mm(a, b.T, scale_a, scale_b.T, torch.bfloat16)


def _triton(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import w8a8_triton_block_scaled_mm

    return w8a8_triton_block_scaled_mm(a, b, scale_a, scale_b, [128, 128], torch.bfloat16)


GEMMS = {
    "deepgemm": ("vllm.utils.deep_gemm.fp8_gemm_nt", _deepgemm),
    "cutlass": ("cutlass_scaled_mm", _cutlass),
    "vllm_triton": ("w8a8_triton_block_scaled_mm", _triton),
}
CASES = (
    Gemm(1, 7168, 16384),
    Gemm(16, 4096, 7168),
    Gemm(64, 2112, 7168),
    Gemm(128, 7168, 2048),
    Gemm(1024, 4096, 7168),
    Gemm(4096, 4096, 7168),
    Gemm(4096, 7168, 16384),
    *(Gemm(m, 4096, 7168, headline=False) for m in (4, 48, 128, 200, 512, 2048)),
    *(Gemm(m, 576, 7168, headline=False) for m in (16, 2048)),
    Gemm(32, 24576, 1536, headline=False),
    # Qwen3-32B's down projection on one of four GPUs.
    *(Gemm(m, 5120, 6400, headline=False) for m in (8, 3000)),
    Gemm(16, 4096, 7168, invariant=True, headline=False),
    Gemm(64, 2112, 7168, invariant=True, headline=False),
)
SMALL = (Gemm(3, 80, 256), Gemm(130, 192, 256))
