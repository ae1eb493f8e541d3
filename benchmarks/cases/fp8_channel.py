"""FP8 weights with a scale for each output channel, on activations that are cast by token."""

import torch

import ntops_quant
from benchmarks.cases.common import modular
from benchmarks.cases.common.fp8_weights import projection
from benchmarks.cases.fp8_block_gemm import Gemm
from benchmarks.cases.fp8_moe import Fp8Moe
from benchmarks.harness.case import Inputs, Rival, Run, Tensors, randn
from ntops_quant import reference
from ntops_quant.reference.weights import Fp8

_CHANNEL = 1, -1
_CAST: Inputs = {"input_quant": "fp8_per_token"}


class ChannelLinear(Gemm):
    op = "fp8_channel_linear"
    atol = 2**-6  # The tensor cores may sum all of K with their short accumulator.
    l2 = 2**-7

    @property
    def rule(self) -> str:
        return "fp8_block_gemm"

    def inputs(self, index: int, device: torch.device) -> Inputs:
        return {
            "x": randn(self.m, self.k, device=device),
            "codes": randn(self.n, self.k, device=device).to(torch.float8_e4m3fn),
            "scales": torch.rand(self.n, 1, device=device) + 0.5,
        }

    def expected(self, inputs: Inputs) -> Tensors:
        x, codes, scales = inputs.values()

        return (reference.linear(x.float(), Fp8(codes, scales, _CHANNEL), **_CAST),)

    def ours(self, inputs: Inputs) -> Run:
        x, codes, scales = inputs.values()
        weight = ntops_quant.pack_fp8_weight(codes, scales, block=_CHANNEL)

        return Run(lambda: ntops_quant.linear(x, weight, **_CAST))

    def rivals(self) -> dict[str, Rival]:
        return {"cutlass": Rival("scaled_fp8_quant, cutlass_scaled_mm", _cutlass)}


def _cutlass(inputs: Inputs) -> Run:
    from vllm import _custom_ops as ops

    x, codes, scales = inputs.values()

    def call() -> torch.Tensor:
        a, scale = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)

        return ops.cutlass_scaled_mm(a, codes.T, scale, scales, x.dtype)

    return Run(call)


class ChannelMoe(Fp8Moe):
    op = "fp8_channel_moe"
    untimed = ()

    def inputs(self, index: int, device: torch.device) -> Inputs:
        return self.routes(device) | {
            "gate_up": projection(self.experts, 2 * self.inner, self.hidden, device, True),
            "down": projection(self.experts, self.hidden, self.inner, device, True),
        }

    def expected(self, inputs: Inputs) -> Tensors:
        x, ids, weights, *both = inputs.values()
        gate_up, down = (Fp8(p.codes, p.scales, _CHANNEL) for p in both)

        return (reference.moe(x, ids, weights, gate_up, down, **_CAST),)

    def ours(self, inputs: Inputs) -> Run:
        x, ids, weights, *both = inputs.values()
        gate_up, down = (ntops_quant.pack_fp8_weight(*p, block=_CHANNEL) for p in both)

        return Run(lambda: ntops_quant.moe(x, ids, weights, gate_up, down, **_CAST))

    def rivals(self) -> dict[str, Rival]:
        scaling = {"per_act_token_quant": True, "per_out_ch_quant": True}

        return modular.rivals(self, "cutlass", "vllm_triton", **scaling)


# Llama-3-8B's gate/up and down projections, and Qwen3-30B-A3B's experts.
_TOKENS = 1, 16, 128, 1024, 8192
CASES = (
    *(ChannelLinear(m, 28672, 4096) for m in _TOKENS),
    *(ChannelLinear(m, 4096, 14336, headline=False) for m in (48, 700)),
    *(ChannelMoe(tokens, 128, 2048, 768, 8) for tokens in _TOKENS),
    ChannelMoe(384, 128, 2048, 768, 8, headline=False),
)
SMALL = (ChannelLinear(3, 80, 256), ChannelMoe(3, 4, 128, 128, 2))
