"""What the experts of every format share. vLLM shards, loads, routes, and adds up the ranks."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts

from ntops_quant.integrations.vllm import layers

_STOCK = RoutedExperts._get_quant_method
_METHODS: dict[str, type["Method"]] = {}


class Method:
    """It goes in front of one of vLLM's methods, whose parameters and loaders it keeps."""

    kind: ClassVar[str]
    operator: ClassVar[str]
    moe: Any

    is_monolithic = skip_forward_padding = has_unpadded_output = supports_eplb = False
    accepts_quantized_input = supports_pre_processed_weights = False

    @classmethod
    def obstacles(cls, stock: Any, layer: Any) -> Mapping[str, object] | None:
        """Return this format's own obstacles, or None if `stock` holds another format."""
        raise NotImplementedError

    def prepare(self, layer: Any) -> Hashable:
        """Take the loaded weights. Return what tells their kernels from another layer's."""
        raise NotImplementedError

    def run(self, layer: Any, *routes: Any, **options: Any) -> torch.Tensor:
        """`routes` are the tokens, their ids and their weights."""
        raise NotImplementedError

    def maybe_roundup_sizes(self, hidden_size: int, inner: int, *_: Any) -> tuple[int, int]:
        return hidden_size, inner

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        weights, moe = self.prepare(layer), self.moe
        self._invariant, self._options = bool(envs.VLLM_BATCH_INVARIANT), activation(moe)
        device = next(p for name, p in layer.named_parameters() if name.startswith("w2_")).device
        most = moe.max_num_tokens * moe.dp_size
        x = torch.empty(most, moe.hidden_dim, dtype=moe.in_dtype, device=device)
        shares = x.new_empty((most, moe.experts_per_token), dtype=torch.float32)
        ids = torch.empty_like(shares, dtype=torch.int32)
        sizes = moe.num_experts, moe.experts_per_token, moe.in_dtype, device
        layers.runs(self.kind, self.operator)
        layers.warm_up(
            (self.kind, weights, sizes, *(self._options or {}).values()),
            lambda tokens: self.apply(layer, x[:tokens], shares[:tokens], ids[:tokens]),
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
        """vLLM's runner calls the shared experts, and applies `routed_scaling_factor`."""
        # With AITER on, `expert_map` is a 0/1 mask.
        options = (self._options or {}) | {"expert_map": layer._expert_map}

        return self.run(layer, x, topk_ids, topk_weights, **options)


def activation(moe: Any) -> dict[str, Any] | None:
    """Return our options for a layer whose gate rows come first, or None if we have none."""
    name, limit = moe.activation.value, moe.swiglu_limit

    if moe.swiglu_alpha not in (None, 1) or moe.swiglu_beta:
        return None

    if name == "silu":
        return {"activation": "clamped_silu", "limit": limit} if limit else {"activation": name}

    if name == "situ" and not limit:
        # vLLM passes `u` through unless its cap is positive.
        gate_cap, up_cap = moe.activation_situ_beta, max(moe.activation_situ_linear_beta or 0, 0)

        return {"activation": name, "gate_cap": gate_cap, "up_cap": up_cap or None}

    return None


def obstacles(layer: Any) -> dict[str, object]:
    """Return what keeps us from the experts of any format."""
    moe = layer.moe_config

    return {
        "LoRA is on": moe.is_lora_enabled,
        "they exchange tokens by all-to-all kernels": moe.moe_parallel_config.use_all2all_kernels,
        "load balancing (EPLB) is on": moe.moe_parallel_config.enable_eplb,
        f"the backend {moe.moe_backend} was asked for": moe.moe_backend != "auto",
        "the routing weights apply to the input": layer.apply_router_weight_on_input,
    }


def take_over(ours: type[Method], *names: str) -> None:
    """Serve the layers for which vLLM picks a method of one of these classes.

    The choice stays vLLM's, with all that a checkpoint's configuration says about single layers.
    """
    _METHODS.update(dict.fromkeys(names, ours))
    RoutedExperts._get_quant_method = _method


def _method(layer: Any, *arguments: Any, **options: Any) -> Any:
    method, moe = _STOCK(layer, *arguments, **options), layer.moe_config
    stock: Any = type(method)
    ours: Any = _METHODS.get(stock.__name__) if stock.__module__.startswith("vllm.") else None

    if ours is None or (own := ours.obstacles(method, layer)) is None:
        return method

    name = moe.activation.value
    shared = obstacles(layer) | {
        f"they are {type(layer).__name__}": type(layer) is not RoutedExperts,
        f"we lack the model's form of the activation {name}": activation(moe) is None,
        "they have a bias": moe.has_bias,
        f"the activations are {moe.in_dtype}": moe.in_dtype.itemsize != 2,
        "AITER adds the shared experts to them": layer.expert_map_manager.num_fused_shared_experts,
    }

    if not layers.serves(ours.kind, ours.operator, shared | {**own}):
        return method

    # Models read `experts_cls` to learn whether they may finish the backend's sum themselves.
    served: Any = object.__new__(_in_front(ours, stock))
    vars(served).update(vars(method), experts_cls=None)

    return served


@functools.cache
def _in_front(ours: type, stock: type) -> type:
    # vLLM's loaders go by the name of the class, as when they transpose a checkpoint's tensors.
    return type(stock.__name__, (ours, stock), {"__module__": ours.__module__})
