"""gpt-oss's whole expert layer, with biases. Every side starts from the same ids and weights."""

import dataclasses

import torch
import torch.nn.functional as F

import ntops_quant
from benchmarks.cases.common import humming, mxfp4_weights
from benchmarks.cases.common.routes import Routed, marlin_sum
from benchmarks.harness.case import Inputs, Rival, Run, Tensors
from ntops_quant import reference


@dataclasses.dataclass(frozen=True)
class Moe(Routed):
    op = "mxfp4_moe"
    arithmetic = "bf16"
    atol = 2**-5  # The activations and each route's result are rounded; the reference's are not.

    experts: int = 32
    hidden: int = 2880
    inner: int = 2880
    top: int = 4
    invariant: bool = False

    @property
    def name(self) -> str:
        kind = " skewed" * self.skewed + " batch-invariant" * self.invariant

        return f"{self.tokens}{kind}, {self.experts}x{self.hidden}x{self.inner}"

    @property
    def rule(self) -> str:
        return "mxfp4_grouped_gemm"

    def inputs(self, index: int, device: torch.device) -> Inputs:
        sizes = self.experts, self.hidden, self.inner
        layer = mxfp4_weights.layer(*sizes, index % mxfp4_weights.LAYERS, device)

        return {"layer": layer} | self.routes(device)

    def traffic(self, inputs: Inputs) -> int:
        weights = inputs["ids"].unique().numel() * 3 * self.hidden * self.inner * 17 // 32

        return weights + 2 * inputs["x"].nbytes

    def expected(self, inputs: Inputs) -> Tensors:
        layer, x, ids, weights = inputs.values()
        biases = {"gate_up_bias": layer.gate_up.bias, "down_bias": layer.down.bias}
        checkpoint = layer.gate_up.checkpoint, layer.down.checkpoint

        return (reference.mxfp4_moe(x.float(), ids, weights, *checkpoint, **biases),)

    def ours(self, inputs: Inputs) -> Run:
        layer, x, ids, weights = inputs.values()
        biases = {"gate_up_bias": layer.gate_up.bias, "down_bias": layer.down.bias}
        packed = layer.gate_up.ours, layer.down.ours
        options: Inputs = biases | {"batch_invariant": self.invariant}

        return Run(lambda: ntops_quant.mxfp4_moe(x, ids, weights, *packed, **options))

    def rivals(self) -> dict[str, Rival]:
        return {
            "triton_kernels": Rival(
                "make_routing_data, triton_kernel_fused_experts", self._triton_kernels
            ),
            "marlin": Rival("fused_marlin_moe", self._marlin, slow_start=True),
            "humming": Rival(humming.LAYER_CALLS, self._humming, ("humming", "vllm")),
        }

    def _humming(self, inputs: Inputs) -> Run:
        layer, x, ids, weights = inputs.values()
        up, down = (p.biased_humming.for_routes(ids.numel()) for p in (layer.gate_up, layer.down))

        return Run(lambda: humming.layer(up, down, humming.SWIGLUOAI, x, ids, weights))

    def _triton_kernels(self, inputs: Inputs) -> Run:
        from vllm.model_executor.layers.fused_moe import config
        from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as moe

        layer, x, ids, weights = inputs.values()
        packed, precisions, biases = zip(*layer.triton_kernels, strict=True)
        quant = config.mxfp4_w4a16_moe_quant_config(*precisions, *biases)

        def call() -> torch.Tensor:
            routing = moe.make_routing_data(ids, weights, self.experts)

            return moe.triton_kernel_fused_experts(
                torch.empty_like(x), x, *packed, *routing, topk=self.top, quant_config=quant
            )

        return Run(call)

    def _marlin(self, inputs: Inputs) -> Run:
        from vllm.model_executor.layers.fused_moe.activation import MoEActivation
        from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
        from vllm.model_executor.layers.quantization.utils import marlin_utils
        from vllm.scalar_type import scalar_types

        layer, x, ids, weights = inputs.values()
        packed, scales, biases = zip(*layer.marlin, strict=True)
        x = F.pad(x, (0, -self.hidden % 256))

        options = {
            "quant_type_id": scalar_types.float4_e2m1f.id,
            "activation": MoEActivation.SWIGLUOAI,
            "moe_sum": marlin_sum,
            "workspace": marlin_utils.marlin_make_workspace_new(x.device, 4),
        }

        return Run(
            lambda: fused_marlin_moe(x, *packed, *biases, *scales, weights, ids, **options),
            lambda y: (y[:, : self.hidden],),
        )


CASES = (
    *(Moe(tokens) for tokens in (1, 16, 128, 1024, 8192)),
    *(Moe(tokens, skewed=True) for tokens in (128, 2048)),
    *(Moe(tokens, headline=False) for tokens in (2, 4, 8, 64, 256, 384, 512, 2048, 4096, 16384)),
    Moe(1, invariant=True, headline=False),
    *(Moe(tokens, 128) for tokens in (1, 16, 128, 1024, 8192)),
    # gpt-oss-120b on one of four GPUs.
    *(Moe(tokens, 128, inner=736, headline=False) for tokens in (1, 16, 128, 1024, 8192)),
    Moe(600, 64, 2048, 1024, top=8, headline=False),
)
SMALL = (Moe(3, 4, 64, 32, top=2), Moe(12, 4, 64, 32, top=2, skewed=True))
