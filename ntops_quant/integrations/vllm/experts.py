"""MXFP4 experts: gpt-oss's, and those of the models whose gate rows come first."""

from collections.abc import Hashable
from typing import Any

import torch
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, GptOssMxfp4MoEMethod

import ntops_quant
from ntops_quant.integrations.vllm import layers, packed, routed


def install() -> None:
    routed.take_over(Experts, "Mxfp4MoEMethod", "MarlinMxfp4MoEMethod")

    # The last registration wins, so another plugin's class is kept whichever loads first.
    if other := quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG.get(Config.get_name()):
        layers.leaves(GptOssExperts.kind, f"another plugin has registered {other.__name__}")
    else:
        quantization.register_quantization_config(Config.get_name())(Config)


class Experts(routed.Method):
    kind, operator = "MXFP4 experts beyond gpt-oss", "mxfp4_moe"
    _packed: tuple[packed.Mxfp4, ...] = ()

    @classmethod
    def obstacles(cls, stock: Any, layer: Any) -> dict[str, object] | None:
        sizes = layer.moe_config.hidden_dim, layer.moe_config.intermediate_size_per_partition

        return {f"a rank's sizes {sizes} are no multiples of 32": sizes[0] % 32 or sizes[1] % 32}

    def prepare(self, layer: Any) -> Hashable:
        names, dtype = ("w13_weight", "w2_weight"), self.moe.in_dtype
        self._packed = self._packed or tuple(packed.Mxfp4(name, dtype) for name in names)

        for projection in self._packed:
            projection.pack(layer)

        return self._packed[1].weight(layer).shape

    def run(self, layer: Any, *routes: Any, **options: Any) -> torch.Tensor:
        weights = (projection.weight(layer) for projection in self._packed)
        options["gate_up_bias"] = getattr(layer, "w13_bias", None)
        options["down_bias"] = getattr(layer, "w2_bias", None)

        return ntops_quant.mxfp4_moe(*routes, *weights, batch_invariant=self._invariant, **options)


class Config(GptOssMxfp4Config):
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts) and _serves(layer):
            return GptOssExperts(layer.moe_config)

        return super().get_quant_method(layer, prefix)


def _serves(layer: Any) -> bool:
    moe = layer.moe_config
    obstacles = routed.obstacles(layer) | {
        f"the activation is {moe.activation.value}": moe.activation.value != "swigluoai",
        "the hidden size is no multiple of 32": moe.hidden_dim % 32,
    }

    return layers.serves(GptOssExperts.kind, "mxfp4_moe", obstacles)


class GptOssExperts(Experts, GptOssMxfp4MoEMethod):
    """It inherits the checkpoint's parameters, and none of the choice among vLLM's backends."""

    kind, weight_dtype = "MXFP4 experts", "gpt_oss_mxfp4"

    def __init__(self, moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)

    def maybe_roundup_sizes(self, hidden_size: int, inner: int, *_: Any) -> tuple[int, int]:
        # A rank gets whole blocks of 32, and the last one zeros for those that it lacks.
        return hidden_size, inner + -inner % 32

    def prepare(self, layer: Any) -> Hashable:
        self._clear_padding(layer)

        return super().prepare(layer)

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
