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
from ntops_quant.integrations.transformers import experts, keys, layers, rules, saving, stored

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
        )

        self.decoded: dict[str, str] = {}  # The reason, by the module's name.
        self._packed: list[str] = []
        self._table: dict[str, str] = {}
        self._functions: dict[str, keys.Function] = {}
        self._decoders: dict[str, keys.Function] = {}

    def prepare(self, refusal: str | None) -> list[Any]:
        """Change the model, and return the loader's conversions. A `refusal` decodes everything."""
        plain = {weight.keys[0]: weight.name for weight in self.weights}
        names = [plain.get(name, name) for name in self.sources]

        if not refusal and (
            gone := experts.loop(self.model, self._routes(names), {*plain.values()})
        ):
            self.conversions = [c for c in self.conversions if c not in gone]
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
            elif group[0].fmt == "fp8":
                self._hold_fp8(name, group[0])
            else:
                self._hold_mxfp4(name, group)

        self.model._keys_to_ignore_on_load_unexpected |= {_UNUSED}
        self._loading = [self._decoding(c, self._routes(names)) for c in self.conversions]

        return [keys.Single(self._functions), *self._loading, keys.Rename(self._table)]

    def finish(self) -> None:
        """Pack the MXFP4 weights one layer at a time, so that only one is ever held twice."""
        for name in self._packed:
            module = self.model.get_submodule(name)
            linear = not layers.is_gpt_oss_experts(module)
            codes = []

            for part in ("weight",) if linear else layers.PROJECTIONS:
                blocks, scales = (
                    getattr(module, f"{part}_{end}").data for end in ("blocks", "scales")
                )
                lifted = (blocks[None], scales[None]) if scales.ndim == 2 else (blocks, scales)
                codes.append((lifted[0].view(torch.uint8), lifted[1]))

            if blocks.is_meta:
                raise ValueError(
                    f"`{name}` must have its MXFP4 weights in memory; got an offloaded layer."
                    " Change `device_map`, or load with `dequantize=True`."
                )

            layers.replace(self.model, name, layers.mxfp4(module, codes))

        for module in self.model.modules():
            if isinstance(module, nn.Fp8Linear):
                module.requires_grad_(False)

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
            flips = ours if shape == flipped else flipped == wanted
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

        if not isinstance(module, rules.LINEARS) or isinstance(module, Conv1D) != flips[0]:
            return f"no layer of ours stands for `{type(module).__name__}` in this layout"

        if weight.fmt == "fp8" and weight.tensors[0].dtype not in rules.FP8:
            return f"no kernel reads {weight.tensors[0].dtype}"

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
            functions[route.target, route.pattern].append(self._decoders.get(name, lambda t: t))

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

    def _hold_mxfp4(self, name: str, group: list[stored.Weight]) -> None:
        module = self.model.get_submodule(name)
        self._packed.append(name)

        for weight in group:
            part = self.router.route(weight.name).target.rpartition(".")[2]

            # The plain one stays without elements, since transformers initialises it by name.
            delattr(module, part)
            setattr(module, part, torch.empty(0, 0))
            getattr(module, part)._is_hf_initialized = True

            for key, tensor, end in zip(
                weight.keys, weight.tensors, ("blocks", "scales"), strict=False
            ):
                setattr(module, f"{part}_{end}", torch.nn.Parameter(tensor.to("meta"), False))
                self._send(key, f"{name}.{part}_{end}")


def _decoded(weight: stored.Weight, flip: bool, codes: torch.Tensor) -> torch.Tensor:
    """The loader has cast `codes` to the parameter's dtype, which holds each of them exactly."""
    values = weight.decode(codes).view(weight.plain_shape).to(codes.dtype)

    return values.mT.contiguous() if flip else values
