"""A block-FP8 expert layer. Every side starts from the same bf16 tokens, ids and weights."""

import dataclasses

import torch

import ntops_quant
from benchmarks.cases.common.fp8_weights import BLOCK, projection
from benchmarks.cases.common.routes import Routed
from benchmarks.harness.case import Inputs, Rival, Run, Tensors
from ntops_quant import reference


@dataclasses.dataclass(frozen=True)
class Fp8Moe(Routed):
    op = "fp8_moe"
    arithmetic = "fp8"

    # A 16-bit rounding can move an intermediate FP8 code by a step, which costs up to 0.02 in norm.
    atol = 2**-2
    l2 = 0.03

    @property
    def rule(self) -> str:
        return "fp8_experts"

    def inputs(self, index: int, device: torch.device) -> Inputs:
        return self.routes(device) | {
            "gate_up": projection(self.experts, 2 * self.inner, self.hidden, device),
            "down": projection(self.experts, self.hidden, self.inner, device),
        }

    def expected(self, inputs: Inputs) -> Tensors:
        x, ids, weights, (w1, s1), (w2, s2) = inputs.values()

        return (reference.fp8_moe(x, ids, weights, w1, w2, s1, s2),)

    def ours(self, inputs: Inputs) -> Run:
        x, ids, weights, (w1, s1), (w2, s2) = inputs.values()

        return Run(lambda: ntops_quant.fp8_moe(x, ids, weights, w1, w2, s1, s2))

    def rivals(self) -> dict[str, Rival]:
        return {
            "vllm_triton": Rival("fused_experts", self._triton),
            "deepgemm": Rival("per_token_group_quant_fp8, DeepGemmExperts.apply", self._deepgemm),
        }

    def _triton(self, inputs: Inputs) -> Run:
        from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

        x, ids, weights, (w1, s1), (w2, s2) = inputs.values()
        quant = fp8_w8a8_moe_quant_config(s1, s2, block_shape=BLOCK)

        return Run(lambda: fused_experts(x, w1, w2, weights, ids, quant_config=quant))

    def _deepgemm(self, inputs: Inputs) -> Run:
        """What `FusedMoEKernel` runs, less its last copy and its workspace that is never freed."""
        from vllm.model_executor.layers.fused_moe import config
        from vllm.model_executor.layers.fused_moe.activation import MoEActivation
        from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
        from vllm.model_executor.layers.quantization.utils import fp8_utils

        x, ids, weights, (w1, s1), (w2, s2) = inputs.values()
        layer = config.FusedMoEConfig(
            num_experts=self.experts,
            experts_per_token=self.top,
            hidden_dim=self.hidden,
            intermediate_size=self.inner,
            num_local_experts=self.experts,
            num_logical_experts=self.experts,
            activation=MoEActivation.SILU,
            device=x.device,
            routing_method=config.RoutingMethodType.Renormalize,
            moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=x.dtype,
        )
        experts = DeepGemmExperts(
            layer, config.fp8_w8a8_moe_quant_config(s1, s2, block_shape=BLOCK)
        )
        sizes = self.tokens, 2 * self.inner, self.hidden, self.top, self.experts, self.experts
        shapes = experts.workspace_shapes(*sizes, None, MoEActivation.SILU)

        def call() -> torch.Tensor:
            first, second, y = (x.new_empty(shape) for shape in shapes)
            a, scale = fp8_utils.per_token_group_quant_fp8(x, 128, use_ue8m0=False)
            experts.apply(
                *(y, a, w1, w2, weights, ids, MoEActivation.SILU, self.experts),
                expert_map=None,
                a1q_scale=scale,
                a2_scale=None,
                workspace13=first,
                workspace2=second,
                expert_tokens_meta=None,
                apply_router_weight_on_input=False,
            )

            return y

        return Run(call)


# DeepSeek-V3 on one of eight GPUs, Qwen3-30B-A3B, and Qwen3-Next.
MODELS = (256, 7168, 256, 8), (128, 2048, 768, 8), (512, 2048, 512, 10)
CASES = (
    *(Fp8Moe(tokens, *sizes) for sizes in MODELS for tokens in (1, 16, 128, 1024, 8192)),
    *(Fp8Moe(tokens, *MODELS[0], headline=False) for tokens in (4, 3000)),
    Fp8Moe(2048, *MODELS[0], skewed=True, headline=False),
    *(Fp8Moe(tokens, *MODELS[1], headline=False) for tokens in (4, 48, 384, 3000)),
    Fp8Moe(128, *MODELS[1], skewed=True, headline=False),
    Fp8Moe(3000, *MODELS[2], headline=False),
)
SMALL = (Fp8Moe(3, 4, 128, 128, 2),)
