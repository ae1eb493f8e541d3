"""Random NVFP4 weights as ModelOpt stores them, and each side's packing."""

import functools
import types
from typing import Any

import torch

import ntops_quant
from benchmarks.cases.common.humming import Humming
from benchmarks.harness.case import Tensors, cached, own_generator
from ntops_quant.reference.weights import Nvfp4


class Projection:
    """Each matrix has one global scale, since the rivals' experts take no more."""

    def __init__(self, shape: tuple[int, ...], seed: int, device: torch.device) -> None:
        options: dict[str, Any] = {"device": device, "generator": own_generator(seed, device)}
        *experts, n, k = shape
        self.codes = torch.randint(256, (*experts, n, k // 2), dtype=torch.uint8, **options)
        scales = (torch.rand(*experts, n, k // 16, **options) + 0.5) * 256
        self.scales = scales.to(torch.float8_e4m3fn)

        # The codes' RMS is about 3, so a product is about as large as its input.
        self.global_scale = (torch.rand(experts, **options) + 0.5) / (3 * 256 * k**0.5)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    @property
    def checkpoint(self) -> Nvfp4:
        return Nvfp4(self.codes, self.scales, self.global_scale)

    @functools.cached_property
    def ours(self) -> ntops_quant.Nvfp4Weight:
        return ntops_quant.pack_nvfp4_weight(*self.checkpoint)

    @functools.cached_property
    def humming(self) -> Humming:
        return Humming(
            {"quant_method": "modelopt", "quant_algo": "nvfp4"},
            weight=self.codes,
            weight_scale=self.scales,
            weight_scale_2=self.global_scale.reshape(-1),
        )

    @functools.cached_property
    def marlin(self) -> Tensors:
        """Return one matrix's repacked codes, scales and global scale."""
        from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

        layer: Any = torch.nn.Module()
        names = "weight", "weight_scale", "weight_global_scale"
        layer.params_dtype, layer.output_size_per_partition = torch.bfloat16, len(self.codes)
        layer.input_size_per_partition = 2 * self.codes.shape[1]

        for name, tensor in zip(names, self.checkpoint, strict=True):
            setattr(layer, name, torch.nn.Parameter(torch.atleast_1d(tensor).clone(), False))

        marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)

        return tuple(getattr(layer, name).data for name in names)


@cached(1)
def marlin_experts(gate_up: Projection, down: Projection) -> Tensors:
    """Return the repacked codes, scales and global scales of `gate_up`, and then of `down`."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    experts, hidden, half = down.codes.shape
    layer = types.SimpleNamespace(
        num_experts=experts,
        hidden_size=hidden,
        intermediate_size_per_partition=2 * half,
        params_dtype=torch.bfloat16,
    )

    return marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(
        layer, *gate_up.checkpoint, *down.checkpoint, is_act_and_mul=True
    )


projection = cached(8)(Projection)
