"""Describes INT4 layers as compressed-tensors does. `ours` has the quantized modules by name."""

import re
from typing import Any

from ntops_quant.integrations.transformers import keys, layers


def is_uniform(ours: dict[str, Any]) -> bool:
    """Say whether one scheme describes every INT4 weight."""
    weights = _weights(ours)
    kinds = {weight.zeros is None for weight in weights}

    return not weights or (_group_size(weights) is not None and len(kinds) == 1)


def settings(model: Any, ours: dict[str, Any], plain: list[str]) -> dict[str, Any]:
    weights, head = _weights(ours), model.get_output_embeddings()
    size = _group_size(weights)
    scheme = {"num_bits": 4, "type": "int", "symmetric": weights[0].zeros is None, "dynamic": False}
    scheme |= {"strategy": "channel"} if size == -1 else {"strategy": "group", "group_size": size}

    # To vLLM, the head is no `Linear`, and it asks for a layer's experts by their projections.
    targets = ["Linear", *keys.saved_names(model, [n for n, m in ours.items() if m is head])]
    ignore = [rf"re:{re.escape(n)}(\..*)?$" if n.endswith(".experts") else n for n in plain]

    return dict(
        format="pack-quantized",
        quantization_status="compressed",
        config_groups={"group_0": {"targets": targets, "weights": scheme}},
        ignore=ignore,
    )


def _weights(ours: dict[str, Any]) -> list[Any]:
    return [weight for m in ours.values() if isinstance(m, layers.INT4) for weight in m.children()]


def _group_size(weights: list[Any]) -> int | None:
    """Return the one size that describes all of these weights, with -1 for whole rows."""
    sizes = {weight.group_size for weight in weights}

    if len(sizes) == 1 and sizes <= {32, 64, 128}:
        return sizes.pop()

    if all(weight.group_size == weight.shape[-1] for weight in weights):
        return -1

    return sizes.pop() if len(sizes) == 1 else None


def warning(ours: dict[str, Any]) -> str | None:
    weights = _weights(ours)
    size, stacked = _group_size(weights), any(len(weight.shape) == 3 for weight in weights)

    if size not in (32, 64, 128, -1):
        return f"vLLM may refuse this checkpoint: its kernels take no groups of {size}."

    if stacked and (size == -1 or weights[0].zeros is not None):
        return "vLLM may refuse this checkpoint: its experts have zero points or a scale a row."

    return None
