"""Runs a layer's quantized experts on a grouped kernel, and stores them apart as checkpoints do."""

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

import ntops_quant
from ntops_quant import nn
from ntops_quant.integrations.transformers import experts, layers, rules, stored
from ntops_quant.nn.int4 import LAYOUT
from ntops_quant.reference.generic import activate

Options = dict[str, Any]

UNKNOWN_ACTIVATION = "no grouped kernel has its activation"

# What follows a weight's name in the keys of its tensors, in any format.
_ENDS = ("", "_scale_inv", "_packed", "_scale", "_zero_point", "_blocks", "_scales")


class GroupedExperts(torch.nn.Module):
    """Holds one of `nn`'s expert layers. Its `state_dict` has keys such as `3.gate_proj.weight`.

    Args:
        parts: The checkpoint's names for the gate, up and down projections.
    """

    def __init__(self, layer: Any, parts: Sequence[str]) -> None:
        super().__init__()
        self.layer, self.parts = layer, tuple(parts)
        self.register_state_dict_post_hook(_split)
        self.register_load_state_dict_pre_hook(_join)

    @property
    def projections(self) -> list[str]:
        return [f"{e}.{part}" for e in range(self.layer.down_proj.shape[0]) for part in self.parts]

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return self.layer(hidden_states, top_k_index, top_k_weights)


def activation(module: Any) -> Options | None:
    """Return the options with which our layers compute the activation of transformers' experts.

    Each family has a method of its own for it, so that is tried on values of all sizes.
    """
    if not module.has_gate:
        return None

    sizes = torch.logspace(-2, 4, 49, dtype=torch.float64, device="cpu")
    h = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).view(-1, 2, 2).mT.flatten(1)
    want = module._apply_gate(h.clone()).double()
    numbers = {v for v in vars(module).values() if type(v) in (int, float) and 0 < v < math.inf}
    trials: list[Options] = [{"activation": "silu"}]
    trials += [{"activation": "clamped_silu", "limit": limit} for limit in numbers]
    trials += [
        {"activation": "situ", "gate_cap": a, "up_cap": b}
        for a in numbers
        for b in (*numbers, None)
    ]

    for trial in trials:
        caps = trial.get("gate_cap", 1.0), trial.get("up_cap")

        if activate(h, trial["activation"], trial.get("limit"), *caps).allclose(want, 1e-5, 1e-7):
            return trial

    return None


def fp8_obstacle(block: Sequence[int], inner: int) -> str | None:
    if {*block} <= {32, 64, 128} and inner % block[0] == 0:
        return None

    return f"no grouped kernel takes blocks of {tuple(block)} for experts {inner} wide"


def stacked_obstacle(module: Any, group: list[stored.Weight]) -> str | None:
    """Say why `nn.Fp8Experts` cannot hold a checkpoint's two stacked weights."""
    first, second = group

    if first.block != second.block or any(
        w.tensors[2:] or w.tensors[0].dtype not in rules.FP8 for w in group
    ):
        return "no grouped kernel takes these scales and codes"

    if activation(module) is None:
        return UNKNOWN_ACTIVATION

    return fp8_obstacle(first.block, module.down_proj.shape[2])


def quantize(module: Any, parts: Sequence[str], make: Callable[[Any], Any]) -> GroupedExperts:
    """Quantize transformers' plain experts, each projection as `make` does a linear layer."""
    pairs = zip(module.gate_up_proj, module.down_proj, strict=True)
    weights = (weight for gate_up, down in pairs for weight in (*gate_up.chunk(2), down))
    linears = [make(types.SimpleNamespace(weight=weight, bias=None)) for weight in weights]

    return GroupedExperts(_stacked(linears, activation(module) or {}), parts)


def adopt(module: Any, parts: Sequence[str]) -> GroupedExperts:
    """Take over the tensors of transformers' `FP8Experts`."""
    tensors = [getattr(module, p + end) for end in ("", "_scale_inv") for p in layers.PROJECTIONS]
    options: Options = {"block": tuple(module.block_size), "pow2_scale": tensors[2].itemsize == 1}

    return GroupedExperts(nn.Fp8Experts(*tensors, **options | (activation(module) or {})), parts)


def fuse(model: torch.nn.Module) -> dict[str, str]:
    """Put each layer's looped experts on a grouped kernel. Return why any go on looping."""
    reasons = {}

    # Holding the modules themselves would keep every layer in memory twice.
    for name in [n for n, m in model.named_modules() if isinstance(m, experts.LoopedExperts)]:
        looped: Any = model.get_submodule(name)
        parts, options = (*looped.inner, looped.outer), activation(looped.shell)
        linears = [expert[part] for expert in looped for part in parts]

        if options is None or len(parts) != 3:
            reasons[name] = UNKNOWN_ACTIVATION
        elif reason := _obstacle(linears):
            reasons[name] = reason
        else:
            layers.replace(model, name, GroupedExperts(_stacked(linears, options), parts))

    return reasons


def _obstacle(linears: list[Any]) -> str | None:
    first, inner = linears[0], linears[2].in_features

    if not all(isinstance(linear, layers.QUANTIZED) for linear in linears):
        return "some of them are not quantized, or have adapters"

    if len({m.weight.device for m in linears}) > 1 or first.weight.device.type == "meta":
        return "they are offloaded, or on several devices"

    # The down projections make a weight of their own, so their groups may differ.
    if len({(index % 3 == 2, _form(m)) for index, m in enumerate(linears)}) > 2 or (
        _form(first)[:3] != _form(linears[2])[:3]
    ):
        return "they are quantized in different ways"

    if isinstance(first, nn.Fp8Linear):
        static = any(linear.activation_scale is not None for linear in linears)

        return "their inputs have fixed scales" if static else fp8_obstacle(first.block, inner)

    return f"their width {inner} is no multiple of 16" if inner % 16 else None


def _form(linear: Any) -> tuple[Any, ...]:
    kind, weight = type(linear), linear.weight

    if kind is nn.Fp8Linear:
        return kind, linear.block, linear.pow2_scale, weight.dtype, linear.weight_scale_inv.dtype

    groups = (weight.group_size, weight.zeros is None) if kind is nn.Int4Linear else ()

    return kind, None, None, weight.scales_dtype, *groups


def _stacked(linears: list[Any], options: Options) -> torch.nn.Module:
    """Return one layer for each expert's gate, up and down projections in turn."""
    first, states = linears[0], [linear.state_dict() for linear in linears]
    sides = [s for index, s in enumerate(states) if index % 3 != 2], states[2::3]

    def both(key: str) -> list[Any]:
        count = len(sides[1])

        return [_stack([s[key] for s in side], count) if key in side[0] else None for side in sides]

    if isinstance(first, nn.Fp8Linear):
        tensors = *both("weight"), *both("weight_scale_inv")

        return nn.Fp8Experts(*tensors, block=first.block, pow2_scale=first.pow2_scale, **options)

    if isinstance(first, nn.Int4Linear):
        pack = functools.partial(ntops_quant.pack_int4_weight, layout=LAYOUT)
        keys = "weight_packed", "weight_scale", "weight_zero_point"

        return nn.Int4Experts(*map(pack, *map(both, keys)), **options)

    for state in states:
        state |= {key: tensor[0].flatten(1) for key, tensor in state.items()}

    gate_up, down = map(ntops_quant.pack_mxfp4_weight, both("weight_blocks"), both("weight_scales"))

    return nn.Mxfp4Experts(gate_up, down, **options)


def _stack(matrices: list[torch.Tensor], count: int) -> torch.Tensor:
    """Join the rows of `count` experts' matrices. Torch cannot join every FP8 dtype, but bytes."""
    joined = torch.cat([matrix.contiguous().view(torch.uint8) for matrix in matrices])

    return joined.view(matrices[0].dtype).unflatten(0, (count, -1))


def _places(module: GroupedExperts, prefix: str) -> dict[str, list[str]]:
    """Map each stacked weight's key to the keys of its matrices, in the order of its rows."""
    names = [f"{prefix}{name}.weight" for name in module.projections]
    inner = [name for index, name in enumerate(names) if index % 3 != 2]

    return {f"{prefix}layer.gate_up_proj": inner, f"{prefix}layer.down_proj": names[2::3]}


def _split(module: GroupedExperts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for stem, names in _places(module, prefix).items():
        if (shape := state.pop(f"{stem}_shape", None)) is not None:
            count, rows, columns = shape.tolist()
            sizes = [count * rows // len(names), columns]
            state.update({f"{name}_shape": torch.tensor(sizes) for name in names})

        for end in _ENDS:
            if stem + end in state:
                matrices = state.pop(stem + end).flatten(0, 1).chunk(len(names))
                state.update({name + end: m for name, m in zip(names, matrices, strict=True)})


def _join(module: GroupedExperts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for stem, names in _places(module, prefix).items():
        for name in names:
            state.pop(f"{name}_shape", None)

        for end in _ENDS:
            # What is incomplete or of mixed dtypes stays, and Torch reports it as unexpected.
            matrices = [state.get(name + end) for name in names]

            if all(m is not None and m.dtype == matrices[0].dtype for m in matrices):  # type: ignore[union-attr]
                matrices = [state.pop(name + end) for name in names]
                state[stem + end] = _stack(matrices, module.layer.down_proj.shape[0])  # type: ignore[arg-type]
