"""INT4 experts from compressed-tensors, GPTQ and AWQ checkpoints."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

import ntops_quant
from ntops_quant.integrations.vllm import packed, routed

_COMPRESSED = "weight_packed", "weight_scale", "weight_zero_point"
_AUTO = "qweight", "scales", "qzeros"


class _Source(NamedTuple):
    """How one of vLLM's methods holds a checkpoint."""

    bits: int
    group_size: int
    has_zeros: bool
    act_order: bool
    layout: str = "compressed-tensors"
    names: tuple[str, ...] = _AUTO


def _compressed_tensors(method: Any) -> _Source:
    form = method.weight_quant
    act_order = form.actorder is not None and form.actorder == "group"

    return _Source(
        form.num_bits, form.group_size or -1, not form.symmetric, act_order, names=_COMPRESSED
    )


def _gptq(method: Any) -> _Source:
    # vLLM refuses asymmetric weights here.
    form = method.quant_config

    return _Source(form.weight_bits, form.group_size, False, form.desc_act, "gptq")


def _awq(method: Any) -> _Source:
    form = method.quant_config

    return _Source(form.weight_bits, form.group_size, form.zero_point, False, "awq")


def _converted(method: Any) -> _Source:
    """For shapes that Marlin refuses, vLLM turns GPTQ and AWQ into compressed-tensors' bytes."""
    form = method.quant_config
    act_order = form.full_config.get("desc_act", False)

    return _Source(form.weight_bits, form.group_size, form.has_zp, act_order)


_SOURCES = {
    "CompressedTensorsWNA16MoEMethod": _compressed_tensors,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_tensors,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _converted,
}


def install() -> None:
    routed.take_over(Experts, *_SOURCES)


class Experts(routed.Method):
    kind, operator = "INT4 experts", "int4_moe"
    _packed: tuple[packed.Int4, ...] = ()

    @classmethod
    def obstacles(cls, stock: Any, layer: Any) -> dict[str, object] | None:
        if (source := _SOURCES[type(stock).__name__](stock)).bits != 4:
            return None

        inner = layer.moe_config.intermediate_size_per_partition

        return packed.int4_obstacles(source.group_size, source.act_order) | {
            f"a rank's {inner} rows are no multiple of 16": inner % 16
        }

    def prepare(self, layer: Any) -> Hashable:
        # vLLM 0.35 loads a GPTQ checkpoint's biases even if the model declares none.
        if any(
            getattr(layer, name).any() for name in ("w13_bias", "w2_bias") if hasattr(layer, name)
        ):
            raise ValueError(
                f"The INT4 experts of `{layer.layer_name}` must have no bias; the checkpoint has"
                " one. Leave int4_moe out of NTOPS_QUANT_VLLM."
            )

        source = _SOURCES[type(self).__name__](self)
        self._packed = self._packed or tuple(_packed(layer, p, source) for p in ("w13", "w2"))

        for projection in self._packed:
            projection.pack(layer)

        return *self._packed[1].numbers, source.has_zeros

    def run(self, layer: Any, *routes: Any, **options: Any) -> torch.Tensor:
        weights = (projection.weight(layer) for projection in self._packed)

        return ntops_quant.int4_moe(*routes, *weights, batch_invariant=self._invariant, **options)


def _packed(layer: Any, projection: str, source: _Source) -> packed.Int4:
    names = [f"{projection}_{name}" for name in source.names[: 2 + source.has_zeros]]

    # vLLM 0.26 transposes compressed-tensors' matrices. GPTQ's and AWQ's are stored that way.
    flipped = source.names == _COMPRESSED and getattr(layer, names[0]).is_transposed

    return packed.Int4(names, source.layout, [flipped] * len(names))
