"""Packed 4-bit weights as parameters of a vLLM layer, where reloading and offloading find them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.offloader import get_offloader
from vllm.model_executor.utils import replace_parameter

import ntops_quant
from ntops_quant import Int4Weight, Mxfp4Weight
from ntops_quant.formats.mxfp4.spread import MAX_SPREAD


class _Packed:
    """One matrix or projection. It holds no tensor, since vLLM may swap them between two calls."""

    _class: Any

    def __init__(self, names: Sequence[str]) -> None:
        # vLLM picks what to offload, and where to reload in place, by the checkpoint's names.
        self.names = tuple(names)
        self.numbers: list[int] = []

    def pack(self, layer: torch.nn.Module) -> None:
        """Replace the checkpoint's tensors, after the first load and after each later one."""
        if not self.numbers:
            # Torch marks a hook with an attribute, which a bound method cannot take.
            layer.register_state_dict_post_hook(functools.partial(self._unpack_state))

        tensors, self.numbers = self._pack(layer)

        for name, tensor in zip(self.names, tensors, strict=True):
            replace_parameter(layer, name, tensor)

            # Without this mark, vLLM moves an offloaded parameter back to the host.
            vars(getattr(layer, name)).pop("_vllm_is_uva_offloaded", None)

    def weight(self, layer: torch.nn.Module) -> Any:
        return self._class.from_tensors([getattr(layer, n).data for n in self.names], self.numbers)

    def _pack(self, layer: torch.nn.Module) -> tuple[list[torch.Tensor], list[int]]:
        raise NotImplementedError

    def _unpack(self, weight: Any) -> Sequence[torch.Tensor]:
        raise NotImplementedError

    def _unpack_state(
        self, layer: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any
    ) -> None:
        """vLLM loads a sharded state into a layer that is not yet packed."""
        # Without unified addressing, the offloader runs the layer on a copy of its `state_dict`.
        if not getattr(get_offloader(), "uva_offloading", True):
            return

        # During a reload they are the checkpoint's already. The GPU has no room for all the copies.
        if state[prefix + self.names[1]].dtype == torch.int32:
            for name, tensor in zip(self.names, self._unpack(self.weight(layer)), strict=False):
                state[prefix + name] = tensor.contiguous().cpu()

        state.pop(f"{prefix}{self.names[0]}_tops", None)


class Mxfp4(_Packed):
    _class = Mxfp4Weight

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        super().__init__((name, f"{name}_scale", f"{name}_tops"))
        self._limit = MAX_SPREAD[dtype]

    def _pack(self, layer: torch.nn.Module) -> tuple[list[torch.Tensor], list[int]]:
        blocks, scales = (getattr(layer, name).data for name in self.names[:2])
        tensors, (spread, *shape) = ntops_quant.pack_mxfp4_weight(blocks, scales).as_tensors()
        before = self.numbers[0] if self.numbers else spread

        if before <= self._limit < spread:
            raise RuntimeError(
                f"The scales in a row of the reloaded `{self.names[0]}` must lie within"
                f" 2^{self._limit} of each other, as the captured graphs assume; got 2^{spread}."
                " Restart the engine with these weights."
            )

        return tensors, [max(before, spread), *shape]

    def _unpack(self, weight: Mxfp4Weight) -> Sequence[torch.Tensor]:
        return ntops_quant.unpack_mxfp4_weight(weight)


class Int4(_Packed):
    """The parameters are the codes, the scales and any zero points, each `flipped` or not."""

    _class = Int4Weight
    _WORD_AXES = -1, -1, -2  # Where vLLM may hold bytes in place of words.

    def __init__(self, names: Sequence[str], layout: str, flipped: Sequence[bool]) -> None:
        super().__init__(names)
        self._layout, self._flipped = layout, flipped

    def _pack(self, layer: torch.nn.Module) -> tuple[list[torch.Tensor], list[int]]:
        stored = [getattr(layer, name).data for name in self.names]
        self._dtypes = [tensor.dtype for tensor in stored]
        dtypes = torch.int32, self._dtypes[1], torch.int32
        tensors = map(_converted, stored, self._flipped, dtypes, self._WORD_AXES)

        return ntops_quant.pack_int4_weight(*tensors, layout=self._layout).as_tensors()

    def _unpack(self, weight: Int4Weight) -> Sequence[torch.Tensor]:
        tensors: Any = ntops_quant.unpack_int4_weight(weight, layout=self._layout)

        return list(map(_converted, tensors, self._flipped, self._dtypes, self._WORD_AXES))


def int4_obstacles(group_size: int, act_order: bool) -> dict[str, object]:
    return {
        "the checkpoint has act-order (`desc_act`, or `actorder: group`)": act_order,
        f"the groups have {group_size} columns": group_size not in (-1, 32, 64, 128, 256),
    }


def _converted(tensor: torch.Tensor, flipped: bool, dtype: torch.dtype, axis: int) -> torch.Tensor:
    if tensor.dtype != dtype:
        rows = tensor.movedim(axis, -1)
        tensor = rows.flatten().view(dtype).view(*rows.shape[:-1], -1).movedim(-1, axis)

    return tensor.mT if flipped else tensor
