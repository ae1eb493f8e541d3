"""The KernelSwift contest's cases, and the headline GEMMs against the contest's baselines."""

import dataclasses
import itertools
import types

import torch

import ntops_quant
from benchmarks.cases import fp8_block_gemm, mla_rope_cache, mxfp4_grouped_gemm, rms_norm_gated
from benchmarks.cases.common import mxfp4_weights
from benchmarks.contest import widened
from benchmarks.harness.case import Case, Inputs, Rival, Run, Tensors, randn
from ntops_quant import reference


def _predecoded(inputs: Inputs) -> Run:
    """The weights are decoded, and the rows counted on the host, outside the timing."""
    x, weights = inputs["x"], inputs["projection"].decoded
    counts = [end - start for start, end in itertools.pairwise([0, *inputs["offs"].tolist()])]
    used = [(expert, weights[expert].T) for expert, count in enumerate(counts) if count]

    def call() -> torch.Tensor:
        parts = x.split(counts)

        return torch.cat([parts[expert] @ weight for expert, weight in used])

    return Run(call)


_PREDECODED = {"predecoded": Rival("torch.matmul for each expert, torch.cat", _predecoded, ())}


@dataclasses.dataclass(frozen=True)
class T1(Case):
    op = "mxfp4_grouped_gemm"
    axes = "rows of each expert, N x K"
    arithmetic = "bf16"
    suite = "contest"

    counts: tuple[int, ...]
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"{list(self.counts)}, {self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * sum(self.counts) * self.n * self.k

    def inputs(self, index: int, device: torch.device) -> Inputs:
        return {
            "x": randn(sum(self.counts), self.k, device=device),
            "projection": mxfp4_weights.Projection(len(self.counts), self.n, self.k, index, device),
            "offs": torch.tensor(self.counts, device=device).cumsum(0).int(),
        }

    def traffic(self, inputs: Inputs) -> int:
        weights = sum(map(bool, self.counts)) * self.n * self.k * 17 // 32

        return weights + sum(self.counts) * 2 * (self.k + self.n)

    def expected(self, inputs: Inputs) -> Tensors:
        x, projection, offs = inputs.values()

        return (reference.mxfp4_grouped_gemm(x.float(), projection.checkpoint, offs),)

    def ours(self, inputs: Inputs) -> Run:
        x, weight, offs = inputs["x"], inputs["projection"].ours, inputs["offs"]

        return Run(lambda: ntops_quant.mxfp4_grouped_gemm(x, weight, offs))

    def rivals(self) -> dict[str, Rival]:
        return _PREDECODED


@dataclasses.dataclass(frozen=True)
class T2(fp8_block_gemm.Gemm):
    suite = "contest"

    fmt: str = "e4m3"

    @property
    def name(self) -> str:
        return f"{super().name}, {self.fmt}"

    def inputs(self, index: int, device: torch.device) -> Inputs:
        inputs, dtype = super().inputs(index, device), reference.formats.FP8[self.fmt]
        codes = {name: randn(*inputs[name].shape, device=device).to(dtype) for name in "ab"}

        return inputs | codes | {"scale_a": inputs["scale_a"].contiguous()}

    def ours(self, inputs: Inputs) -> Run:
        a, b, scale_a, scale_b = inputs.values()

        return Run(lambda: ntops_quant.fp8_block_gemm(a, b, scale_a, scale_b))

    def rivals(self) -> dict[str, Rival]:
        return widened.rivals(self.m)


class T3(rms_norm_gated.Norm):
    suite = "contest"

    def rivals(self) -> dict[str, Rival]:
        return {"vllm": Rival("RMSNormGated.forward_cuda", self._vllm)}

    def _vllm(self, inputs: Inputs) -> Run:
        from vllm.model_executor.layers.layernorm import RMSNormGated

        # The method is the same in each release, and what a real layer needs around it is not.
        layer = types.SimpleNamespace(**inputs, bias=None, activation="swish")

        return Run(lambda: RMSNormGated.forward_cuda(layer, inputs["x"], inputs["z"]))


class T4(mla_rope_cache.Rope):
    suite = "contest"

    def rivals(self) -> dict[str, Rival]:
        return {"vllm": super().rivals()["vllm_chain"]}


class PortableT1(mxfp4_grouped_gemm.Experts):
    suite = "portable"

    def rivals(self) -> dict[str, Rival]:
        return _PREDECODED


class PortableT2(fp8_block_gemm.Gemm):
    suite = "portable"

    def rivals(self) -> dict[str, Rival]:
        return widened.rivals(self.m)


CASES = (
    T1((1,), 16, 32),
    T1((1, 3), 32, 64),
    T1((5, 2), 64, 128),
    T1((1, 0, 17, 5), 128, 256),
    T1((1, 3, 5, 7), 256, 256),
    *(T2(m, 4096, 4096, fmt=fmt) for fmt in ("e4m3", "e5m2") for m in (1, 16, 128)),
    # Only the number of these is known: they are decoding steps of Qwen3-Next and DeepSeek-V3.
    *(T3(32 * tokens, 128) for tokens in (1, 4, 16)),
    *(T4(tokens, heads) for heads in (16, 128) for tokens in (1, 4, 16)),
    *(PortableT1(**vars(case)) for case in mxfp4_grouped_gemm.CASES if case.headline),
    *(PortableT2(**vars(case)) for case in fp8_block_gemm.CASES if case.headline),
)
SMALL = (
    *CASES[:3],
    *(T2(3, 128, 256, fmt=fmt) for fmt in ("e4m3", "e5m2")),
    T3(4, 128),
    T4(1, 16, pages=2, context=50),
)
