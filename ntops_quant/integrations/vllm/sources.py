"""What each of vLLM's quantization methods holds, as a `QuantSpec` and the names of parameters.

vLLM parses the checkpoint's configuration, with all that it says of single layers, and picks a
method. We read that choice, so that both always agree on what a layer is.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from ntops_quant.formats.registry import FORMATS
from ntops_quant.formats.spec import QuantSpec

_PLAIN = "weight", "weight_scale"
_COMPRESSED = "weight_packed", "weight_scale", "weight_zero_point"
_AUTO = "qweight", "scales", "qzeros"
_CASTS = {
    None: None,
    keys.kFp8Dynamic128Sym: "fp8_per_group",
    keys.kFp8DynamicTokenSym: "fp8_per_token",
}


class Source(NamedTuple):
    kind: str  # For the log, with a place for "experts" or "linear layers".
    spec: QuantSpec
    names: tuple[str, ...]  # In the order of `Format.pack`. Experts' follow `w13_` and `w2_`.
    obstacles: Mapping[str, object] = {}
    # Makes the last tensor for `Format.pack` from that parameter, the codes and the layer.
    derive: Callable[[torch.Tensor, torch.Tensor, Any], torch.Tensor] | None = None
    online: bool = False  # Whether vLLM's method first quantizes a plain checkpoint.
    word_axes: tuple[int | None, ...] = ()  # Along which a parameter has bytes for int32 words.
    multiple: int = 1  # The model's loader pads a rank's intermediate size to it.
    experts_class: str = "RoutedExperts"


def of(method: Any, layer: Any) -> Source | None:
    """Return None for a method that we do not know, such as another plugin's."""
    # compressed-tensors has one method for all linear layers, and a scheme for each format.
    chosen = layer.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method
    parse = _PARSERS.get(type(chosen).__name__)

    return parse(chosen, layer) if parse and type(chosen).__module__.startswith("vllm.") else None


def with_inputs(source: Source, key: Any) -> Source:
    """Cast the inputs of MXFP4 or INT4 weights as one of vLLM's keys says. None keeps 16 bits."""
    name = source.spec.format.upper()

    if name not in ("MXFP4", "INT4") or key not in _CASTS:
        reason = f"`--quantization-config` sets an `activation` that we lack for {name}"

        return source._replace(obstacles={**source.obstacles, reason: True})

    return source._replace(spec=source.spec.but(input_quant=_CASTS[key]))


def _by_row(scales: torch.Tensor, codes: torch.Tensor, layer: Any) -> torch.Tensor:
    """Repeat the scale of each fused part over its rows. vLLM would take one scale for all."""
    *batch, n, _ = codes.shape
    parts = scales.reshape(*batch, -1)
    count = parts.shape[-1]
    widths = layer.logical_widths if not batch and 1 < count < n else [n // count] * count

    return parts.repeat_interleave(torch.tensor(widths, device=parts.device), -1)


def _strict(other_cast: object) -> dict[str, object]:
    reason = (
        "we cast their inputs otherwise than the checkpoint, and VLLM_STRICT_QUANT_SCHEME is on"
    )

    return {reason: other_cast and envs.VLLM_STRICT_QUANT_SCHEME}


def _fp8(block: Any, cast: bool = True, static: bool = False, scale: str = _PLAIN[1]) -> Source:
    """Without a `block`, a scale covers a row or a matrix, and the inputs are cast by token."""
    names = "weight", scale
    obstacles = _strict(static) | {"the codes are fnuz": current_platform.is_fp8_fnuz()}

    if block:
        spec = QuantSpec("fp8", tuple(block))
        obstacles[f"their blocks are {spec.block}"] = not {*block} <= {32, 64, 128}
        source = Source("block-FP8 {}", spec, names, obstacles)
        inputs = {"input_quant": "fp8_per_group", "pow2_scale": is_deep_gemm_e8m0_used()}
    else:
        spec, inputs = QuantSpec("fp8", (1, -1)), {"input_quant": "fp8_per_token"}
        source = Source("FP8 {} by channel or tensor", spec, names, obstacles)
        source = source._replace(derive=lambda *given: _by_row(*given)[..., None].float())

    if cast:
        return source._replace(spec=spec.but(**inputs))

    return source._replace(kind="FP8 {} with 16-bit inputs")


def _native_fp8(method: Any, _: Any) -> Source:
    # vLLM repeats the scales onto smaller blocks where a rank's experts cut through one.
    block = getattr(method, "moe_block_shape", method.weight_block_size)
    static = method.quant_config.activation_scheme == "static"

    return _fp8(block, static=static, scale="weight_scale_inv" if block else "weight_scale")


def _online_fp8(method: Any, _: Any) -> Source:
    block = getattr(method, "weight_block_size", None)
    cast = getattr(method, "activation_quant_key", True) is not None
    source = _fp8(block, cast, scale="weight_scale_inv" if block else "weight_scale")

    return source._replace(online=True)


def _nvfp4(method: Any, layer: Any, names: tuple[str, ...], derive: Any) -> Source:
    """The inputs stay in 16 bits, as in vLLM on a GPU without FP4 products."""
    encoding = getattr(layer.quant_config, "weight_scale_encoding", None)
    casts = method.spec.activation if hasattr(method, "spec") else not method.use_a16
    obstacles = _strict(casts) | {f"the scales are encoded as {encoding}": encoding}

    return Source("NVFP4 {}", FORMATS["nvfp4"].default, names, obstacles, derive)


def _modelopt_nvfp4(method: Any, layer: Any) -> Source | None:
    group = (method.ctx if hasattr(method, "ctx") else method.quant_config).group_size

    return _nvfp4(method, layer, (*_PLAIN, "weight_scale_2"), _by_row) if group == 16 else None


def _compressed_nvfp4(method: Any, layer: Any) -> Source:
    # Its global scales divide.
    names = *_COMPRESSED[:2], "weight_global_scale"

    return _nvfp4(method, layer, names, lambda *given: 1 / _by_row(*given))


def _modelopt(method: Any, layer: Any) -> Source | None:
    weight, inputs = method.spec.weight, method.spec.activation

    if weight == keys.kNvfp4Static:
        return _modelopt_nvfp4(method, layer)

    if weight == keys.kFp8Static128BlockSym:
        # The grid of scales is stored as `[rows, 1, columns, 1]`.
        return _fp8((128, 128))._replace(derive=lambda scales, *_: scales[:, 0, :, 0])

    # vLLM 0.35 calls a channel a token.
    if weight in (keys.kFp8StaticTensorSym, keys.kFp8StaticChannelSym, keys.kFp8StaticTokenSym):
        return _fp8(None, inputs is not None, inputs == keys.kFp8StaticTensorSym)

    return None


def _mxfp4(names: tuple[str, ...] = _PLAIN) -> Source:
    return Source("MXFP4 {} beyond gpt-oss", FORMATS["mxfp4"].default, names)


def _mxfp4_as_vllm_casts(method: Any, names: tuple[str, ...] = _PLAIN) -> Source:
    """On Hopper, Humming casts in groups of 128 for a model that expects MXFP8, as DeepSeek-V4."""
    expected = method.activation_key in (keys.kMxfp8Dynamic, keys.kFp8Dynamic128Sym)

    if expected and method.mxfp4_backend.name == "HUMMING":
        return with_inputs(_mxfp4(names), keys.kFp8Dynamic128Sym)

    return _mxfp4(names)


def _mxfp4_with_cast(source: Source) -> Source:
    return source._replace(obstacles=_strict(True))


def _gpt_oss(*_: Any) -> Source:
    return _mxfp4()._replace(kind="MXFP4 {}", multiple=32, experts_class="GptOssRoutedExperts")


def _int4(bits: int, group: int, names: tuple[str, ...], **fields: Any) -> Source:
    spec = QuantSpec("int4", (1, group), **fields)
    obstacles = {f"the codes have {bits} bits": bits != 4}

    return Source("INT4 {}", spec, names[: 2 + spec.zero_points], obstacles)


def _compressed_int4(method: Any, _: Any) -> Source:
    act_order = getattr(getattr(method, "weight_quant", None), "actorder", None) == "group"
    fields = {"zero_points": not method.symmetric, "act_order": act_order}

    return _int4(method.num_bits, method.group_size, _COMPRESSED, **fields)


def _int4_with_fp8_inputs(method: Any, _: Any) -> Source:
    # vLLM takes only symmetric codes of 4 bits here.
    return _int4(4, method.group_size, _COMPRESSED, input_quant="fp8_per_token")


def _gptq(method: Any, _: Any) -> Source:
    # vLLM refuses asymmetric weights and act-order here.
    form = method.quant_config

    return _int4(form.weight_bits, form.group_size, _AUTO, layout="gptq")


def _awq(method: Any, _: Any) -> Source:
    form = method.quant_config

    return _int4(
        form.weight_bits, form.group_size, _AUTO, layout="awq", zero_points=form.zero_point
    )


def _moe_wna16(method: Any, layer: Any) -> Source:
    """For shapes that Marlin refuses, vLLM turns GPTQ and AWQ into compressed-tensors' bytes.

    It halves the groups until they divide a rank's sizes.
    """
    form, moe = method.quant_config, layer.moe_config
    group = math.gcd(form.group_size, moe.hidden_dim, moe.intermediate_size_per_partition)
    fields = {"zero_points": form.has_zp, "act_order": form.full_config.get("desc_act", False)}

    return _int4(form.weight_bits, group, _AUTO, **fields)._replace(word_axes=(-1, None, -2))


_PARSERS: dict[str, Callable[[Any, Any], Source | None]] = {
    "Fp8LinearMethod": _native_fp8,
    "Fp8MoEMethod": _native_fp8,
    "CompressedTensorsW8A8Fp8": lambda m, _: _fp8(
        m.weight_block_size, static=m.is_static_input_scheme
    ),
    "CompressedTensorsW8A8Fp8MoEMethod": lambda m, _: _fp8(
        m.weight_block_size, static=m.static_input_scales
    ),
    "CompressedTensorsW8A16Fp8": lambda m, _: _fp8(m.weight_block_size, cast=False),
    **{
        f"Fp8{scales}Online{layers}Method": _online_fp8
        for scales in ("PerTensor", "PerBlock", "Ptpc")
        for layers in ("Linear", "MoE")
    },
    "ModelOptLinearMethod": _modelopt,
    "ModelOptFp8MoEMethod": lambda *_: _fp8(None, static=True),
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "CompressedTensorsW4A4Fp4": _compressed_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _compressed_nvfp4,
    "GptOssMxfp4MoEMethod": _gpt_oss,
    "Mxfp4MoEMethod": lambda m, _: _mxfp4_as_vllm_casts(m),
    "MarlinMxfp4MoEMethod": lambda m, _: _mxfp4_as_vllm_casts(m),
    "PackedMxfp4MoEMethod": lambda *_: _mxfp4(_COMPRESSED[:2]),
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda *_: _mxfp4_with_cast(_mxfp4(_COMPRESSED[:2])),
    "CompressedTensorsW4A8Mxfp4MoEMethod": lambda m, _: _mxfp4_with_cast(
        _mxfp4_as_vllm_casts(m, _COMPRESSED[:2])
    ),
    "CompressedTensorsWNA16": _compressed_int4,
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "CompressedTensorsW4A8Fp8": _int4_with_fp8_inputs,
    "CompressedTensorsW4A8Fp8MoEMethod": _int4_with_fp8_inputs,
    "AutoGPTQLinearMethod": _gptq,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQLinearMethod": _awq,
    "AutoAWQMarlinLinearMethod": _awq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _moe_wna16,
}
