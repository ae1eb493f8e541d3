"""gpt-oss's experts. vLLM shards and loads them, routes the tokens, and adds up the ranks."""

from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, GptOssMxfp4MoEMethod

import ntops_quant
from ntops_quant.integrations.vllm import layers


def install() -> None:
    register_quantization_config(Config.get_name())(Config)


class Config(GptOssMxfp4Config):
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts) and _serves(layer):
            return Experts(layer.moe_config)

        return super().get_quant_method(layer, prefix)


def _serves(layer: Any) -> bool:
    moe = layer.moe_config
    obstacles = {
        "LoRA is on": moe.is_lora_enabled,
        "they exchange tokens by all-to-all kernels": moe.moe_parallel_config.use_all2all_kernels,
        f"the backend {moe.moe_backend} was asked for": moe.moe_backend != "auto",
        f"the activation is {moe.activation.value}": moe.activation.value != "swigluoai",
        "the routing weights apply to the input": layer.apply_router_weight_on_input,
        "the hidden size is no multiple of 32": moe.hidden_dim % 32,
    }

    return layers.serves("MXFP4 experts", "mxfp4_moe", obstacles)


class Experts(GptOssMxfp4MoEMethod):
    """It inherits the checkpoint's parameters, and none of the choice among vLLM's backends."""

    is_monolithic = skip_forward_padding = has_unpadded_output = False
    weight_dtype = "gpt_oss_mxfp4"

    def __init__(self, moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        self._invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def maybe_roundup_sizes(self, hidden_size: int, inner: int, *_: Any) -> tuple[int, int]:
        # A rank gets whole blocks of 32, and the last one zeros for those that it lacks.
        return hidden_size, inner + -inner % 32

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        for name, source in (("gate_up", "w13_weight"), ("down", "w2_weight")):
            blocks, scales = getattr(layer, source), getattr(layer, f"{source}_scale")
            setattr(layer, name, ntops_quant.pack_mxfp4_weight(blocks.data, scales.data))
            delattr(layer, source)
            delattr(layer, f"{source}_scale")

        moe, device = self.moe, layer.down.device
        most = moe.max_num_tokens * moe.dp_size
        x = torch.empty(most, moe.hidden_dim, dtype=moe.in_dtype, device=device)
        weights = x.new_empty((most, moe.experts_per_token), dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        layers.warm_up(
            (layer.down.shape, device),
            lambda tokens: self.apply(layer, x[:tokens], weights[:tokens], ids[:tokens]),
            most,
        )

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return ntops_quant.mxfp4_moe(
            x,
            topk_ids,
            topk_weights,
            layer.gate_up,
            layer.down,
            gate_up_bias=getattr(layer, "w13_bias", None),
            down_bias=getattr(layer, "w2_bias", None),
            expert_map=layer.expert_map,
            batch_invariant=self._invariant,
        )
