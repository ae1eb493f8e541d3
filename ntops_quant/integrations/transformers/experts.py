"""What transformers' experts compute and how they are stored, and a loop for odd ones."""

import itertools
import math
from typing import Any

import torch
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

from ntops_quant.reference.generic import activate

UNKNOWN_ACTIVATION = "no grouped kernel has its activation"


def is_gpt_oss(module: torch.nn.Module) -> bool:
    """Its weights are transposed, have biases, and are stacked in checkpoints too."""
    return type(module).__name__ == "GptOssExperts"


def projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def fits(module: Any, ends: tuple[str, ...] = ("",)) -> bool:
    """Say whether a module has transformers' experts interface, in its plainest form.

    Args:
        ends: What follows a weight's name in the names of its parameters.
    """
    unusual = ("has_bias", "is_transposed", "has_post_expert_norm")
    names = {name for name, _ in module.named_parameters()}

    return (
        getattr(module, "is_concatenated", False)
        and not any(getattr(module, flag, False) for flag in unusual)
        and names == {weight + end for weight in projections(module) for end in ends}
    )


def activation(module: Any) -> dict[str, Any] | None:
    """Return the options with which `moe` computes the activation of transformers' experts.

    Each family has a method of its own for it, so that is tried on values of all sizes.
    """
    if is_gpt_oss(module):
        return {"activation": "swigluoai", "alpha": module.alpha, "limit": module.limit}

    sizes = torch.logspace(-2, 4, 49, dtype=torch.float64, device="cpu")
    h = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).view(-1, 2, 2).mT.flatten(1)
    want = (module._apply_gate if module.has_gate else module.act_fn)(h.clone()).double()
    numbers = {v for v in vars(module).values() if type(v) in (int, float) and 0 < v < math.inf}
    trials: list[dict[str, Any]] = [{"activation": "silu"}]
    trials += [{"activation": "clamped_silu", "limit": limit} for limit in numbers]

    for a, b in itertools.product(numbers, (*numbers, None)):
        trials.append({"activation": "situ", "gate_cap": a, "up_cap": b})
        trials.append({"activation": "swigluoai_halves", "alpha": a, "limit": b or math.inf})

    for trial in trials if module.has_gate else [{"activation": "relu2"}]:
        options: Any = {"limit": None, "gate_cap": 1.0, "up_cap": None} | trial

        if activate(h, options.pop("activation"), **options).allclose(want, 1e-5, 1e-7):
            return trial

    return None


def stacks(converter: Any) -> bool:
    """Say whether a converter stacks the matrices of experts that a checkpoint has apart."""
    steps = [(type(op), getattr(op, "dim", None)) for op in getattr(converter, "operations", ())]
    stack, join = (core.MergeModulelist, 0), (core.Concatenate, 1)

    return steps in ([stack], [stack, join]) and "_proj" in converter.target_patterns[0]


def part(pattern: str) -> str:
    """Return the projection that a source pattern of such a converter names."""
    return pattern.replace("\\", "").split(".")[-2]


def stored_parts(model: Any) -> dict[str, list[str]]:
    """Map stacked experts to the names of their gate, up and down projections in checkpoints."""
    converters = filter(stacks, get_model_conversion_mapping(model))
    offered = [(c, part(pattern)) for c in converters for pattern in c.source_patterns]
    found = {}

    for name, module in model.named_modules():
        if hasattr(module, "has_gate"):
            targets = [(c.rename_source_key(f"{name}.0.{p}.weight")[0], p) for c, p in offered]
            ends = (f"{name}.{end}" for end in projections(module))
            parts = list(dict.fromkeys(p for end in ends for target, p in targets if target == end))

            if len(parts) == 2 + module.has_gate:
                found[name] = parts

    return found


class LoopedExperts(torch.nn.ModuleList):
    """Has each expert's projections under the checkpoint's names, such as `3.gate_proj`.

    The forward pass waits for the device to learn the routes, so no CUDA graph can hold it.

    Args:
        fused: The module to replace. It lends its activation, and loses its weights.
        parts: The names of the projections, with the one behind the activation last.
    """

    def __init__(self, fused: Any, parts: list[str]) -> None:
        (count, hidden, width), (*inner, outer) = fused.down_proj.shape, parts
        like = {"bias": False, "device": "meta", "dtype": fused.down_proj.dtype}
        rows = (2 if fused.has_gate else 1) * width // len(inner)
        sizes = dict.fromkeys(inner, (hidden, rows)) | {outer: (width, hidden)}
        super().__init__(
            torch.nn.ModuleDict({n: torch.nn.Linear(*size, **like) for n, size in sizes.items()})
            for _ in range(count)
        )
        self.inner, self.outer = inner, outer
        fused._parameters.clear()
        vars(self)["shell"] = fused  # As a submodule, it would be counted among the experts.

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        total, shell = torch.zeros_like(hidden_states, dtype=torch.float32), vars(self)["shell"]

        for index in top_k_index.unique().tolist():
            # An index past the last expert marks a route that is not taken.
            if (expert := self._modules.get(str(index))) is not None:
                tokens, slots = torch.where(top_k_index == index)
                x = hidden_states[tokens]
                x = torch.cat([expert.get_submodule(name)(x) for name in self.inner], -1)
                x = shell._apply_gate(x) if shell.has_gate else shell.act_fn(x)
                y = expert.get_submodule(self.outer)(x)
                total.index_add_(0, tokens, y.float() * top_k_weights[tokens, slots, None].float())

        return total.to(hidden_states.dtype)
