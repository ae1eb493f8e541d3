"""The gated norm fused with the FP8 group cast, on T3's cases. vLLM has no such kernel for CUDA."""

import types
from collections.abc import Callable

import torch

import ntops_quant
from benchmarks.cases import rms_norm_gated as unfused
from benchmarks.cases.common import inductor
from benchmarks.cases.common.cast import decoded
from benchmarks.harness.case import Inputs, Rival, Run, Tensors, as_tuple, cached


class FusedNorm(unfused.Norm):
    op = "rms_norm_gated_fp8"
    rtol, atol = 2**-4 + 2**-6, 2**-10  # Half an FP8 step from the unquantized norm.

    @property
    def rule(self) -> str:
        return "rms_norm_gated"

    def traffic(self, inputs: Inputs) -> int:
        values = self.rows * self.width

        return super().traffic(inputs) - values + values // 128 * 4

    def ours(self, inputs: Inputs) -> Run:
        return Run(lambda: ntops_quant.rms_norm_gated_fp8(**inputs), decoded)

    def rivals(self) -> dict[str, Rival]:
        norm = super().rivals()["vllm_triton"]

        def chain(inputs: Inputs) -> Run:
            from vllm.model_executor.layers.quantization.utils import fp8_utils

            first = norm.prepare(inputs).call

            def call() -> Tensors:
                y, *rest = as_tuple(first())

                return *fp8_utils.per_token_group_quant_fp8(y, 128, use_ue8m0=False), *rest

            return Run(call, decoded)

        def fused(inputs: Inputs) -> Run:
            compiled = _compiled(self)

            return Run(lambda: compiled(inputs["x"], inputs["z"], inputs["weight"]), decoded)

        rivals = {"vllm_chain": Rival(f"{norm.calls}, per_token_group_quant_fp8", chain)}

        if not self.residual:
            calls = "torch.compile(RMSNormGated.forward_static, QuantFP8._quantize_group_native)"
            rivals["inductor"] = Rival(calls, fused)

        return rivals


@cached(1)
def _compiled(case: FusedNorm) -> Callable[..., Tensors]:
    from vllm.model_executor.layers.layernorm import RMSNormGated
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8

    cast = types.SimpleNamespace(group_size=128, use_ue8m0=False, column_major_scales=False)
    group = case.group

    def both(x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor) -> Tensors:
        y = RMSNormGated.forward_static(x, z, weight, unfused.EPS, x.dtype, group, group is None)

        return QuantFP8._quantize_group_native(cast, y)

    return inductor.compiled(both)


CASES = tuple(FusedNorm(**vars(case)) for case in unfused.CASES if case.headline)
SMALL = (FusedNorm(9, 128), FusedNorm(2, 256, group=128, residual=True))
