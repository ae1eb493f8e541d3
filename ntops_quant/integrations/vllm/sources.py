"""What each of vLLM's quantization methods holds, as a `QuantSpec` and the names of parameters.

vLLM parses the checkpoint's configuration, with all that it says of single layers, and picks a
method. We read that choice, so that both always agree on what a layer is.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from ntops_quant.formats.spec import QuantSpec

_PLAIN = "weight", "weight_scale"
_COMPRESSED = "weight_packed", "weight_scale", "weight_zero_point"
_AUTO = "qweight", "scales", "qzeros"


class Source(NamedTuple):
    kind: str  # For the log, with a place for "experts" or "linear layers".
    spec: QuantSpec
    names: tuple[str, ...]  # In the order of `Format.pack`. Experts' follow `w13_` and `w2_`.
    obstacles: Mapping[str, object] = {}
    # Makes the last tensor for `Format.pack` from that parameter, if they differ.
    derive: Callable[[torch.Tensor], torch.Tensor] | None = None
    word_axes: tuple[int | None, ...] = ()  # Along which a parameter has bytes for int32 words.
    multiple: int = 1  # The model's loader pads a rank's intermediate size to it.
    experts_class: str = "RoutedExperts"


def of(method: Any, layer: Any) -> Source | None:
    """Return None for a method that we do not know, such as another plugin's."""
    chosen = holder(method, layer)
    parse = _PARSERS.get(type(chosen).__name__)

    return parse(chosen, layer) if parse and type(chosen).__module__.startswith("vllm.") else None


def holder(method: Any, layer: Any) -> Any:
    """compressed-tensors has one method for all linear layers, and a scheme for each format."""
    return layer.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method


def _fp8(block: Any, names: tuple[str, ...] = _PLAIN) -> Source:
    block, pow2 = tuple(block), is_deep_gemm_e8m0_used()
    spec = QuantSpec("fp8", block, input_quant="fp8_per_group", pow2_scale=pow2)
    obstacles = {
        f"their blocks are {block}": not {*block} <= {32, 64, 128},
        "the codes are fnuz": current_platform.is_fp8_fnuz(),
    }

    return Source("block-FP8 {}", spec, names, obstacles)


def _native_fp8(method: Any, _: Any) -> Source | None:
    # vLLM repeats the scales onto smaller blocks where a rank's experts cut through one.
    block = getattr(method, "moe_block_shape", method.weight_block_size)

    return block and _fp8(block, ("weight", "weight_scale_inv"))


def _compressed_fp8(method: Any, _: Any) -> Source | None:
    return method.weight_block_size and _fp8(method.weight_block_size)


def _modelopt(method: Any, _: Any) -> Source | None:
    if tuple(method.spec.weight.scale.group_shape) != (128, 128):
        return None

    # The grid of scales is stored as `[rows, 1, columns, 1]`.
    return _fp8((128, 128))._replace(derive=lambda scales: scales[:, 0, :, 0])


def _mxfp4(names: tuple[str, ...] = _PLAIN) -> Source:
    return Source("MXFP4 {} beyond gpt-oss", QuantSpec("mxfp4", (1, 32)), names)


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


def _gptq(method: Any, _: Any) -> Source:
    # vLLM refuses asymmetric weights and act-order here.
    return _int4(
        method.quant_config.weight_bits, method.quant_config.group_size, _AUTO, layout="gptq"
    )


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
    "CompressedTensorsW8A8Fp8": _compressed_fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "ModelOptLinearMethod": _modelopt,
    "GptOssMxfp4MoEMethod": _gpt_oss,
    "Mxfp4MoEMethod": lambda *_: _mxfp4(),
    "MarlinMxfp4MoEMethod": lambda *_: _mxfp4(),
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda *_: _mxfp4(_COMPRESSED[:2]),
    "CompressedTensorsWNA16": _compressed_int4,
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "AutoGPTQLinearMethod": _gptq,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQLinearMethod": _awq,
    "AutoAWQMarlinLinearMethod": _awq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _moe_wna16,
}
