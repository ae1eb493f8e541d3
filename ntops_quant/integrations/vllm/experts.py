"""gpt-oss's experts. vLLM shards and loads them, routes the tokens, and adds up the ranks."""

import functools
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, GptOssMxfp4MoEMethod

import ntops_quant
from ntops_quant.integrations.vllm import layers
from ntops_quant.integrations.vllm.packed import Packed

_KIND = "MXFP4 experts"


def install() -> None:
    # The last registration wins, so another plugin's class is kept whichever loads first.
    if other := quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG.get(Config.get_name()):
        layers.leaves(_KIND, f"another plugin has registered {other.__name__}")
    else:
        quantization.register_quantization_config(Config.get_name())(Config)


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

    return layers.serves(_KIND, "mxfp4_moe", obstacles)


class Experts(GptOssMxfp4MoEMethod):
    """It inherits the checkpoint's parameters, and none of the choice among vLLM's backends."""

    is_monolithic = skip_forward_padding = has_unpadded_output = False
    weight_dtype = "gpt_oss_mxfp4"

    def __init__(self, moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        self._invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._gate_up = Packed("w13_weight", moe.in_dtype)
        self._down = Packed("w2_weight", moe.in_dtype)

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        super().create_weights(layer, *arguments, **options)

        for packed in (self._gate_up, self._down):
            # Torch marks a hook with an attribute, which a bound method cannot take.
            layer.register_state_dict_post_hook(functools.partial(packed.unpack_state))

    def maybe_roundup_sizes(self, hidden_size: int, inner: int, *_: Any) -> tuple[int, int]:
        # A rank gets whole blocks of 32, and the last one zeros for those that it lacks.
        return hidden_size, inner + -inner % 32

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        self._clear_padding(layer)
        self._gate_up.pack(layer)
        self._down.pack(layer)

        moe, device = self.moe, layer.w2_weight.device
        most = moe.max_num_tokens * moe.dp_size
        x = torch.empty(most, moe.hidden_dim, dtype=moe.in_dtype, device=device)
        weights = x.new_empty((most, moe.experts_per_token), dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        layers.warm_up(
            (self._down.weight(layer).shape, device),
            lambda tokens: self.apply(layer, x[:tokens], weights[:tokens], ids[:tokens]),
            most,
        )

    def _clear_padding(self, layer: Any) -> None:
        """Zero what lies past the checkpoint's last block, which a reload leaves uninitialised."""
        moe = self.moe
        share = 32 * -(-moe.intermediate_size // (32 * moe.tp_size))
        real = min(share, max(0, moe.intermediate_size - moe.tp_rank * share))
        layer.w2_weight.data[..., real // 2 :] = 0
        layer.w2_weight_scale.data[..., real // 32 :] = 0

        for name in ("w13_weight", "w13_weight_scale", "w13_bias"):
            if hasattr(layer, name):
                getattr(layer, name).data[:, 2 * real :] = 0

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        layers.runs(_KIND, "mxfp4_moe")

        return ntops_quant.mxfp4_moe(
            x,
            topk_ids,
            topk_weights,
            self._gate_up.weight(layer),
            self._down.weight(layer),
            gate_up_bias=getattr(layer, "w13_bias", None),
            down_bias=getattr(layer, "w2_bias", None),
            expert_map=layer._expert_map,  # With AITER on, `expert_map` is a 0/1 mask.
            batch_invariant=self._invariant,
        )
