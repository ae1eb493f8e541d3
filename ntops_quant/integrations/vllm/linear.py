"""Block-FP8 linear layers. vLLM shards them, and adds up or gathers the ranks' results."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear as kernels
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import fp8_gemm_nt
from vllm.utils.torch_utils import direct_register_custom_op

import ntops_quant
from ntops_quant.integrations.vllm import layers

_KIND = "block-FP8 linear layers"


def deep_gemm_is_faster(rows: int, n: int, k: int) -> bool:
    """Say whether DeepGEMM multiplies `[rows, k]` by `[n, k]` faster than we do, on Hopper.

    Beyond 1024 rows, change the answer only at multiples of 64: `warm_up` tries few other counts.
    """
    return rows > 32


def install() -> None:
    # `register_linear_kernel` appends, and vLLM takes the first kernel that fits.
    choices = kernels._POSSIBLE_FP8_BLOCK_KERNELS.setdefault(current_platform._enum, [])
    choices.insert(0, NtopsQuantFp8Kernel)


class NtopsQuantFp8Kernel(kernels.Fp8BlockScaledMMLinearKernel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._block = tuple(config.weight_quant_key.scale.group_shape)
        self._invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._max_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self._stock: Any = None

        # Under this name, vLLM finds the kernel and warms it up.
        self.fallback = None if self._invariant else _deep_gemm(config)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        activations, weights = config.activation_quant_key, config.weight_quant_key
        group, block = tuple(activations.scale.group_shape), tuple(weights.scale.group_shape)
        dtypes = config.input_dtype, config.out_dtype
        obstacles = {
            "the activations' scale is static": activations.scale.static,
            f"activation groups of {group} meet blocks of {block}": group != (1, block[1]),
            f"the codes are {weights.dtype}": weights.dtype != torch.float8_e4m3fn,
            f"it takes {dtypes[0]} and gives {dtypes[1]}": (
                dtypes[0] != dtypes[1] or dtypes[0].itemsize != 2
            ),
        }

        if layers.serves(_KIND, "fp8_linear", obstacles):
            return True, None

        return False, "cannot serve this layer"

    def process_weights_after_loading(self, layer: Any) -> None:
        # The model reads these weights itself, in the layout that vLLM's own kernel gives them.
        if getattr(layer, "is_bmm", False):
            layers.leaves("batched FP8 linear layers", "the model multiplies them itself")
            self._stock = self._stock or _stock_kernel(self.config)
            self._stock.process_weights_after_loading(layer)

            return

        if self.fallback is None:
            super().process_weights_after_loading(layer)
        else:
            # This may requantize to power-of-two scales, as it does without the plugin.
            self.fallback.process_weights_after_loading(layer)

        layers.runs(_KIND, "fp8_linear")
        weight, scale = self._weights(layer)
        x = weight.new_empty((self._max_tokens, weight.shape[1]), dtype=self.config.input_dtype)
        bias = None if getattr(layer, "skip_bias_add", False) else getattr(layer, "bias", None)

        def call(tokens: int) -> object:
            if self.fallback is not None and deep_gemm_is_faster(tokens, *weight.shape):
                return _cast(x[:tokens], self.fallback.use_deep_gemm_e8m0)

            return self.apply_weights(layer, x[:tokens], bias)

        with torch.no_grad():
            key = weight.shape, scale.dtype, bias is None, weight.device
            layers.warm_up(key, call, self._max_tokens)

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None, **_: Any
    ) -> torch.Tensor:
        if self._stock is not None:
            return self._stock.apply_weights(layer, x, bias)

        weight, scale = self._weights(layer)

        if self.fallback is None:
            return ntops_quant.fp8_linear(
                x, weight, scale, block=self._block, bias=bias, batch_invariant=self._invariant
            )

        # vLLM traces a model once for all row counts, so the choice must hide inside an op.
        pow2_scale = self.fallback.use_deep_gemm_e8m0

        return torch.ops.vllm.ntops_quant_fp8_linear(x, weight, scale, bias, pow2_scale)

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        blocks: dict[str, Any] = {"block_a": (1, self._block[1]), "block_b": self._block}

        return ntops_quant.fp8_block_gemm(
            A, B, As, Bs, out_dtype=self.config.out_dtype, batch_invariant=self._invariant, **blocks
        )

    def _weights(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
        scale = getattr(layer, "weight_scale_inv", None)

        return layer.weight, layer.weight_scale if scale is None else scale


def _stock_kernel(config: Any) -> Any:
    """Return the kernel that vLLM chooses without the plugin."""
    choices = kernels._POSSIBLE_FP8_BLOCK_KERNELS[current_platform._enum]
    choices.remove(NtopsQuantFp8Kernel)

    try:
        return kernels.init_fp8_linear_kernel(
            activation_quant_key=config.activation_quant_key,
            weight_quant_key=config.weight_quant_key,
            input_dtype=config.input_dtype,
            out_dtype=config.out_dtype,
            weight_shape=config.weight_shape,
        )
    finally:
        install()


def _deep_gemm(config: Any) -> Any:
    """Return vLLM's DeepGEMM kernel where it keeps the weights in a layout that we read too."""
    kernel = kernels.DeepGemmFp8BlockScaledMMKernel

    if not (
        current_platform.is_device_capability(90)
        and tuple(config.weight_quant_key.scale.group_shape) == (128, 128)
        and kernels.is_supported_and_can_implement_kernel(kernel, config, None)[0]
    ):
        return None

    return kernel(config)


def _cast(x: torch.Tensor, pow2_scale: bool) -> tuple[torch.Tensor, torch.Tensor]:
    return ntops_quant.fp8_quant_per_group(x, pow2_scale=pow2_scale, scale_layout="tma")


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    pow2_scale: bool,
) -> torch.Tensor:
    n, k = weight.shape

    if not deep_gemm_is_faster(x.numel() // k, n, k):
        return ntops_quant.fp8_linear(x, weight, scale, bias=bias, pow2_scale=pow2_scale)

    layers.runs(f"{_KIND} of many rows", "fp8_quant_per_group, and DeepGEMM multiplies")
    y = _result(x, weight)
    a = _cast(x.reshape(-1, k), pow2_scale)
    fp8_gemm_nt(a, (weight, scale), y.view(-1, n), is_deep_gemm_e8m0_used=pow2_scale)

    return y if bias is None else y.add_(bias)


def _result(x: torch.Tensor, weight: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


direct_register_custom_op("ntops_quant_fp8_linear", _linear, fake_impl=_result)
