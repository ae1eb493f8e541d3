"""FP8 in checkpoints: codes under the weight's own name, and a scale for each block."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from ntops_quant import checks
from ntops_quant.formats import scales
from ntops_quant.formats.format import SCALES, Description, Format, Rules, StoredWeight, spread
from ntops_quant.formats.fp8.weight import Fp8Weight, pack_fp8_weight
from ntops_quant.formats.settings import Foreign, Settings
from ntops_quant.formats.spec import QuantSpec

_TENSOR, _CHANNEL = (-1, -1), (1, -1)
_USUAL = ((128, 128), _TENSOR, _CHANNEL, (1, 128), (1, 32), (64, 64), (32, 32), (256, 256))
_BY_GROUP = QuantSpec("fp8", (128, 128), input_quant="fp8_per_group", pow2_scale=None)


class Fp8(Format):
    weight, default, scheme = Fp8Weight, _BY_GROUP, ("float", 8)
    decodes = False
    suffixes: ClassVar = {"codes": "", "scales": "_scale_inv"}
    methods = "", "fp8", "mxfp8", "fbgemm_fp8"
    algorithms: ClassVar = {
        "fp8": QuantSpec("fp8", _TENSOR, input_quant="fp8_static"),
        "w8a16_fp8": QuantSpec("fp8", _TENSOR),
        "fp8_per_channel_per_token": QuantSpec("fp8", _CHANNEL, input_quant="fp8_per_token"),
        "fp8_pb_wo": _BY_GROUP,  # Despite the name, vLLM casts its inputs.
        "fp8_block_scales": _BY_GROUP,
        "mxfp8": _BY_GROUP.but(block=(1, 32)),
    }

    def parse(self, method: str, settings: Settings) -> Rules:
        # transformers keeps huge embedding tables in FP8, where we would decode them.
        if settings.get("modules_to_convert"):
            raise Foreign("it has `modules_to_convert`")

        scheme = settings.choice("activation_scheme", "dynamic", "static", "none")
        scale_fmt = settings.choice("scale_fmt", "float", "float32", "ue8m0")
        cast = {"static": "fp8_static", "none": None}.get(scheme, "fp8_per_group")
        block, bound = settings.block("weight_block_size"), settings.number("activation_scale_ub")
        spec = QuantSpec("fp8", block, input_quant=cast, pow2_scale=scale_fmt == "ue8m0" or None)

        if method == "fbgemm_fp8" or bound:
            spec = QuantSpec("fp8", _CHANNEL, input_quant="fp8_per_token")

        settings.finish(
            "fmt|expert_dtype|store_dtype|is_checkpoint_fp8_serialized|skip_with_substr"
        )

        return {"re:": spec.but(input_bound=bound)}

    def recognise(self, stored: StoredWeight, declared: QuantSpec) -> bool:
        codes = stored.tensors["codes"]
        is_fp8 = str(codes.dtype).startswith(("torch.float8_e4", "torch.float8_e5"))

        if not is_fp8 or codes.ndim < 2:
            return False

        scale, cast = stored.take("scales", *SCALES, required=True), declared.input_quant
        checks.tensor(stored.keys["scales"], scale, (*checks.PARAMETERS, *checks.E8M0))

        if cast and not declared.input_bound and "input scale" in stored.tensors:
            cast = "fp8_static"

        pow2 = scale.itemsize == 1 if declared.pow2_scale is None else declared.pow2_scale
        block, pow2 = _block(stored, declared.block), pow2 and cast == "fp8_per_group"
        stored.spec = declared.but(block=block, input_quant=cast, pow2_scale=pow2)
        stored.shape = tuple(codes.shape)

        return True

    def read(self, stored: StoredWeight, device: torch.device) -> list[torch.Tensor]:
        codes, scale = (stored.tensors[role].to(device) for role in self.suffixes)
        block: Any = stored.spec.block
        single = codes.ndim == 2 and scale.ndim < 2 and block == _TENSOR

        return [codes, scale if single else scale.reshape(scales.grid("weight", codes, block))]

    def decode(self, stored: StoredWeight, device: torch.device) -> torch.Tensor:
        codes, scale = self.read(stored, device)

        return codes.float() * spread(scales.values(scale), codes.shape, stored.spec.block or ())

    def pack(self, spec: QuantSpec, *tensors: Any) -> Fp8Weight:
        (codes, scale), block = tensors, spec.block or _USUAL[0]

        # An expert's gate and up projections keep a scale each.
        if block == _TENSOR and codes.ndim == 3:
            scale = scale.view(len(codes), -1, 1)
            block = block if scale.shape[1] == 1 else (codes.shape[1] // scale.shape[1], -1)

        return pack_fp8_weight(codes, scale, block=block)

    def obstacle(self, spec: QuantSpec, n: int, k: int) -> str | None:
        return None

    def choose(self, widths: Sequence[int], experts: bool = False, **options: Any) -> QuantSpec:
        return super().choose(widths, **options).but(pow2_scale=False)

    def quantize(
        self, spec: QuantSpec, weight: torch.Tensor, fused: Sequence[torch.Tensor] = ()
    ) -> list[torch.Tensor]:
        """The bytes are those of `fp8_quant_per_block`."""
        (n, k), values = weight.shape, weight.float()
        blocks = F.pad(values, (0, -k % 128, 0, -n % 128)).unflatten(1, (-1, 128))
        amax = blocks.unflatten(0, (-1, 128)).abs().amax((1, 3)).clamp(min=1e-4)
        scale = amax / torch.full_like(amax, 448)  # A GPU multiplies by a number's inverse.
        codes = (values * spread(1 / scale, (n, k), (128, 128))).clamp(-448, 448)

        return [codes.to(torch.float8_e4m3fn).contiguous(), scale]

    def describe(
        self, spec: QuantSpec, weights: dict[str, Any], plain: list[str]
    ) -> Description | None:
        """transformers' own method has e4m3 only, and one `scale_fmt` for inputs and weights."""
        whole, static = spec.block == _TENSOR, spec.input_quant == "fp8_static"
        usual = static or spec.input_quant == "fp8_per_group"

        if not usual or (-1 in (spec.block or ()) and not whole):
            return None

        for weight in weights.values():
            fits = _are_pow2(weight.scales) if spec.pow2_scale else weight.scales.itemsize > 1

            if not fits or weight.dtype != torch.float8_e4m3fn or weight.block != spec.block:
                return None

        config = {
            "quant_method": "fp8",
            "activation_scheme": "static" if static else "dynamic",
            "weight_block_size": None if whole else list(spec.block or ()),
            "scale_fmt": "ue8m0" if spec.pow2_scale else "float",
        }

        warning = "it has other names for the scales of whole tensors" if whole or static else None

        return Description(config | {"modules_to_not_convert": plain}, warning)

    def misleads(self, weight: Fp8Weight) -> bool:
        """It takes the size of a block from the count of the scales: 192 columns in 2 give 96."""
        axes = zip(weight.shape[-2:], weight.block, strict=True)

        return any(n > size > 0 and n % size and not n % -(-n // size) for n, size in axes)


def _are_pow2(scale: torch.Tensor) -> bool:
    return scale.is_meta or bool((scales.values(scale).frexp().mantissa == 0.5).all())


def _block(stored: StoredWeight, declared: tuple[int, int] | None) -> tuple[int, int]:
    codes, scale = stored.tensors["codes"], stored.tensors["scales"]

    # A number or a vector is no grid of blocks, whatever the configuration says.
    if scale.ndim < codes.ndim and scale.shape in ((), (1,), codes.shape[:-2], codes.shape[:-1]):
        return _CHANNEL if scale.shape == codes.shape[:-1] else _TENSOR

    # ModelOpt stores a grid as `[rows, 1, columns, 1]`.
    grid = scale.shape[::2] if scale.shape[1::2] == (1, 1) and codes.ndim == 2 else scale.shape
    blocks = declared or _USUAL[0], *_USUAL

    if block := next((b for b in blocks if scales.grid("weight", codes, b) == grid), None):
        return block

    expected = f"have a scale for the tensor, each row, or each block of {blocks[0]}"
    checks.fail(stored.keys["scales"], expected, f"{tuple(scale.shape)} for {tuple(codes.shape)}")
