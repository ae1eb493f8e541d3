"""Random symmetric INT4 weights as compressed-tensors stores them, and each side's packing."""

import functools
from typing import Any

import torch

import ntops_quant
from benchmarks.cases.common.humming import Humming
from benchmarks.harness.case import cached, own_generator


class Projection:
    def __init__(self, shape: tuple[int, ...], group: int, seed: int, device: torch.device) -> None:
        options: dict[str, Any] = {"device": device, "generator": own_generator(seed, device)}
        rows, k = shape[:-1], shape[-1]
        codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, **options)
        self.shape, self.group, self.words = shape, group, codes.view(torch.int32)

        # The codes' RMS is 4.6, so a product is about as large as its input.
        scales = (torch.rand(*rows, k // group, **options) + 0.5) / (4.6 * k**0.5)
        self.scales = scales.bfloat16()

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes

    @property
    def checkpoint(self) -> tuple[torch.Tensor, torch.Tensor, None]:
        return self.words, self.scales, None

    @functools.cached_property
    def ours(self) -> ntops_quant.Int4Weight:
        return ntops_quant.pack_int4_weight(self.words, self.scales, layout="compressed-tensors")

    @functools.cached_property
    def humming(self) -> Humming:
        return self.for_humming(None)

    def for_humming(self, input_group: int | None) -> Humming:
        description = {
            "quant_method": "humming",
            "dtype": "int4",
            "group_size": self.group,
            "has_zero_point": False,
        }

        return Humming(description, input_group, weight=self.words, weight_scale=self.scales)

    @functools.cached_property
    def machete(self) -> tuple[torch.Tensor, torch.Tensor]:
        from vllm import _custom_ops as ops
        from vllm.scalar_type import scalar_types

        dtype = self.scales.dtype
        packed = ops.machete_prepack_B(self.words.T, dtype, scalar_types.uint4b8, dtype)

        return packed, self.scales.T.contiguous()

    @functools.cached_property
    def marlin(self) -> tuple[torch.Tensor, torch.Tensor]:
        from vllm import _custom_ops as ops
        from vllm.model_executor.layers.quantization.utils import marlin_utils

        *experts, n, k = self.shape
        repack, permute = (
            (ops.gptq_marlin_moe_repack, marlin_utils.marlin_moe_permute_scales)
            if experts
            else (ops.gptq_marlin_repack, marlin_utils.marlin_permute_scales)
        )

        return (
            repack(self.words.mT.contiguous(), k, n, 4),
            permute(self.scales.mT.contiguous(), k, n, self.group),
        )


projection = cached(8)(Projection)
