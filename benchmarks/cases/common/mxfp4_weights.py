"""Random MXFP4 expert weights, and each side's packing of them."""

import functools
import types
from typing import Any

import torch
import torch.nn.functional as F

import ntops_quant
from benchmarks.cases.common.humming import Humming
from benchmarks.harness.case import cached, own_generator
from ntops_quant import reference

# Input sets take turns with this many layers, so that few tokens do not find their experts in L2.
LAYERS = 2

_FOR_HUMMING = {"quant_method": "gpt_oss_mxfp4"}


class Projection:
    def __init__(self, experts: int, n: int, k: int, seed: int, device: torch.device) -> None:
        options: dict[str, Any] = {"device": device, "generator": own_generator(seed, device)}
        self.blocks = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8, **options)
        self.scales = torch.randint(118, 126, (experts, n, k // 32), dtype=torch.uint8, **options)
        self.bias = torch.randn(experts, n, dtype=torch.bfloat16, **options)

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes + self.scales.nbytes

    @property
    def checkpoint(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.blocks, self.scales

    @functools.cached_property
    def ours(self) -> ntops_quant.Mxfp4Weight:
        return ntops_quant.pack_mxfp4_weight(self.blocks, self.scales)

    @functools.cached_property
    def decoded(self) -> list[torch.Tensor]:
        return [reference.mxfp4_dequant(*expert) for expert in zip(*self.checkpoint, strict=True)]

    @functools.cached_property
    def humming(self) -> Humming:
        return self.for_humming(None)

    def for_humming(self, input_group: int | None) -> Humming:
        return Humming(_FOR_HUMMING, input_group, weight=self.blocks, weight_scale=self.scales)

    @functools.cached_property
    def biased_humming(self) -> Humming:
        tensors = {"weight": self.blocks, "weight_scale": self.scales, "bias": self.bias}

        return Humming(_FOR_HUMMING, None, **tensors)

    def padded(self, n: int, k: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the blocks, scales and bias, filled with zeros up to `n` x `k`."""
        rows, groups = n - self.scales.shape[1], k // 32 - self.scales.shape[2]

        return (
            F.pad(self.blocks, (0, groups * 16, 0, rows)),
            F.pad(self.scales, (0, groups, 0, rows), value=120),
            F.pad(self.bias, (0, rows)),
        )

    def for_triton_kernels(self, n: int, k: int) -> tuple[Any, Any, torch.Tensor]:
        """Return the swizzled weights, their `PrecisionConfig`, and the bias."""
        # Importing this makes vLLM's bundled `triton_kernels` importable.
        import vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe  # noqa: F401
        from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

        # isort: split
        from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig

        blocks, scales, bias = self.padded(n, k)
        weight, flex, scales = _swizzle_mxfp4(blocks, scales)

        return (
            weight,
            PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=flex)),
            bias.float(),
        )


class Layer:
    """The rivals pack whole layers, and pad the sizes as vLLM does for each."""

    def __init__(
        self, experts: int, hidden: int, inner: int, index: int, device: torch.device
    ) -> None:
        self.hidden, self.inner = hidden, inner
        self.gate_up = Projection(experts, 2 * inner, hidden, index, device)
        self.down = Projection(experts, hidden, inner, LAYERS + index, device)

    @functools.cached_property
    def triton_kernels(self) -> tuple[tuple[Any, Any, torch.Tensor], ...]:
        inner = self.inner + -self.inner % 64

        return (
            self.gate_up.for_triton_kernels(2 * inner, self.hidden),
            self.down.for_triton_kernels(self.hidden, inner),
        )

    @functools.cached_property
    def marlin(self) -> tuple[tuple[torch.Tensor, ...], ...]:
        """For each projection: the repacked weights, scales and bias."""
        from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

        hidden, inner = self.hidden + -self.hidden % 256, self.inner + -self.inner % 128
        both = zip(
            self.gate_up.padded(2 * inner, hidden), self.down.padded(hidden, inner), strict=True
        )
        packed = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
            types.SimpleNamespace(params_dtype=torch.bfloat16),
            *(tensor for pair in both for tensor in pair),
        )

        return packed[0::2], packed[1::2]


layer = cached(LAYERS)(Layer)
