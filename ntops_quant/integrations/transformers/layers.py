"""Makes our layers from a checkpoint's tensors or transformers' layers, and puts them in place."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from ntops_quant import nn
from ntops_quant.formats import registry
from ntops_quant.formats.format import StoredWeight
from ntops_quant.formats.registry import FORMATS
from ntops_quant.formats.spec import QuantSpec
from ntops_quant.integrations.transformers import experts, grouped
from ntops_quant.nn.base import QuantizedLayer

Tensors = dict[str, torch.Tensor]

# The new module takes over these very dictionaries, so that a hook's handle still removes it.
_HOOKS = [name for name in vars(torch.nn.Module()) if "forward" in name or "backward" in name]


class Recipe(NamedTuple):
    """How to make a layer from tensors that have the names of its `state_dict`."""

    specs: dict[str, QuantSpec]  # By weight: one for a linear layer, and two for experts.
    options: dict[str, Any] | None = None  # The experts' activation.
    parts: Sequence[str] | None = None  # Their projections' names, if they are stored apart.

    def build(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        weights = []

        for name, spec in self.specs.items():
            own = (tensors[key] for key in _keys(name, spec) if key in tensors)
            weights.append(FORMATS[spec.format].pack(spec, *own))

        if self.options is None:
            rest = {name: tensors.get(name) for name in ("bias", "activation_scale")}

            return nn.QuantizedLinear.from_spec(spec, *weights, **rest)

        biases = (tensors.get(f"{name}_bias") for name in self.specs)
        layer = nn.QuantizedExperts.from_spec(spec, *weights, *biases, **self.options)

        return grouped.GroupedExperts(layer, self.parts) if self.parts else layer


class Unpacked(torch.nn.Module):
    """Has a layer's tensors as parameters, which transformers can load, place and offload.

    It stays in the model only if they are offloaded, and then packs them for each call.
    """

    def __init__(self, recipe: Recipe, tensors: Tensors) -> None:
        super().__init__()
        self.recipe = recipe

        for name, tensor in tensors.items():
            self.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))

        # A parent may initialise the plain weight by name.
        for name in recipe.specs.keys() - tensors.keys():
            setattr(self, name, torch.empty(0, 0))

    def packed(self) -> Any:
        return self.recipe.build({name: t.detach() for name, t in self.named_parameters()})

    def forward(self, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        return self.packed()(*inputs, **named)


OURS = QuantizedLayer, grouped.GroupedExperts, Unpacked


def ours(model: torch.nn.Module) -> dict[str, Any]:
    """Return the quantized modules, without the layer inside a `GroupedExperts`."""
    found = {name: m for name, m in model.named_modules() if isinstance(m, OURS)}

    return {name: m for name, m in found.items() if name.rpartition(".")[0] not in found}


def matrix(module: Any) -> torch.Tensor:
    """Return a linear layer's weight as `[N, K]`."""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def named(
    name: str, spec: QuantSpec, matrices: list[list[torch.Tensor]], count: int = 0
) -> Tensors:
    """Name a weight's tensors. With a `count` of experts, stack those of their `matrices`."""
    joined = (
        grouped.stack(some, count) if count else some[0] for some in zip(*matrices, strict=True)
    )

    return dict(zip(_keys(name, spec), joined, strict=False))


def _keys(name: str, spec: QuantSpec) -> list[str]:
    return [name + suffix for suffix in FORMATS[spec.format].suffixes.values()]


def for_stored(module: Any, weights: dict[str, StoredWeight], parts: Any) -> Recipe:
    """Return the recipe for a checkpoint's weights. Raise a `ValueError` if there is none."""
    specs, linear = {}, len(weights) == 1

    for name, weight in weights.items():
        spec = weight.spec

        if weight.obstacle:
            raise ValueError(weight.obstacle)

        # A scale for each token never clips, and serves experts whose stored scales differ.
        if spec.input_quant == "fp8_static" and "input scale" not in weight.tensors:
            spec = spec.but(input_quant=None)
        elif spec.input_quant == "fp8_static" and not linear:
            spec = spec.but(input_quant="fp8_per_token")

        specs[name] = spec.but(layout="stacked") if experts.is_gpt_oss(module) else spec

    if linear:
        return Recipe(specs)

    if len({spec.but(block=None, zero_points=False) for spec in specs.values()}) > 1:
        raise ValueError("they are quantized in different ways")

    if not parts and "up_proj" in specs:
        raise ValueError("experts without a gate must be stored apart")

    if spec.input_bound:
        raise ValueError("no grouped kernel bounds the scales of its inputs")

    if (options := experts.activation(module)) is None:
        raise ValueError(experts.UNKNOWN_ACTIVATION)

    return Recipe(specs, options, parts)


def read(
    recipe: Recipe, weights: dict[str, list[StoredWeight]], count: int, device: Any
) -> Tensors:
    """Return the tensors for a recipe. Each weight has a matrix, or those of `count` experts."""
    tensors: Tensors = {}

    for (name, some), spec in zip(weights.items(), recipe.specs.values(), strict=True):
        tensors |= named(name, spec, [FORMATS[spec.format].read(w, device) for w in some], count)

        if spec.input_quant == "fp8_static":
            tensors["activation_scale"] = some[0].tensors["input scale"].to(device, torch.float32)

    return tensors


def adopt(module: Any, parts: Any) -> Any:
    """Return our layer on the tensors of transformers' `FP8Linear` or `FP8Experts`."""
    own = {f".{name}": tensor.detach() for name, tensor in module.named_parameters()}
    block, weights = tuple(module.block_size or (-1, -1)), {}

    for name in experts.projections(module) if parts else ["weight"]:
        stored = StoredWeight(f".{name}", [f".{name}"], own)
        weights[name] = registry.recognise(stored, lambda fmt: fmt.default.but(block=block))

    recipe, device = for_stored(module, weights, parts), stored.tensors["codes"].device
    tensors = read(recipe, {name: [weight] for name, weight in weights.items()}, 0, device)

    return recipe.build(tensors | biases(module))


def quantize(module: Any, spec: QuantSpec, parts: Any, fused: list[torch.Tensor]) -> Any:
    """Return our layer for a plain linear layer, or for plain experts."""
    fmt, tensors = FORMATS[spec.format], biases(module)

    if not (parts or experts.is_gpt_oss(module)):
        tensors |= named("weight", spec, [fmt.quantize(spec, matrix(module), fused)])

        return Recipe({"weight": spec}).build(tensors)

    names, spec = experts.projections(module), spec if parts else spec.but(layout="stacked")

    for name, pieces in zip(names, (len(parts) - 1 if parts else 1, 1), strict=True):
        stacked = getattr(module, name) if parts else getattr(module, name).mT
        matrices = [
            fmt.quantize(spec, m, [expert]) for expert in stacked for m in expert.chunk(pieces)
        ]
        tensors |= named(name, spec, matrices, len(stacked))

    return Recipe(dict.fromkeys(names, spec), experts.activation(module), parts).build(tensors)


def biases(module: Any) -> Tensors:
    return {name: tensor for name, tensor in module.named_parameters() if name.endswith("bias")}


def replace(model: torch.nn.Module, name: str, new: Any) -> None:
    """Put `new` in a module's place, with that module's hooks and attributes."""
    old = model.get_submodule(name)
    own = "_hf_hook", "_old_forward", "recipe", "gate_up_proj", "up_proj", "down_proj"

    for key, value in vars(old).items():
        if key in _HOOKS or not (key in own or hasattr(new, key)):
            vars(new)[key] = value

    if hasattr(old, "_hf_hook"):
        from accelerate import hooks

        # Adding the hook itself would start it again, and move the tensors that it has placed.
        hooks.add_hook_to_module(new, hooks.ModelHook())._hf_hook = old._hf_hook

    vars(new).setdefault("replaced_class", type(old).__name__)
    model.set_submodule(name, new.train(old.training))
