"""The KernelSwift contest's cases, and the headline GEMMs against the contest's baselines."""

import dataclasses
import itertools

import torch

import ntops_quant
from benchmarks.cases import fp8_block_gemm, mla_rope_cache, mxfp4_grouped_gemm, rms_norm_gated
from benchmarks.cases.common import mxfp4_weights
from benchmarks.contest import vllm_baselines, widened
from benchmarks.harness.case import Case, Inputs, Protocol, Rival, Run, Tensors, randn
from ntops_quant import reference


def _predecoded(inputs: Inputs) -> Run:
    """The weights are decoded, and the rows counted on the host, outside the timing."""
    x = inputs["x"]
    weights = [weight.to(x.dtype).T for weight in inputs["projection"].decoded]
    spans = list(itertools.pairwise([0, *inputs["offs"].tolist()]))
    out = x.new_empty((len(x), weights[0].shape[1]))

    def call() -> torch.Tensor:
        for (start, end), weight in zip(spans, weights, strict=True):
            out[start:end].copy_(torch.mm(x[start:end], weight))

        return out

    return Run(call)


_PREDECODED = {"predecoded": Rival("torch.mm and copy_ for each expert", _predecoded, ())}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclasses.dataclass(frozen=True)
class T1(Case):
    op = "mxfp4_grouped_gemm"
    axes = "rows of each expert, N x K"
    arithmetic = "bf16"
    suite = "contest"
    protocol = Protocol(warm_up=50, calls=500, rounds=9)

    counts: tuple[int, ...]
    n: int
    k: int
    dtype: str = "bf16"

    @property
    def name(self) -> str:
        return f"{list(self.counts)}, {self.n}x{self.k}, {self.dtype}"

    @property
    def flops(self) -> int:
        return 2 * sum(self.counts) * self.n * self.k

    def inputs(self, index: int, device: torch.device) -> Inputs:
        return {
            "x": randn(sum(self.counts), self.k, device=device).to(_DTYPES[self.dtype]),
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
        out = x.new_empty((len(x), self.n))

        return Run(lambda: ntops_quant.mxfp4_grouped_gemm(x, weight, offs, out=out))

    def rivals(self) -> dict[str, Rival]:
        return _PREDECODED


@dataclasses.dataclass(frozen=True)
class T2(fp8_block_gemm.Gemm):
    suite = "contest"
    protocol = Protocol(warm_up=20, calls=100, rounds=3)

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
    protocol = Protocol(warm_up=50, calls=500, rounds=7)

    def inputs(self, index: int, device: torch.device) -> Inputs:
        return super().inputs(index, device) | {"eps": 1e-5, "norm_before_gate": False}

    def rivals(self) -> dict[str, Rival]:
        return vllm_baselines.norms()


class T4(mla_rope_cache.Rope):
    suite = "contest"
    protocol = Protocol(warm_up=100, calls=1000, rounds=9)

    def inputs(self, index: int, device: torch.device) -> Inputs:
        # A vendor's RoPE may not take slices.
        inputs = super().inputs(index, device)

        return inputs | {name: inputs[name].contiguous() for name in ("q_pe", "k_pe")}

    def rivals(self) -> dict[str, Rival]:
        return vllm_baselines.ropes(self._written)


class PortableT1(mxfp4_grouped_gemm.Experts):
    suite = "portable"

    def rivals(self) -> dict[str, Rival]:
        return _PREDECODED


class PortableT2(fp8_block_gemm.Gemm):
    suite = "portable"

    def rivals(self) -> dict[str, Rival]:
        return widened.rivals(self.m)


_T1_SIZES = (
    ((1,), 16, 32),
    ((1, 3), 32, 64),
    ((5, 2), 64, 128),
    ((1, 0, 17, 5), 128, 256),
    ((1, 3, 5, 7), 256, 256),
)
CASES = (
    *(T1(counts, n, k, dtype) for dtype in _DTYPES for counts, n, k in _T1_SIZES),
    *(T2(m, 4096, 4096, fmt=fmt) for fmt in ("e4m3", "e5m2") for m in (1, 16, 128)),
    *(T3(*shape) for shape in ((64, 128), (128, 512), (16, 4096))),
    *(
        T4(tokens, heads, page=page, pages=64, context=4096)
        for heads in (32, 128)
        for tokens, page in ((1, 16), (16, 16), (128, 64))
    ),
    *(PortableT1(**vars(case)) for case in mxfp4_grouped_gemm.CASES if case.headline),
    *(PortableT2(**vars(case)) for case in fp8_block_gemm.CASES if case.headline),
)
