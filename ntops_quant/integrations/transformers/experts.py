"""Runs quantized experts for which no grouped kernel exists, as one linear layer each."""

from typing import Any

import torch
from transformers import core_model_loading as core

from ntops_quant.integrations.transformers import keys


def loop(model: Any, routes: dict[str, keys.Route], quantized: set[str]) -> list[Any]:
    """Keep quantized experts apart where transformers would stack them.

    A converter serves every layer, so either all of its experts are looped over, or none.

    Returns:
        The converters that must no longer run.
    """
    stacked = {name: route for name, route in routes.items() if _stacks(route)}
    converters = list({route.converter for route in stacked.values()})
    parts: dict[str, dict[str, dict[int, str]]] = {}

    for name, route in stacked.items():
        module, _, parameter = route.target.rpartition(".")
        place = route.converter.source_patterns.index(route.pattern)
        parts.setdefault(module, {}).setdefault(parameter, {})[place] = name.split(".")[-2]

    fused = {name: model.get_submodule(name) for name in parts}
    whole = all(len(some) == 2 and _fits(fused[name]) for name, some in parts.items())
    others = any(r.converter in converters for name, r in routes.items() if name not in stacked)

    if others or not (whole and quantized & stacked.keys()):
        return []

    for name, some in parts.items():
        outer, (inner,) = some.pop("down_proj")[0], some.values()
        model.set_submodule(
            name, LoopedExperts(fused[name], [inner[i] for i in sorted(inner)], outer)
        )

    return converters


def _stacks(route: keys.Route) -> bool:
    steps = [
        (type(op), getattr(op, "dim", None)) for op in getattr(route.converter, "operations", ())
    ]
    stack, join = (core.MergeModulelist, 0), (core.Concatenate, 1)

    return steps in ([stack], [stack, join]) and route.target.endswith("_proj")


def _fits(module: Any) -> bool:
    """Say whether a module has transformers' experts interface, in its plainest form."""
    unusual = ("has_bias", "is_transposed", "has_post_expert_norm")
    names = {name for name, _ in module.named_parameters()}

    return (
        getattr(module, "is_concatenated", False)
        and not any(getattr(module, flag, False) for flag in unusual)
        and names == {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
    )


class LoopedExperts(torch.nn.ModuleList):
    """Has each expert's projections under the checkpoint's names, such as `3.gate_proj`.

    The forward pass waits for the device to learn the routes, so no CUDA graph can hold it.

    Args:
        fused: The module to replace. It lends its activation, and loses its weights.
        inner, outer: The names of the projections in front of the activation, and behind it.
    """

    def __init__(self, fused: Any, inner: list[str], outer: str) -> None:
        count, hidden, width = fused.down_proj.shape
        like = {"bias": False, "device": "meta", "dtype": fused.down_proj.dtype}
        rows = (2 if fused.has_gate else 1) * width // len(inner)
        sizes = dict.fromkeys(inner, (hidden, rows)) | {outer: (width, hidden)}
        super().__init__(
            torch.nn.ModuleDict({n: torch.nn.Linear(*size, **like) for n, size in sizes.items()})
            for _ in range(count)
        )
        self.inner, self.outer = inner, outer
        self.activate = fused._apply_gate if fused.has_gate else fused.act_fn
        fused._parameters.clear()

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)

        for index in top_k_index.unique().tolist():
            # An index past the last expert marks a route that is not taken.
            if (expert := self._modules.get(str(index))) is not None:
                tokens, slots = torch.where(top_k_index == index)
                x = hidden_states[tokens]
                x = torch.cat([expert.get_submodule(name)(x) for name in self.inner], -1)
                y = expert.get_submodule(self.outer)(self.activate(x))
                total.index_add_(0, tokens, y.float() * top_k_weights[tokens, slots, None].float())

        return total.to(hidden_states.dtype)
