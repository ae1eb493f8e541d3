"""Quantized experts, of every format. vLLM routes the tokens, and runs the shared experts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_ep_group
from vllm.model_executor.layers.fused_moe import routed_experts
from vllm.model_executor.utils import replace_parameter

import ntops_quant
from ntops_quant.formats.registry import FORMATS
from ntops_quant.integrations.vllm import methods, modular, packed
from ntops_quant.integrations.vllm.sources import Source

_BIASES = {"gate_up_bias": "w13_bias", "down_bias": "w2_bias"}


def install() -> None:
    methods.take_over(routed_experts, Experts)


class Experts(methods.Method):
    noun, suffix, prefixes = "experts", "moe", ("w13_", "w2_")
    moe: Any
    moe_kernel: Any
    topk_indices_dtype: Any

    is_monolithic = skip_forward_padding = has_unpadded_output = accepts_quantized_input = False
    supports_eplb = True

    def __init__(self, stock: Any, source: Source, dtype: torch.dtype) -> None:
        super().__init__(stock, source, dtype)
        self._options |= activation(self.moe) or {}
        self._biases: dict[str, str] | None = None

        # Models read it to learn whether they may finish the backend's sum themselves.
        self.experts_cls = None

    @staticmethod
    def shapes(source: Source, layer: Any) -> list[tuple[int, int]]:
        moe = layer.moe_config
        inner = moe.intermediate_size_per_partition
        inner += -inner % source.multiple

        return [(moe.w13_num_shards * inner, moe.hidden_dim), (moe.hidden_dim, inner)]

    @staticmethod
    def obstacles(source: Source, layer: Any) -> dict[str, object]:
        moe, parallel, kind = layer.moe_config, layer.moe_config.moe_parallel_config, type(layer)
        inner, height = Experts.shapes(source, layer)[1][1], max(16, (source.spec.block or [1])[0])
        name, fused = moe.activation.value, layer.expert_map_manager.num_fused_shared_experts
        elastic = get_current_vllm_config().parallel_config.enable_elastic_ep
        multiple = modular.BACKENDS.get(parallel.all2all_backend)

        return {
            f"they are {kind.__name__}": kind.__name__ != source.experts_class,
            f"another plugin has {kind.__name__}": not kind.__module__.startswith("vllm."),
            f"a rank's {inner} gate rows are no multiple of {height}": inner % height,
            f"we lack the model's form of the activation {name}": activation(moe) is None,
            "LoRA is on": moe.is_lora_enabled,
            f"they exchange rows of {moe.hidden_dim} by {parallel.all2all_backend}": (
                parallel.use_all2all_kernels and (not multiple or moe.hidden_dim % multiple)
            ),
            "elastic expert parallelism is on": elastic,
            f"the backend {moe.moe_backend} was asked for": moe.moe_backend != "auto",
            "VLLM_HUMMING_INPUT_QUANT_CONFIG asks for Humming's own cast": (
                FORMATS[source.spec.format].decodes and envs.VLLM_HUMMING_INPUT_QUANT_CONFIG
            ),
            "AITER adds the shared experts to them": fused,
        }

    @staticmethod
    def traits(layer: Any) -> list[str]:
        parallel, name = layer.moe_config.moe_parallel_config, layer.moe_config.activation.value
        traits = {
            "all-to-all kernels or EPLB": parallel.use_all2all_kernels or parallel.enable_eplb,
            "ReLU² or MiniMax's SwiGLU": name in ("relu2_no_mul", "swigluoai_uninterleave"),
            "routing weights on the input": layer.apply_router_weight_on_input,
        }

        return [trait for trait, holds in traits.items() if holds]

    def maybe_roundup_sizes(self, hidden_size: int, inner: int, *_: Any) -> tuple[int, int]:
        return hidden_size, inner + -inner % self._source.multiple

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._source.multiple > 1:
            self._clear_padding(layer)

        self._find_biases(layer)
        super().process_weights_after_loading(layer)

    def check(self, layer: Any) -> None:
        self._find_biases(layer)
        super().check(layer)

    def _find_biases(self, layer: Any) -> None:
        # GPTQ's experts always have biases, which are zeros unless the checkpoint has some.
        held = {option: name for option, name in _BIASES.items() if hasattr(layer, name)}
        biased = self.moe.has_bias or any(getattr(layer, name).any() for name in held.values())

        if self._biases is None:
            self._biases = held if biased else {}
        elif biased and held != self._biases:
            raise RuntimeError(
                f"The reloaded `{layer.layer_name}` must have no biases, as the captured graphs"
                " assume; it has some. Restart the engine with these weights."
            )

    def prepare(self, layer: Any) -> None:
        self._options["weights_on_input"] = bool(layer.apply_router_weight_on_input)
        parallel = self.moe.moe_parallel_config

        # EPLB moves packed experts between ranks, so each rank's kernel must suit them all.
        for weight in self._packed if parallel.enable_eplb else ():
            numbers = torch.tensor(weight.numbers, device="cpu")
            distributed.all_reduce(numbers, distributed.ReduceOp.MAX, get_ep_group().cpu_group)
            weight.numbers = numbers.tolist()

        if parallel.use_all2all_kernels:
            self.moe_kernel = modular.kernel(layer, functools.partial(self._run, layer))

    def quantize(self, layer: Any) -> None:
        super(methods.Method, self).process_weights_after_loading(layer)  # type: ignore[misc]

    def _setup_kernel(self, layer: Any, *tensors: torch.Tensor, **_: Any) -> None:
        """An online method hands its backend both projections' codes, and then their scales."""
        names = (prefix + name for name in self._source.names for prefix in self.prefixes)

        for name, tensor in zip(names, tensors, strict=True):
            replace_parameter(layer, name, tensor)

    def trial(self, layer: Any, device: torch.device) -> tuple[Any, Callable[[int], Any], int]:
        moe, most = self.moe, self.moe.max_num_tokens * self.moe.dp_size
        x = torch.empty(most, moe.hidden_dim, dtype=self._dtype, device=device)
        shares = x.new_empty((most, moe.experts_per_token), dtype=torch.float32)
        ids = torch.empty_like(shares, dtype=self.topk_indices_dtype or torch.int32)
        key = moe.num_experts, ids.shape, bool(self._biases), *self._options.values()

        return key, lambda m: self._run(layer, x[:m], shares[:m], ids[:m]), most

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """vLLM calls the shared experts, and applies `routed_scaling_factor`."""
        if self.moe_kernel is None:
            return self._run(layer, x, topk_weights, topk_ids)

        # It takes only the number of experts from the weights.
        return self.moe_kernel.apply(
            x,
            *(weight.tensors(layer)[0] for weight in self._packed),
            topk_weights,
            topk_ids,
            layer.activation,
            layer.global_num_experts,
            layer._expert_map,
            layer.apply_router_weight_on_input,
            shared_experts,
            shared_experts_input,
        )

    def _run(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        gate_up, down = [packed.weight(w.tensors(layer), w.numbers) for w in self._packed]
        biases = {option: getattr(layer, name) for option, name in (self._biases or {}).items()}

        # With AITER on, `expert_map` is a 0/1 mask.
        return ntops_quant.moe(
            x,
            topk_ids,
            topk_weights,
            gate_up,
            down,
            expert_map=layer._expert_map,
            out=out,
            **biases,
            **self._options,
        )

    def _clear_padding(self, layer: Any) -> None:
        """Zero what lies past the checkpoint's last block, which a reload leaves uninitialised."""
        moe, share = self.moe, self.moe.intermediate_size_per_partition
        real = min(share, max(0, moe.intermediate_size - moe.tp_rank * share))

        for name in (*self._source.names, "bias"):
            if (gate_up := getattr(layer, f"w13_{name}", None)) is not None:
                gate_up.data[:, 2 * real :] = 0

        for down in (getattr(layer, f"w2_{name}").data for name in self._source.names):
            down[..., real * down.shape[-1] // share :] = 0


def activation(moe: Any) -> dict[str, Any] | None:
    """Return our options for a layer's activation, or None if we have none."""
    name, limit = moe.activation.value, moe.swiglu_limit
    alpha, beta = moe.swiglu_alpha, moe.swiglu_beta

    # vLLM's kernels for it have gpt-oss's constants.
    if name == "swigluoai" and alpha in (None, 1.702) and limit in (None, 7) and beta in (None, 1):
        return {"activation": name, "limit": 7.0}

    if name == "swigluoai_uninterleave" and beta == 1 and limit:
        return {"activation": "swigluoai_halves", "limit": limit, "alpha": alpha or 1.0}

    if alpha not in (None, 1) or beta:
        return None

    if name == "relu2_no_mul" and not limit:
        return {"activation": "relu2"}

    if name == "silu":
        return {"activation": "clamped_silu", "limit": limit} if limit else {"activation": name}

    if name == "situ" and not limit:
        # vLLM passes `u` through unless its cap is positive.
        gate_cap, up_cap = moe.activation_situ_beta, max(moe.activation_situ_linear_beta or 0, 0)

        return {"activation": name, "gate_cap": gate_cap, "up_cap": up_cap or None}

    return None
