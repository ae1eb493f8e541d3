"""vLLM's FP8 experts, as its `FusedMoEKernel` runs them on one GPU.

That kernel's last copy is left out, and so is its workspace, which is never freed.
"""

import functools
import importlib
from typing import Any

import torch

from benchmarks.cases.common.routes import Routed
from benchmarks.harness.case import Inputs, Rival, Run

_EXPERTS = {
    "vllm_triton": ("triton_moe", "TritonExperts"),
    "deepgemm": ("deep_gemm_moe", "DeepGemmExperts"),
    "cutlass": ("cutlass_moe", "CutlassExpertsFp8"),
}


def rivals(case: Routed, *names: str, **scaling: Any) -> dict[str, Rival]:
    """`scaling` goes to `fp8_w8a8_moe_quant_config`."""

    def rival(module: str, kind: str) -> Rival:
        def prepare(inputs: Inputs) -> Run:
            found = importlib.import_module(
                f"vllm.model_executor.layers.fused_moe.experts.{module}"
            )

            return _layer(case, getattr(found, kind), inputs, scaling)

        return Rival(f"moe_kernel_quantize_input, {kind}.apply", prepare)

    return {name: rival(*_EXPERTS[name]) for name in names}


def _layer(case: Routed, kind: Any, inputs: Inputs, scaling: dict[str, Any]) -> Run:
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input

    x, ids, weights, (w1, s1), (w2, s2) = inputs.values()
    layer = config.FusedMoEConfig(
        num_experts=case.experts,
        experts_per_token=case.top,
        hidden_dim=case.hidden,
        intermediate_size=case.inner,
        num_local_experts=case.experts,
        num_logical_experts=case.experts,
        activation=MoEActivation.SILU,
        device=x.device,
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=x.dtype,
        max_num_tokens=case.tokens,
    )
    quant = config.fp8_w8a8_moe_quant_config(s1, s2, **scaling)
    experts = kind(layer, quant)

    # An engine keeps CUTLASS's scratch from call to call.
    if hasattr(experts, "_get_permute_scratch"):
        experts._get_permute_scratch = functools.cache(experts._get_permute_scratch)

    sizes = case.tokens, 2 * case.inner, case.hidden, case.top, case.experts, case.experts
    shapes = experts.workspace_shapes(*sizes, None, MoEActivation.SILU)

    def call() -> torch.Tensor:
        first, second, y = (x.new_empty(shape) for shape in shapes)
        a, scale = moe_kernel_quantize_input(
            x, None, quant.quant_dtype, quant.per_act_token_quant, quant.block_shape
        )
        experts.apply(
            *(y, a, w1, w2, weights, ids, MoEActivation.SILU, case.experts),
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
