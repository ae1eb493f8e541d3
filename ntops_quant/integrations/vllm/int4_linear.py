"""INT4 linear layers. vLLM shards them, and brings AWQ's codes into GPTQ's layout."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear as kernels
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types
from vllm.utils.torch_utils import direct_register_custom_op

import ntops_quant
from ntops_quant.integrations.vllm import layers, packed

_KIND = "INT4 linear layers"


def install() -> None:
    kernels._POSSIBLE_KERNELS.setdefault(current_platform._enum, []).insert(0, NtopsQuantInt4Kernel)


class NtopsQuantInt4Kernel(kernels.MPLinearKernel):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._max_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self._packed: Any = None

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def can_implement(cls, c: Any) -> tuple[bool, str | None]:
        if c.weight_type.size_bits != 4:
            return False, "takes 4-bit weights alone"

        k, group = c.partition_weight_shape[0], c.group_size
        codes = scalar_types.uint4 if c.zero_points else scalar_types.uint4b8
        obstacles = packed.int4_obstacles(group, getattr(c, "has_g_idx", False)) | {
            f"the codes are {c.weight_type}": c.weight_type != codes,
            f"a rank's {k} columns are not whole words and groups": k % 8 or k % group,
            f"it takes {c.act_type} and gives {c.out_type or c.act_type}": (
                c.act_type.itemsize != 2 or c.out_type not in (None, c.act_type)
            ),
        }

        if layers.serves(_KIND, "int4_linear", obstacles):
            return True, None

        return False, "cannot serve this layer"

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._packed is None:
            names = [self.w_q_name, self.w_s_name, self.w_zp_name][: 2 + self.config.zero_points]
            flipped = [getattr(layer, name).output_dim == 1 for name in names]
            self._packed = packed.Int4(names, "compressed-tensors", flipped)

        self._packed.pack(layer)
        layers.runs(_KIND, "int4_linear")
        words, k = getattr(layer, self.w_q_name), self.config.partition_weight_shape[0]
        x = words.new_empty((self._max_tokens, k), dtype=self.config.act_type)
        bias = None if getattr(layer, "skip_bias_add", False) else getattr(layer, "bias", None)
        key = _KIND, *self._packed.numbers, self.config.zero_points, bias is None, x.device

        with torch.no_grad():
            layers.warm_up(key, lambda rows: self.apply_weights(layer, x[:rows], bias), len(x))

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        tensors = [getattr(layer, name) for name in self._packed.names]

        return torch.ops.vllm.ntops_quant_int4_linear(
            x, tensors, self._packed.numbers, bias, self._invariant
        )


def _linear(
    x: torch.Tensor,
    tensors: list[torch.Tensor],
    numbers: list[int],
    bias: torch.Tensor | None,
    invariant: bool,
) -> torch.Tensor:
    # An `Int4Weight` is a module, which a traced `forward` cannot build.
    weight = ntops_quant.Int4Weight.from_tensors([tensor.data for tensor in tensors], numbers)

    return ntops_quant.int4_linear(x, weight, bias=bias, batch_invariant=invariant)


def _result(x: torch.Tensor, _: Any, numbers: list[int], *__: Any) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], numbers[1]))


direct_register_custom_op("ntops_quant_int4_linear", _linear, fake_impl=_result)
