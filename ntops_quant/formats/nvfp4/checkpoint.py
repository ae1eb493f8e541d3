"""NVFP4 in the checkpoints of ModelOpt, whose names we keep, and of compressed-tensors.

Hopper has no FP4 product, so the inputs stay in 16 bits, and their scales are not used.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from ntops_quant import checks
from ntops_quant.formats import fp4
from ntops_quant.formats.format import Description, Format, StoredWeight, spread
from ntops_quant.formats.nvfp4.weight import Nvfp4Weight, pack_nvfp4_weight
from ntops_quant.formats.spec import QuantSpec

_SPEC = QuantSpec("nvfp4", (1, 16))
_DIVIDES = "_global_scale"  # compressed-tensors stores the reciprocal, under this name.


class Nvfp4(Format):
    weight, default, scheme = Nvfp4Weight, _SPEC, ("float", 4, 16)
    suffixes: ClassVar = {"codes": "", "scales": "_scale", "global scales": "_scale_2"}
    algorithms: ClassVar = {"nvfp4": _SPEC, "w4a16_nvfp4": _SPEC}

    def recognise(self, stored: StoredWeight, declared: QuantSpec) -> bool:
        codes, scales = stored.tensors["codes"], stored.take("scales", "_scale")

        if codes.itemsize != 1 or scales is None or scales.dtype != torch.float8_e4m3fn:
            return False

        overall = stored.take("global scales", "_scale_2", _DIVIDES, required=True)
        *rows, pairs = codes.shape
        why = f" for codes of {tuple(codes.shape)}"
        checks.tensor(
            stored.keys["scales"], scales, (scales.dtype,), (*rows, pairs // 8), None, why
        )
        checks.tensor(stored.keys["global scales"], overall, checks.PARAMETERS)
        stored.shape, stored.spec = (*rows, 2 * pairs), declared.but(block=_SPEC.block)

        return True

    def read(self, stored: StoredWeight, device: torch.device) -> list[torch.Tensor]:
        codes, scales, overall = (stored.tensors[role].to(device) for role in self.suffixes)
        divides = stored.keys["global scales"].endswith(_DIVIDES)
        overall = (1 / overall.float() if divides else overall.float()).squeeze()

        if codes.ndim == 3:
            overall = overall.reshape(len(codes) if overall.ndim else 1, -1).expand(len(codes), -1)

        return [codes.view(torch.uint8), scales, overall.contiguous()]

    def restore(self, key: str, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return super().restore(key, 1 / tensor if key.endswith(_DIVIDES) else tensor, like)

    def decode(self, stored: StoredWeight, device: torch.device) -> torch.Tensor:
        codes, scales, overall = self.read(stored, device)
        parts = overall.view(*codes.shape[:-2], -1, 1)
        by_row = parts.repeat_interleave(codes.shape[-2] // parts.shape[-2], -2)

        return fp4.decode(codes) * spread(scales.float() * by_row, stored.shape, (-1, 16))

    def pack(self, spec: QuantSpec, *tensors: Any) -> Nvfp4Weight:
        return pack_nvfp4_weight(*tensors)

    def quantize(
        self, spec: QuantSpec, weight: torch.Tensor, fused: Sequence[torch.Tensor] = ()
    ) -> list[torch.Tensor]:
        """The rule is `nvfp4_quant`'s. vLLM needs one global scale for what it fuses."""
        largest = (
            torch.stack([m.abs().max().to(weight.device) for m in (weight, *fused)]).max().float()
        )
        overall = torch.where(largest == 0, 1.0, largest / torch.full_like(largest, 6 * 448))
        blocks = weight.float().unflatten(1, (-1, 16))
        ratio = blocks.abs().amax(2) / (6 * overall)
        scales = torch.where(ratio == 0, 1.0, ratio.clamp(2**-9, 448)).to(torch.float8_e4m3fn)
        values = blocks / (scales.float() * overall)[..., None]

        return [fp4.encode(values.flatten(1)), scales, overall]

    def describe(
        self, spec: QuantSpec, weights: dict[str, Any], plain: list[str]
    ) -> Description | None:
        config = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16}

        return None if spec.input_quant else Description(config | {"ignore": plain})
