"""Reshapes a model on the meta device to take a checkpoint's quantized tensors.

transformers then loads, places and offloads them as it does any others. A weight that no layer of
ours can hold is decoded on its way in.
"""

import collections
import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from transformers import core_model_loading as core
from transformers.pytorch_utils import Conv1D

from ntops_quant import nn
from ntops_quant.integrations.transformers import (
    experts,
    grouped,
    keys,
    layers,
    rules,
    saving,
    stored,
    stored_int4,
)

_UNUSED = "scale_of_a_decoded_weight"


class Skeleton:
    """Finds the quantized weights among `tensors`, for a model with transformers' `conversions`.

    Args:
        declared: The checkpoint's `quantization_config`. It settles what the tensors leave open.
    """

    def __init__(
        self,
        model: Any,
        tensors: Mapping[str, torch.Tensor],
        conversions: list[Any],
        declared: dict[str, Any],
    ) -> None:
        self.model, self.conversions, self.declared = model, conversions, declared
        self.router = router = keys.Router(model, conversions)
        self.sources = {router.name(key): key for key in sorted(tensors, key=core.dot_natural_key)}
        named = {name: tensors[key] for name, key in self.sources.items()}
        self.weights = stored.find(
            named,
            router.expects,
            lambda key: saving.declared_block(declared, key.rpartition(".")[0]),
        ) + stored_int4.find(named, router.expects, declared)

        experts.check_placed(model, named, {key for weight in self.weights for key in weight.keys})

        self.decoded: dict[str, str] = {}  # The reason, by the module's name.
        self._packed: dict[str, Any] = {}  # The first weight of each module that is packed later.
        self._stacked: list[str] = []
        self._table: dict[str, str] = {}
        self._functions: dict[str, keys.Function] = {}
        self._decoders: dict[str, keys.Function] = {}

    def prepare(self, refusal: str | None) -> list[Any]:
        """Change the model, and return the loader's conversions. A `refusal` decodes everything."""
        plain = {weight.keys[0]: weight.name for weight in self.weights}
        names = [plain.get(name, name) for name in self.sources]

        looped = [] if refusal else experts.loop(self.model, self._routes(names), {*plain.values()})
        self._parts = experts.stored_parts(self.model)

        if looped:
            self.router = keys.Router(self.model, self.conversions)

        limits, groups = rules.Rules(self.model), collections.defaultdict(list)

        for weight in self.weights:
            groups[self.router.route(weight.name).target.rpartition(".")[0]].append(weight)

        for name, group in groups.items():
            module = self.model.get_submodule(name)
            flips = [self._flips(module, weight) for weight in group]

            if reason := refusal or self._obstacle(name, group, flips, limits):
                self.decoded[name] = reason

                for weight, flip in zip(group, flips, strict=True):
                    self._decode(weight, flip)
            elif group[0].fmt != "fp8":
                self._hold_packed(name, group)
            elif len(group) == 1:
                self._hold_fp8(name, group[0])
            else:
                self._hold_fp8_experts(name, group)

        # Only the first converter that matches runs, so this keeps the stacking ones off.
        for name in looped:
            for key in self.model.get_submodule(name).state_dict(prefix=f"{name}."):
                self._functions.setdefault(key, _unchanged)

        self.model._keys_to_ignore_on_load_unexpected |= {_UNUSED}
        routes = self._routes(names)
        self._loading = [self._decoding(c, routes) for c in self.conversions]

        return [keys.Single(self._functions), *self._loading, keys.Rename(self._table)]

    def finish(self) -> None:
        """Pack the 4-bit weights one layer at a time, so that only one is ever held twice."""
        for name, weight in self._packed.items():
            module = self.model.get_submodule(name)

            if any(tensor.is_meta for tensor in module.parameters()):
                raise ValueError(
                    f"`{name}` must have its {weight.fmt.upper()} weights in memory; got an"
                    " offloaded layer. Change `device_map`, or load with `dequantize=True`."
                )

            layers.replace(self.model, name, layers.pack(module, weight))

        for module in self.model.modules():
            if isinstance(module, layers.FP8):
                module.requires_grad_(False)

        for name in self._stacked:
            layer = self.model.get_submodule(name)

            # accelerate finds offloaded tensors by their names.
            if not layer.down_proj.is_meta:
                self.model.set_submodule(name, grouped.GroupedExperts(layer, self._parts[name]))

        # These are undone when the model is saved. Ours are not, so scales get their usual names.
        pairs = zip(self.conversions, self._loading, strict=True)
        self.model._weight_conversions = [c for c, loading in pairs if loading.was_used()]

    def _routes(self, names: list[str]) -> dict[str, keys.Route]:
        return {name: self.router.route(name) for name in names if self.router.expects(name)}

    def _flips(self, module: Any, weight: stored.Weight) -> bool:
        """Say whether a weight is stored as the transpose of its parameter, and check its shape."""
        route, shape = self.router.route(weight.name), weight.plain_shape

        if route.converter is not None:
            return False

        wanted, flipped = (
            tuple(self.router.state[route.target].shape),
            (*shape[:-2], *shape[:-3:-1]),
        )

        if isinstance(module, Conv1D):
            ours = self.declared.get("quant_method", saving.METHOD) == saving.METHOD
            flips = weight.fmt == "int4" or (ours if shape == flipped else flipped == wanted)
        else:
            transposed = layers.is_gpt_oss_experts(module) or getattr(
                module, "is_transposed", False
            )
            flips = transposed and weight.fmt == "mxfp4"

        if (flipped if flips else shape) != wanted:
            raise ValueError(f"`{weight.keys[0]}` must hold a weight of {wanted}; got {shape}.")

        return flips

    def _obstacle(
        self, name: str, group: list[stored.Weight], flips: list[bool], limits: rules.Rules
    ) -> str | None:
        module, weight = limits.modules[name], group[0]

        if any(self.router.route(part.name).converter for part in group):
            return "transformers rearranges it as it loads"

        if layers.is_gpt_oss_experts(module) and flips == [True, True]:
            return None

        if name in self._parts and experts.fits(module) and [w.fmt for w in group] == ["fp8"] * 2:
            return grouped.stacked_obstacle(module, group)

        if not isinstance(module, rules.LINEARS) or isinstance(module, Conv1D) != flips[0]:
            return f"no layer of ours stands for `{type(module).__name__}` in this layout"

        if weight.fmt == "fp8" and weight.tensors[0].dtype not in rules.FP8:
            return f"no kernel reads {weight.tensors[0].dtype}"

        if isinstance(weight, stored_int4.Weight):
            if weight.g_idx is not None:
                raise ValueError(
                    f"`{name}` was quantized with act-order (`desc_act`, or `actorder` by group),"
                    " which the INT4 kernels do not support. Load it with `dequantize=True`."
                )

            if weight.kernel_group is None:
                return f"no kernel takes groups of {weight.block[1]} in rows of {weight.shape[1]}"

        return limits.obstacle(name)

    def _send(self, name: str, target: str) -> None:
        self._table[self.router.renamed(self.sources[name])] = target

    def _decode(self, weight: stored.Weight, flip: bool) -> None:
        route, function = self.router.route(weight.name), functools.partial(_decoded, weight, flip)

        if route.converter is None:
            self._functions[route.target] = function
        else:
            self._decoders[weight.name] = function

        for key in weight.keys:
            self._send(key, _UNUSED)

        self._send(weight.keys[0], weight.name if route.converter else route.target)

    def _decoding(self, conversion: Any, routes: dict[str, keys.Route]) -> Any:
        """Return a converter that decodes its tensors first, if it has any to decode."""
        mine = {name: route for name, route in routes.items() if route.converter is conversion}
        functions = collections.defaultdict(list)

        if not mine.keys() & self._decoders.keys():
            return conversion

        for name, route in mine.items():
            functions[route.target, route.pattern].append(self._decoders.get(name, _unchanged))

        twin = copy.deepcopy(conversion)
        twin.operations = [keys.Apply(functions), *twin.operations]

        return twin

    def _hold_fp8(self, name: str, weight: stored.Weight) -> None:
        codes, scale, *static = (tensor.to("meta") for tensor in weight.tensors)
        layer = nn.Fp8Linear(
            codes,
            weight.grid(scale),
            self.model.get_submodule(name).bias,
            block=weight.block,
            pow2_scale=saving.declared_pow2(
                self.declared, weight.keys[0].rpartition(".")[0], weight.tensors[1]
            ),
            activation_scale=static[0].float() if static else None,
        )
        layers.replace(self.model, name, layer)
        vars(layer)["_is_hf_initialized"] = True

        for key, part in zip(
            weight.keys, ("weight", "weight_scale_inv", "activation_scale"), strict=False
        ):
            self._send(key, f"{name}.{part}")

        if layer.weight_scale_inv.shape != scale.shape:
            self._functions[f"{name}.weight_scale_inv"] = weight.grid

    def _hold_fp8_experts(self, name: str, group: list[stored.Weight]) -> None:
        down, gate_up = sorted(group, key=lambda weight: weight.name)
        layer = nn.Fp8Experts(
            *(weight.tensors[index].to("meta") for index in (0, 1) for weight in (gate_up, down)),
            block=down.block,
            pow2_scale=saving.declared_pow2(self.declared, name, down.tensors[1]),
            **grouped.activation(self.model.get_submodule(name)) or {},
        )
        layers.replace(self.model, name, layer)
        self._stacked.append(name)

        for weight, part in zip((gate_up, down), layers.PROJECTIONS, strict=True):
            self._send(weight.keys[1], f"{name}.{part}_scale_inv")

    def _hold_packed(self, name: str, group: list[stored.Weight]) -> None:
        module = self.model.get_submodule(name)
        self._packed[name] = group[0]

        for weight in group:
            part = self.router.route(weight.name).target.rpartition(".")[2]

            # The plain one stays without elements, since transformers initialises it by name.
            delattr(module, part)
            setattr(module, part, torch.empty(0, 0))
            getattr(module, part)._is_hf_initialized = True

            for key in weight.keys:
                self._send(key, _UNUSED)

            ends = layers.HELD[: 3 if weight.fmt == "int4" else 2]

            for key, tensor, end in zip(weight.keys, weight.tensors, ends, strict=False):
                setattr(module, f"{part}_{end}", torch.nn.Parameter(tensor.to("meta"), False))
                self._send(key, f"{name}.{part}_{end}")


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _decoded(weight: stored.Weight, flip: bool, codes: torch.Tensor) -> torch.Tensor:
    """The loader has cast `codes` to the parameter's dtype, which holds any byte exactly."""
    values = weight.decode(codes).view(weight.plain_shape).to(codes.dtype)

    return values.mT.contiguous() if flip else values
