"""Quantized linear layers, of every format."""

import types
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import linear as stock_linear
from vllm.model_executor.layers.quantization import input_quant_fp8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.utils.torch_utils import direct_register_custom_op

import ntops_quant
from ntops_quant.integrations.vllm import layers, methods, packed
from ntops_quant.integrations.vllm.sources import Source


def install() -> None:
    methods.take_over(stock_linear, Linear)


class Linear(methods.Method):
    noun, suffix, prefixes = "linear layers", "linear", ("",)

    @staticmethod
    def shapes(source: Source, layer: Any) -> list[tuple[int, int]]:
        n = getattr(layer, "output_size_per_partition", layer.output_size)

        return [(n, getattr(layer, "input_size_per_partition", layer.input_size))]

    @staticmethod
    def obstacles(source: Source, layer: Any) -> dict[str, object]:
        config = get_current_vllm_config().kernel_config
        asked = config.linear_backend != "auto" or config.linear_backend_per_quant

        return {"a `--linear-backend` was asked for": asked}

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        """The kernel that vLLM picks stays with its own method, where no model finds it."""
        self._stock.create_weights(layer, *arguments, **options)
        self._max_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self._scheme = vars(layer).pop("scheme", None)
        vars(layer).pop("_input_quant_key", None)

        # MLA decodes FP8 parameters itself unless this is set. Only blocks keep vLLM's layout.
        self.use_marlin = not getattr(self, "block_quant", False)

        # vLLM's compiler finds its own cast, and fuses it into the norm or activation before it.
        spec, self._cast = self._source.spec, None

        if spec.input_quant == "fp8_per_group" and spec.block and layers.wanted("fused_cast"):
            group = GroupShape(1, spec.block[1])
            self._cast = input_quant_fp8.QuantFP8(
                False, group, column_major_scales=True, use_ue8m0=False
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        # A model marks a layer after building it, and then reads the weights in vLLM's layout.
        if getattr(layer, "is_bmm", False) or getattr(layer, "_retain_weight_for_gather", False):
            layers.leaves(f"some {self.names(self._source)[0]}", "the model reads their weights")
            layer.quant_method = self._stock
            vars(layer).update({"scheme": self._scheme} if self._scheme else {})
            self._stock.process_weights_after_loading(layer)
        else:
            super().process_weights_after_loading(layer)

    def quantize(self, layer: Any) -> None:
        idle = dict.fromkeys(("process_weights_after_loading", "input_quant_key"), lambda *_: None)
        self._stock.fp8_linear = types.SimpleNamespace(**idle)
        self._stock.process_weights_after_loading(layer)

        # It transposes the codes for its kernels, unless they are in blocks.
        if self._source.derive:
            layer.weight.data = layer.weight.data.T

    def trial(self, layer: Any, device: torch.device) -> tuple[Any, Callable[[int], Any], int]:
        shape = self._packed[0].shape
        x = torch.empty(self._max_tokens, shape[-1], dtype=self._dtype, device=device)
        bias = None if layer.skip_bias_add else getattr(layer, "bias", None)

        return (shape, bias is None), lambda rows: self.apply(layer, x[:rows], bias), len(x)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        [weight] = self._packed

        if self._cast is not None:
            a, scale_a = self._cast(x.reshape(-1, x.shape[-1]).contiguous())
            b, scale_b = weight.tensors(layer)
            blocks = (1, self._cast.group_size), self._source.spec.block
            y = torch.ops.ntops_quant.fp8_block_gemm(
                a, b, scale_a, scale_b, *blocks, bias, x.dtype, self._options["batch_invariant"]
            )

            return y.view(*x.shape[:-1], y.shape[-1])

        return torch.ops.vllm.ntops_quant_linear(
            x,
            weight.tensors(layer),
            weight.numbers,
            weight.shape[-2],
            bias,
            *self._options.values(),
        )


def _linear(
    x: torch.Tensor,
    tensors: list[torch.Tensor],
    numbers: list[int],
    rows: int,
    bias: torch.Tensor | None,
    input_quant: str | None,
    pow2_scale: bool,
    batch_invariant: bool,
) -> torch.Tensor:
    # A packed weight is a module, which a traced `forward` cannot build.
    return ntops_quant.linear(
        x,
        packed.weight(tensors, numbers),
        bias=bias,
        input_quant=input_quant,
        pow2_scale=pow2_scale,
        batch_invariant=batch_invariant,
    )


def _result(x: torch.Tensor, tensors: Any, numbers: Any, rows: int, *_: Any) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], rows))


direct_register_custom_op("ntops_quant_linear", _linear, fake_impl=_result)
