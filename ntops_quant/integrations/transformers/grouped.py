"""Runs a layer's quantized experts on a grouped kernel, and stores them apart as checkpoints do."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ntops_quant.formats.registry import FORMATS


class GroupedExperts(torch.nn.Module):
    """Holds a `QuantizedExperts`. Its `state_dict` has keys such as `3.gate_proj.weight`.

    Args:
        parts: The checkpoint's names for the gate, up and down projections.
    """

    def __init__(self, layer: Any, parts: Sequence[str]) -> None:
        super().__init__()
        self.layer, self.parts = layer, tuple(parts)
        self.register_state_dict_post_hook(_split)
        self.register_load_state_dict_pre_hook(_join)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return self.layer(hidden_states, top_k_index, top_k_weights)


def stack(matrices: Sequence[torch.Tensor], count: int) -> torch.Tensor:
    """Join the rows of `count` experts' matrices. Torch cannot join every FP8 dtype, but bytes."""
    joined = torch.cat([matrix.contiguous().flatten().view(torch.uint8) for matrix in matrices])

    return joined.view(matrices[0].dtype).view(count, -1, *matrices[0].shape[1:])


def _places(module: GroupedExperts, prefix: str) -> Iterator[tuple[str, list[str]]]:
    """Pair each stacked tensor's key with the keys of its matrices, in the order of its rows."""
    layer, (*inner, outer) = module.layer, module.parts

    for name, parts in zip(layer._modules, (inner, [outer]), strict=True):
        names = [f"{prefix}{e}.{p}.weight" for e in range(layer.down_proj.shape[0]) for p in parts]

        for end in (*FORMATS[layer.spec.format].suffixes.values(), "_shape"):
            yield f"{prefix}layer.{name}{end}", [name + end for name in names]


def _split(module: GroupedExperts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key, keys in _places(module, prefix):
        if (stacked := state.pop(key, None)) is None:
            continue

        if key.endswith("_shape"):
            count, rows, columns = stacked.tolist()
            parts = len(keys) // count
            stacked = torch.tensor([rows // parts, columns]).repeat(count, parts)
        elif len(stacked) * stacked.shape[1] < len(keys):  # The gate and up rows share a scale.
            stacked = stacked.repeat_interleave(2, 1)

        state.update(zip(keys, stacked.flatten(0, 1).chunk(len(keys)), strict=True))


def _join(module: GroupedExperts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key, keys in _places(module, prefix):
        # What is incomplete or of mixed dtypes stays, and Torch reports it as unexpected.
        if all(k in state and state[k].dtype == state[keys[0]].dtype for k in keys):
            state[key] = stack([state.pop(k) for k in keys], module.layer.down_proj.shape[0])
