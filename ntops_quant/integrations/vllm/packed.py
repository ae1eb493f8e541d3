"""Packed weights as parameters of a vLLM layer, where reloading and offloading find them."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from ntops_quant.formats.registry import FORMATS
from ntops_quant.formats.weight import PackedWeight
from ntops_quant.integrations.vllm.sources import Source

_KEPT = "_ntops_quant_weight"


class Packed:
    """One matrix or projection. It holds no tensor, since vLLM may swap them between two calls."""

    def __init__(self, source: Source, prefix: str, dtype: torch.dtype) -> None:
        self._source, self._format = source, FORMATS[source.spec.format]
        self._dtypes = dtype, *[torch.float8_e5m2] * bool(source.spec.input_quant)  # Decoded to.
        self._stored = [prefix + name for name in source.names]

        # vLLM offloads and reloads by the checkpoint's names, so the packed tensors take those.
        self._replaced = self._stored[: -1 if source.derive else None]
        self.names: list[str] = []
        self.numbers: list[int] = []
        self.shape: tuple[int, ...] = ()

    def pack(self, layer: torch.nn.Module) -> None:
        """Replace the checkpoint's tensors, after the first load and after each later one."""
        stored = [getattr(layer, name).data for name in self._stored]
        given = self._viewed(stored, torch.int32)

        if self._source.derive:
            given[-1] = self._source.derive(given[-1], given[0], layer).contiguous()

        tensors = self._accept(self._format.pack(self._source.spec, *given))
        others = (f"{self._stored[0]}_part{i}" for i in range(len(self._replaced), len(tensors)))
        self.names = [*self._replaced, *others]

        for name, tensor, before in itertools.zip_longest(self.names, tensors, stored):
            if tensor is not before:
                replace_parameter(layer, name, tensor)

                # Without this mark, vLLM moves an offloaded parameter back to the host.
                vars(getattr(layer, name)).pop("_vllm_is_uva_offloaded", None)

    def tensors(self, layer: torch.nn.Module) -> list[torch.Tensor]:
        return [getattr(layer, name) for name in self.names]

    def check(self, layer: torch.nn.Module) -> None:
        """Check packed tensors that were copied in. If they are refused, they give NaN."""
        try:
            self._accept(self._format.pack(self._source.spec, *self._unpacked(layer)))
        except RuntimeError:
            self.tensors(layer)[-1].data.view(torch.uint8).fill_(255)
            raise

    def unpack_state(self, layer: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
        """A `state_dict` hook that gives the tensors of a layer that is not yet packed."""
        for name in self.names[len(self._replaced) :]:
            del state[prefix + name]

        tensors = self._viewed(self._unpacked(layer), torch.uint8)

        for name, tensor in zip(self._replaced, tensors, strict=False):
            # The GPU has no room for a copy of each layer.
            if tensor.data_ptr() != state[prefix + name].data_ptr():
                state[prefix + name] = tensor.contiguous().cpu()

    def forget(self, layer: torch.nn.Module) -> None:
        """Let go of the tensors of the last call, which may be an offloaded layer's copies."""
        vars(getattr(layer, self.names[0])).pop(_KEPT, None)

    def _accept(self, weight: PackedWeight) -> list[torch.Tensor]:
        """Return the tensors of `weight`, if the kernel that graphs have captured can read them."""
        for dtype in self._dtypes if self.numbers else ():
            weight.check_reload(self.names[0], self.numbers, dtype)

        tensors, numbers = weight.as_tensors()
        self.numbers, self.shape = list(map(max, numbers, self.numbers or numbers)), weight.shape

        return tensors

    def _unpacked(self, layer: torch.nn.Module) -> list[torch.Tensor]:
        tensors = [tensor.data.to(current_platform.device_type) for tensor in self.tensors(layer)]

        return self._format.unpack(
            self._source.spec, PackedWeight.from_tensors(tensors, self.numbers)
        )

    def _viewed(self, tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
        """Turn vLLM's bytes into words, or back."""
        viewed = list(tensors)

        for i, axis in enumerate(self._source.word_axes[: len(viewed)]):
            if axis is not None:
                rows = viewed[i].movedim(axis, -1)
                viewed[i] = rows.flatten().view(dtype).view(*rows.shape[:-1], -1).movedim(-1, axis)

        return viewed


def weight(tensors: list[torch.Tensor], numbers: list[int]) -> PackedWeight:
    """Building a weight costs as much as a launch, so it is kept with its first tensor."""
    key, kept = [*map(torch.Tensor.data_ptr, tensors), *numbers], vars(tensors[0]).get(_KEPT)

    if kept is None or kept[0] != key:
        built = PackedWeight.from_tensors([tensor.data for tensor in tensors], numbers)
        kept = vars(tensors[0])[_KEPT] = key, built

    return kept[1]
