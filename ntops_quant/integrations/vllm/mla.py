"""MLA's RoPE and cache write, as one op ahead of vLLM's attention."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.rotary_embedding import (
    DeepseekScalingRotaryEmbedding,
    RotaryEmbedding,
    YaRNScalingRotaryEmbedding,
)
from vllm.platforms import current_platform
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)
from vllm.v1.attention.backend import MLAAttentionImpl

import ntops_quant
from ntops_quant.integrations.vllm import layers

_KIND = "MLA's RoPE and cache write"
_OP = "ntops_quant_mla_rope_cache"
_PLAIN_ROPES = (RotaryEmbedding, DeepseekScalingRotaryEmbedding, YaRNScalingRotaryEmbedding)
_CACHES = {"bfloat16": "auto", "float16": "auto"} | {
    name: name for name in ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")
}


def install() -> None:
    layers.substitute(MultiHeadLatentAttentionWrapper, Attention)


class Attention(MultiHeadLatentAttentionWrapper):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        config, rope, inner = get_current_vllm_config(), self.rotary_emb, self.mla_attn
        parallel = config.parallel_config
        obstacles = {
            f"its RoPE is {type(rope).__name__}": (
                type(rope) not in _PLAIN_ROPES or rope.rotary_dim != self.qk_rope_head_dim
            ),
            f"its cache is {inner.kv_cache_dtype}": inner.kv_cache_dtype not in _CACHES,
            "its FP8 cache is fnuz": (
                inner.kv_cache_dtype.startswith("fp8") and current_platform.is_fp8_fnuz()
            ),
            f"{type(inner).__name__} has its own `forward`": (
                type(inner).forward is not MLAAttention.forward
            ),
            f"{type(inner.impl).__name__} writes the cache in its own way": (
                type(inner.impl).do_kv_cache_update is not MLAAttentionImpl.do_kv_cache_update
            ),
            "it is sparse": self.is_sparse,
            "it shares a cache": getattr(inner, "kv_sharing_target_layer_name", None),
            "context parallelism is on": (
                parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size > 1
            ),
        }
        self._served = layers.serves(_KIND, "mla_rope_cache", obstacles)

        # Like the write that it replaces, it reads the step's slots between two compiled pieces.
        cuts = config.compilation_config.splitting_ops or []

        if (
            self._served
            and "vllm::unified_mla_kv_cache_update" in cuts
            and f"vllm::{_OP}" not in cuts
        ):
            cuts.append(f"vllm::{_OP}")

    def forward(self, positions: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        layer = _Fused(self, positions) if self._served else self

        return MultiHeadLatentAttentionWrapper.forward(layer, positions, *arguments, **options)


class _Fused:
    """The layer as vLLM's `forward` is to see it: its attention also rotates, so it has no RoPE.

    The projections around the two differ between releases, and stay vLLM's.
    """

    rotary_emb = None

    def __init__(self, layer: Attention, positions: torch.Tensor) -> None:
        self._layer, self._positions = layer, positions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def mla_attn(
        self,
        q: torch.Tensor,
        kv_c: torch.Tensor,
        k_pe: torch.Tensor,
        output_shape: tuple[int, int],
        **options: Any,
    ) -> torch.Tensor:
        rope, name = self._layer.rotary_emb, _encode_layer_name(self._layer.mla_attn.layer_name)
        output = q.new_empty(output_shape)
        torch.ops.vllm.ntops_quant_mla_rope_cache(
            self._positions, q, k_pe, kv_c, rope.cos_sin_cache, rope.is_neox_style, name
        )
        torch.ops.vllm.unified_mla_attention_with_output(q, kv_c, k_pe, output, name, **options)

        return output


def _rope_cache(
    positions: torch.Tensor,
    q: torch.Tensor,
    k_pe: torch.Tensor,
    kv_c: torch.Tensor,
    table: torch.Tensor,
    is_neox: bool,
    layer_name: LayerNameType,
) -> None:
    _, layer, cache, slots = get_attention_context(_resolve_layer_name(layer_name))

    # While vLLM measures its memory there is no cache, and the attention gives zeros.
    if slots is not None and cache.numel():
        layers.runs(_KIND, "mla_rope_cache")
        ntops_quant.mla_rope_cache(
            positions,
            q[..., -k_pe.shape[-1] :],
            k_pe,
            kv_c,
            table,
            slots.flatten(),
            cache,
            is_neox=is_neox,
            kv_cache_dtype=_CACHES[layer.kv_cache_dtype],
            kv_cache_scale=layer._k_scale,
        )


direct_register_custom_op(_OP, _rope_cache, mutates_args=["q", "k_pe"], fake_impl=lambda *_: None)
