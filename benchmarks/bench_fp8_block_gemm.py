"""T2 on DeepSeek-V3's projections, with 1x128 activation scales and 128x128 weight scales."""

import dataclasses

import torch

import ntops_quant
from benchmarks.case import Case, Inputs, Rival, Run, Tensors, randn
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

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def inputs(self, index: int, device: torch.device) -> Inputs:
        groups = self.k // 128

        # The activation scales are column-major, as vLLM's cast writes them for its fast kernels.
        return {
            "a": randn(self.m, self.k, device=device).to(torch.float8_e4m3fn),
            "b": randn(self.n, self.k, device=device).to(torch.float8_e4m3fn),
            "scale_a": (torch.rand(groups, self.m, device=device) + 0.5).T,
            "scale_b": torch.rand(-(-self.n // 128), groups, device=device) + 0.5,
        }

    def traffic(self, inputs: Inputs) -> int:
        return sum(tensor.nbytes for tensor in inputs.values()) + 2 * self.m * self.n

    def expected(self, inputs: Inputs) -> Tensors:
        return (reference.fp8_block_gemm(**inputs, out_dtype=torch.float32),)

    def ours(self, inputs: Inputs) -> Run:
        return Run(lambda: ntops_quant.fp8_block_gemm(**inputs))

    def rivals(self) -> dict[str, Rival]:
        return {
            "deepgemm": Rival("vllm.utils.deep_gemm.fp8_gemm_nt", _deepgemm),
            "cutlass": Rival("cutlass_scaled_mm", _cutlass),
            "vllm_triton": Rival("w8a8_triton_block_scaled_mm", _triton),
        }


def _deepgemm(inputs: Inputs) -> Run:
    # Through vLLM's wrapper, which turns on DeepGEMM's dependent launch.
    from vllm.utils import deep_gemm

    a, b, scale_a, scale_b = inputs.values()
    scale_a = deep_gemm.get_col_major_tma_aligned_tensor(scale_a.contiguous())

    def call() -> torch.Tensor:
        y = a.new_empty((len(a), len(b)), dtype=torch.bfloat16)
        deep_gemm.fp8_gemm_nt((a, scale_a), (b, scale_b), y, is_deep_gemm_e8m0_used=False)

        return y

    return Run(call)


def _cutlass(inputs: Inputs) -> Run:
    from vllm import _custom_ops as ops

    a, b, scale_a, scale_b = inputs.values()

    return Run(lambda: ops.cutlass_scaled_mm(a, b.T, scale_a, scale_b.T, torch.bfloat16))


def _triton(inputs: Inputs) -> Run:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import w8a8_triton_block_scaled_mm

    a, b, scale_a, scale_b = inputs.values()
    scale_a = scale_a.contiguous()

    return Run(
        lambda: w8a8_triton_block_scaled_mm(a, b, scale_a, scale_b, [128, 128], torch.bfloat16)
    )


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
)
SMALL = (Gemm(3, 80, 256), Gemm(130, 192, 256))
