"""Packed MXFP4 weights as parameters of a vLLM layer, where reloading and offloading find them."""

from typing import Any

import torch
from vllm.model_executor.offloader import get_offloader
from vllm.model_executor.utils import replace_parameter

import ntops_quant
from ntops_quant import Mxfp4Weight
from ntops_quant.torch.mxfp4_spread import MAX_SPREAD


class Packed:
    """One projection. It holds no tensor, since vLLM may swap the layer's between two calls."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        # vLLM picks what to offload, and where to reload in place, by the checkpoint's names.
        self._names = name, f"{name}_scale", f"{name}_tops"
        self._limit = MAX_SPREAD[dtype]
        self._numbers: list[int] = []

    def pack(self, layer: torch.nn.Module) -> None:
        """Replace the checkpoint's tensors, after the first load and after each later one."""
        blocks, scales = (getattr(layer, name).data for name in self._names[:2])
        tensors, (spread, *shape) = ntops_quant.pack_mxfp4_weight(blocks, scales).as_tensors()
        before = self._numbers[0] if self._numbers else spread

        if before <= self._limit < spread:
            raise RuntimeError(
                f"The scales in a row of the reloaded `{self._names[0]}` must lie within"
                f" 2^{self._limit} of each other, as the captured graphs assume; got 2^{spread}."
                " Restart the engine with these weights."
            )

        self._numbers = [max(before, spread), *shape]

        for name, tensor in zip(self._names, tensors, strict=True):
            replace_parameter(layer, name, tensor)

            # Without this mark, vLLM moves an offloaded parameter back to the host.
            vars(getattr(layer, name)).pop("_vllm_is_uva_offloaded", None)

    def weight(self, layer: torch.nn.Module) -> Mxfp4Weight:
        tensors = [getattr(layer, name).data for name in self._names]

        return Mxfp4Weight.from_tensors(tensors, self._numbers)

    def unpack_state(
        self, layer: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any
    ) -> None:
        """A `state_dict` hook. vLLM loads a sharded state into a layer that is not yet packed."""
        # Without unified addressing, the offloader runs the layer on a copy of its `state_dict`.
        if not getattr(get_offloader(), "uva_offloading", True):
            return

        blocks, scales, tops = (prefix + name for name in self._names)
        state.pop(tops, None)

        # During a reload they are the checkpoint's already. The GPU has no room for all the copies.
        if state[blocks].dtype != torch.uint8:
            unpacked = ntops_quant.unpack_mxfp4_weight(self.weight(layer))
            state[blocks], state[scales] = (tensor.cpu() for tensor in unpacked)
