"""Keeps a packed copy of MXFP4 weights that come in Torch's layout, since packing is slow.

No counter sees every write to a tensor, so each call compares the bytes with those that were
packed. That reads them once, where packing them takes dozens of passes.
"""

from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

import ntops_quant
from ntops_quant import Mxfp4Weight, runtime


class _Copy(NamedTuple):
    source: list[torch.Tensor]
    weight: Mxfp4Weight


# For each storage that holds codes, the latest copy of each view, and those that graphs read.
_LATEST, _CAPTURED = WeakIdKeyDictionary(), WeakIdKeyDictionary()


@torch.compiler.disable
def packed(blocks: torch.Tensor, scales: torch.Tensor) -> Mxfp4Weight:
    given = [t.view(torch.uint8).mT[(None,) * (3 - t.ndim)] for t in (blocks, scales)]
    storage = blocks.untyped_storage()
    place = blocks.storage_offset(), blocks.shape, blocks.stride()
    views = _LATEST.setdefault(storage, {})
    copy = views.get(place)

    if runtime.is_captured(blocks):
        if copy is None:
            raise RuntimeError(
                "`mat_b` cannot be packed while a CUDA graph is captured. Call once before with"
                " the same tensors, or pass an `Mxfp4Weight`."
            )

        # A graph cannot pack again, so a replay after a write fails.
        for now, before in zip(given, copy.source, strict=True):
            message = "`mat_b` or `scale_b` has changed since the capture; pass an `Mxfp4Weight`."
            torch._assert_async((now == before).all(), message)

        _CAPTURED.setdefault(storage, []).append(copy)
    elif copy is None or blocks.is_meta or not all(map(torch.equal, given, copy.source)):
        # The copy may outlive inference mode.
        with torch.inference_mode(False):
            copy = _Copy([t.clone() for t in given], ntops_quant.pack_mxfp4_weight(*given))

        views[place] = copy

    return copy.weight
