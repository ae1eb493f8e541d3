"""Keeps a packed copy of MXFP4 weights that come in Torch's layout, until they change or die."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

import ntops_quant
from ntops_quant import Mxfp4Weight

# For each tensor that holds weights, the packed form of each view of it, and what that came from.
_PACKED = WeakIdKeyDictionary()


@torch.compiler.disable
def packed(blocks: torch.Tensor, scales: torch.Tensor) -> Mxfp4Weight:
    if blocks.is_inference() or scales.is_inference():
        return _pack(blocks, scales)

    views = _PACKED.setdefault(_base(blocks), {})
    place, source = _place(blocks), (_state(blocks), _state(scales))

    if views.get(place, (None,))[0] != source:
        views[place] = source, _pack(blocks, scales)

    return views[place][1]


def _base(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor whose writes `_version` counts. Each `.data` starts a count of its own."""
    return tensor if tensor._base is None else tensor._base


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _state(tensor: torch.Tensor) -> tuple[Any, ...]:
    # An assignment to `.data` changes the storage, and neither the base nor the count.
    owners = WeakIdRef(_base(tensor)), WeakIdRef(tensor.untyped_storage())

    return *owners, tensor._version, _place(tensor)


def _pack(blocks: torch.Tensor, scales: torch.Tensor) -> Mxfp4Weight:
    if blocks.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "`mat_b` cannot be packed while a CUDA graph is captured. Call once before with the"
            " same tensors, made outside inference mode, or pass an `Mxfp4Weight`."
        )

    views = (t.view(torch.uint8).mT[(None,) * (3 - t.ndim)] for t in (blocks, scales))

    return ntops_quant.pack_mxfp4_weight(*views)
