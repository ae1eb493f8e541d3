"""Block-FP8 linear layers. vLLM shards them, and adds up or gathers the ranks' results."""

import pkgutil
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear as kernels
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

import ntops_quant
from ntops_quant.integrations.vllm import layers

_KIND = "block-FP8 linear layers"

# vLLM 0.36 has renamed it.
_BASE: Any = vars(kernels).get("Fp8BlockScaledMMLinearKernel") or pkgutil.resolve_name(
    f"{kernels.__name__}:Fp8BlockLinearKernel"
)


def install() -> None:
    # `register_linear_kernel` appends, and vLLM takes the first kernel that fits.
    choices = kernels._POSSIBLE_FP8_BLOCK_KERNELS.setdefault(current_platform._enum, [])
    choices.insert(0, NtopsQuantFp8Kernel)


class NtopsQuantFp8Kernel(_BASE):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._block = tuple(config.weight_quant_key.scale.group_shape)
        self._invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._max_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self._pow2 = is_deep_gemm_e8m0_used()
        self._stock: Any = None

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

        super().process_weights_after_loading(layer)
        weight, scale = self._weights(layer)

        layers.runs(_KIND, "fp8_linear")
        x = weight.new_empty((self._max_tokens, weight.shape[1]), dtype=self.config.input_dtype)
        bias = None if getattr(layer, "skip_bias_add", False) else getattr(layer, "bias", None)
        key = weight.shape, self._block, scale.dtype, self._pow2, bias is None, weight.device

        with torch.no_grad():
            layers.warm_up(key, lambda rows: self.apply_weights(layer, x[:rows], bias), len(x))

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None, **_: Any
    ) -> torch.Tensor:
        if self._stock is not None:
            return self._stock.apply_weights(layer, x, bias)

        # Calling the op itself spares the compiler our Python, which it would trace in each layer.
        return torch.ops.ntops_quant.fp8_linear(
            x, *self._weights(layer), self._block, bias, self._pow2, self._invariant
        )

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
