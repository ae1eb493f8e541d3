"""Our experts inside vLLM's modular kernel, which brings the tokens' dispatch and combine."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

# These deliver 16-bit rows with their routes. The multiple is the hidden size's, without padding.
BACKENDS = {"allgather_reducescatter": 1, "deepep_high_throughput": 256}


def kernel(layer: Any, run: Callable[..., torch.Tensor]) -> Any:
    """`run` takes the tokens, their routes' weights and ids, and `out`."""
    tables = layer._expert_routing_tables()
    built = make_moe_kernel(
        FUSED_MOE_UNQUANTIZED_CONFIG, layer.moe_config, NtopsQuantExperts, tables
    )
    built.fused_experts.run = run

    return built


class NtopsQuantExperts(mk.FusedMoEExpertsModular):
    run: Callable[..., torch.Tensor]
    expects_unquantized_inputs = True

    # vLLM asks these only of the backends that it picks from.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_quant_scheme = _supports_activation = staticmethod(lambda *_: True)
    _supports_parallel_config = staticmethod(lambda _: True)

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.Standard

    def router_weight_application(self) -> Any:
        return mk.RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, n: int, hidden: int, *_: Any) -> Any:
        """The layer allocates its own scratch, so only the result has a size."""
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **_: Any,
    ) -> None:
        self.run(hidden_states, topk_weights, topk_ids, out=output)
