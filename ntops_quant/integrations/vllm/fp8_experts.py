"""Block-FP8 experts. They are multiplied as vLLM has loaded them, with no second copy."""

from collections.abc import Hashable
from typing import Any

import torch
from vllm import envs
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

import ntops_quant
from ntops_quant.integrations.vllm import routed


def install() -> None:
    routed.take_over(Experts, "Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod")


class Experts(routed.Method):
    kind, operator = "block-FP8 experts", "fp8_moe"

    @classmethod
    def obstacles(cls, stock: Any, layer: Any) -> dict[str, object] | None:
        if not stock.block_quant:
            return None

        block, inner = _block(stock), layer.moe_config.intermediate_size_per_partition

        return {
            f"their blocks are {block}": not {*block} <= {32, 64, 128},
            f"blocks of {block} do not divide a rank's {inner} rows": inner % block[0],
            "the activations' scale is static": getattr(stock, "static_input_scales", False),
            "the codes are fnuz": current_platform.is_fp8_fnuz(),
            "batch invariance is on": envs.VLLM_BATCH_INVARIANT,
        }

    def prepare(self, layer: Any) -> Hashable:
        self._block, self._pow2 = _block(self), is_deep_gemm_e8m0_used()
        self._scale = getattr(self, "weight_scale_name", "weight_scale")

        return layer.w2_weight.shape, self._block

    def run(self, layer: Any, *routes: Any, **options: Any) -> torch.Tensor:
        names = "w13_weight", "w2_weight", f"w13_{self._scale}", f"w2_{self._scale}"
        weights = (getattr(layer, name) for name in names)
        options |= {"block": self._block, "pow2_scale": self._pow2}

        return ntops_quant.fp8_moe(*routes, *weights, **options)


def _block(method: Any) -> tuple[int, ...]:
    # vLLM 0.35 repeats the scales onto smaller blocks where a rank's share cuts through one.
    return tuple(getattr(method, "moe_block_shape", method.weight_block_size))
