"""Loads quantized experts as one linear layer each, and runs them so if no grouped kernel fits."""

from typing import Any

import torch
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

from ntops_quant.integrations.transformers import keys


def loop(model: Any, routes: dict[str, keys.Route], quantized: set[str]) -> list[str]:
    """Keep quantized experts apart where transformers would stack them, and name those modules."""
    stacked = {name: route for name, route in routes.items() if _stacks(route.converter)}
    wanted = {stacked[name].target.rpartition(".")[0] for name in quantized & stacked.keys()}
    parts: dict[str, dict[str, dict[int, str]]] = {}

    for name, route in stacked.items():
        module, _, parameter = route.target.rpartition(".")
        place = route.converter.source_patterns.index(route.pattern)
        parts.setdefault(module, {}).setdefault(parameter, {})[place] = name.split(".")[-2]

    names = [n for n in sorted(wanted) if len(parts[n]) == 2 and fits(model.get_submodule(n))]

    for name in names:
        outer, (inner,) = parts[name].pop("down_proj")[0], parts[name].values()
        looped = LoopedExperts(model.get_submodule(name), [inner[i] for i in sorted(inner)], outer)
        model.set_submodule(name, looped)

    return names


def check_placed(model: Any, tensors: dict[str, torch.Tensor], placed: set[str]) -> None:
    """Refuse experts' codes for which the model has no place: its own would stay random."""
    modules = dict(model.named_modules())

    for key, tensor in tensors.items():
        name, dot, _ = key.partition(".experts.")
        coded = key.endswith(("_packed", ".qweight")) or tensor.dtype == torch.float8_e4m3fn

        if coded and key not in placed and dot and f"{name}.experts" in modules:
            kind = type(modules[f"{name}.experts"]).__name__

            raise ValueError(f"`{key}` holds codes in a layout that `{kind}` does not load.")


def stored_parts(model: Any) -> dict[str, list[str]]:
    """Map stacked experts to the names of their gate, up and down projections in checkpoints."""
    converters = [c for c in get_model_conversion_mapping(model) if _stacks(c)]
    offered = [
        (c, p.replace("\\", "").split(".")[-2]) for c in converters for p in c.source_patterns
    ]
    found = {}

    for name, module in model.named_modules():
        if hasattr(module, "gate_up_proj"):
            targets = [(c.rename_source_key(f"{name}.0.{p}.weight")[0], p) for c, p in offered]
            ends = f"{name}.gate_up_proj", f"{name}.down_proj"
            parts = list(dict.fromkeys(p for end in ends for target, p in targets if target == end))

            if len(parts) == 3:
                found[name] = parts

    return found


def _stacks(converter: Any) -> bool:
    steps = [(type(op), getattr(op, "dim", None)) for op in getattr(converter, "operations", ())]
    stack, join = (core.MergeModulelist, 0), (core.Concatenate, 1)

    return steps in ([stack], [stack, join]) and "_proj" in converter.target_patterns[0]


def fits(module: Any, ends: tuple[str, ...] = ("",)) -> bool:
    """Say whether a module has transformers' experts interface, in its plainest form.

    Args:
        ends: What follows a weight's name in the names of its parameters.
    """
    unusual = ("has_bias", "is_transposed", "has_post_expert_norm")
    names = {name for name, _ in module.named_parameters()}
    inner = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"

    return (
        getattr(module, "is_concatenated", False)
        and not any(getattr(module, flag, False) for flag in unusual)
        and names == {weight + end for weight in (inner, "down_proj") for end in ends}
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
        vars(self)["shell"] = fused  # As a submodule, it would be counted among the experts.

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
