"""MXFP4 in checkpoints: pairs of E2M1 codes, and an E8M0 scale for each 32 columns."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from ntops_quant import checks
from ntops_quant.formats import fp4, scales
from ntops_quant.formats.format import SCALES, Description, Format, StoredWeight, spread
from ntops_quant.formats.mxfp4.weight import Mxfp4Weight, pack_mxfp4_weight
from ntops_quant.formats.spec import QuantSpec


class Mxfp4(Format):
    weight, default, scheme = Mxfp4Weight, QuantSpec("mxfp4", (1, 32)), ("float", 4, 32)
    suffixes: ClassVar = {"codes": "_blocks", "scales": "_scales"}
    methods, stacks_experts = ("mxfp4",), True

    def recognise(self, stored: StoredWeight, declared: QuantSpec) -> bool:
        codes = stored.tensors["codes"]

        if codes.itemsize != 1:
            return False

        scale = stored.take("scales", *SCALES, required=True)
        *rows, groups = scale.shape or (0,)

        if scale.dtype not in checks.E8M0 or not rows:
            return False

        # `Mxfp4Linear` stores its matrix as one expert.
        lifted = stored.name.endswith(".weight") and rows[:-1] == [1]
        stored.shape, stored.spec = (*rows[lifted:], 32 * groups), declared.but(block=(1, 32))

        return codes.shape in ((*rows, groups, 16), (*rows, 16 * groups))

    def read(self, stored: StoredWeight, device: torch.device) -> list[torch.Tensor]:
        codes, scale = (stored.tensors[role].to(device) for role in self.suffixes)
        rows = stored.shape[:-1]

        return [codes.view(torch.uint8).reshape(*rows, -1), scale.reshape(*rows, -1)]

    def decode(self, stored: StoredWeight, device: torch.device) -> torch.Tensor:
        codes, scale = self.read(stored, device)

        return fp4.decode(codes) * spread(scales.values(scale), stored.shape, (-1, 32))

    def pack(self, spec: QuantSpec, *tensors: Any) -> Mxfp4Weight:
        """gpt-oss's layout gives the codes of a block an axis of their own."""
        codes, scale = (tensor[None] if tensors[1].ndim == 2 else tensor for tensor in tensors)
        blocks = codes.reshape(*scale.shape, 16) if spec.layout == "stacked" else codes

        return pack_mxfp4_weight(blocks, scale)

    def quantize(
        self,
        spec: QuantSpec,
        weight: torch.Tensor,
        fused: Sequence[torch.Tensor] = (),
        scale_mode: str = "even",
    ) -> list[torch.Tensor]:
        """The bytes are those of `mxfp4_quant`."""
        checks.choice("scale_mode", scale_mode, ("floor", "ceil", "even"))
        blocks = weight.float().unflatten(1, (-1, 32))
        amax = blocks.abs().amax(2)
        fraction, exponent = (amax / 6 if scale_mode == "ceil" else amax).frexp()

        if scale_mode == "ceil":
            exponent -= (fraction == 0.5).int()
        else:
            exponent += ((fraction >= 0.875) & (scale_mode == "even")).int() - 3

        scale = torch.where(amax == 0, 0, exponent.clamp(-127, 127) + 127).byte().contiguous()
        values = blocks * scales.values(254 - scale)[..., None]

        return [fp4.encode(values.flatten(1)), scale]

    def describe(
        self, spec: QuantSpec, weights: dict[str, Any], plain: list[str]
    ) -> Description | None:
        """transformers' own method has gpt-oss's experts only."""
        if spec.input_quant or any(not name.endswith("experts") for name in weights):
            return None

        return Description({"quant_method": "mxfp4", "modules_to_not_convert": plain})
