"""Reshapes a model on the meta device to take a checkpoint's quantized tensors.

A weight that no layer of ours can hold is decoded on its way in.
"""

import collections
import copy
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import core_model_loading as core
from transformers.pytorch_utils import Conv1D

from ntops_quant import checks
from ntops_quant.formats import registry
from ntops_quant.formats.config import METHOD, Declared
from ntops_quant.formats.format import StoredWeight
from ntops_quant.formats.registry import FORMATS
from ntops_quant.integrations.transformers import experts, keys, layers, rules

# A module's weights, by its parameters' names. Each has one matrix, or those of its experts.
Members = dict[str, list[str]]


class Skeleton:
    """Finds the quantized weights among `tensors`, for a model with transformers' `conversions`.

    Args:
        config: The checkpoint's `quantization_config`. It settles what the tensors leave open.

    Attributes:
        weights: The quantized ones, by the names that they would have if they were plain.
        plain: The keys of the other tensors, by their names.
        held: Each weight that stays quantized, by its name in the new model.
        decoded: Why a module is dequantized, by its name.
        looped: Why a module's experts run one at a time.
    """

    def __init__(
        self, model: Any, tensors: Mapping[str, Any], conversions: list[Any], config: dict[str, Any]
    ) -> None:
        self.model, self.tensors, self._conversions = model, tensors, conversions
        self.router, declared = keys.Router(model, conversions), Declared(config)
        found = (self._find(key, tensor, declared) for key, tensor in tensors.items())
        self.weights = {weight.name: weight for weight in found if weight}
        taken = {key for weight in self.weights.values() for key in weight.keys.values()}
        self.plain = {self.router.name(key): key for key in tensors if key not in taken}
        self.held: dict[str, Any] = {}
        self.decoded: dict[str, str] = {}
        self.looped: dict[str, str] = {}
        self._saved_here = config.get("quant_method", METHOD) == METHOD
        self._table: dict[str, str] = {}
        self._jobs: dict[str, keys.Job] = {}

    def _find(self, key: str, tensor: torch.Tensor, declared: Declared) -> StoredWeight | None:
        if tensor.ndim < 2 or (tensor.is_floating_point() and tensor.itemsize > 1):
            return None

        stem = re.sub(r"_packed$|_blocks$|(?<=\.)q(?=weight$)", "", key)

        # Scales and zero points are no weights, and a model may have tensors of integers.
        if re.search(r"scales?(_inv)?$|zero", key.rpartition(".")[2]):
            return None

        place = self.router.state.get(self.router.route(name := self.router.name(stem)).target)

        if place is None or not place.is_floating_point() or place.dtype == tensor.dtype:
            return None

        owners = [n.removesuffix(".weight") for n in (stem, name, self.router.route(name).target)]
        stored = StoredWeight(key, list(dict.fromkeys([stem, name])), self.tensors)

        return registry.recognise(stored, lambda fmt: declared.spec(fmt, *owners))

    def prepare(self, refusal: str | None) -> list[Any]:
        """Change the model, and return the loader's conversions. A `refusal` decodes everything."""
        self._rules, self._parts = rules.Rules(self.model), experts.stored_parts(self.model)
        modules: dict[str, Members] = collections.defaultdict(lambda: collections.defaultdict(list))

        for name in sorted({*self.weights, *self.plain}, key=core.dot_natural_key):
            if self.router.expects(name):
                module, _, parameter = self.router.route(name).target.rpartition(".")
                modules[module][parameter].append(name)

        for module, members in modules.items():
            coded = {p: names for p, names in members.items() if self.weights.keys() & names}

            if coded and (reason := refusal or self._hold(module, members, coded)):
                self.decoded[module] = reason

                for parameter, names in coded.items():
                    converter = self.router.route(names[0]).converter
                    self._decode(f"{module}.{parameter}".lstrip("."), names, converter)

        return [keys.Jobs(self._jobs), *self._conversions, keys.Rename(self._table)]

    def _hold(self, name: str, members: Members, coded: Members) -> str | None:
        """Give a module's place to one that holds its codes, or return why not."""
        module = self._rules.modules[name]
        converters = [self.router.route(names[0]).converter for names in members.values()]

        if experts.fits(module) and all(map(experts.stacks, converters)):
            return self._hold_apart(name, [members[p][0] for p in experts.projections(module)])

        if any(self.router.route(names[0]).converter for names in coded.values()):
            return "transformers rearranges it as it loads"

        weights = {parameter: self.weights[names[0]] for parameter, names in coded.items()}
        flips = {self._flips(module, p, weight) for p, weight in weights.items()}
        linear, stacked = isinstance(module, rules.LINEARS), experts.is_gpt_oss(module)
        wanted = ["weight"] if linear else experts.projections(module)

        if not (linear or stacked or experts.fits(module)) or (
            weights.keys() != {*wanted} or flips != {stacked or isinstance(module, Conv1D)}
        ):
            return f"no layer of ours stands for `{type(module).__name__}` in this layout"

        if reason := self._rules.obstacle(name) if linear else None:
            return reason

        return self._place(name, {p: [weights[p]] for p in wanted}, self._parts.get(name))

    def _hold_apart(self, name: str, firsts: list[str]) -> str | None:
        """Stack experts for a grouped kernel. `firsts` has a matrix's name for each parameter."""
        module, stem = self._rules.modules[name], firsts[0].rsplit(".", 3)[0]
        count, parts, ends = len(module.down_proj), list[str](), list[str]()
        weights: dict[str, list[Any]] = {}

        for parameter, first in zip(experts.projections(module), firsts, strict=True):
            own = list(map(experts.part, self.router.route(first).converter.source_patterns))
            side = [f"{expert}.{part}.weight" for expert in range(count) for part in own]
            weights[parameter] = [self.weights.get(f"{stem}.{end}") for end in side]
            parts, ends = parts + own, ends + side
            _, rows, columns = getattr(module, parameter).shape

            for weight in filter(None, weights[parameter]):
                _check_shape(weight, (rows // len(own), columns))

        found = dict(zip(ends, itertools.chain(*weights.values()), strict=True))

        if all(reasons := [weight.obstacle for weight in found.values() if weight]):
            return reasons[0]

        if all(side[0] and len(set(map(_form, side))) == 1 for side in weights.values()):
            reason = self._place(name, weights, parts, count)
        else:
            reason = "they are quantized in different ways, or some not at all"

        if reason:
            self.looped[name] = reason
            self.model.set_submodule(name, experts.LoopedExperts(module, parts))

        for end, weight in found.items():
            layer = f"{name}.{end}".removesuffix(".weight")

            if not reason:
                self.held[f"{name}.{end}"] = weight
            elif not weight:
                self._decode(f"{name}.{end}", [f"{stem}.{end}"])
            elif why := self._place(layer, {"weight": [weight]}, None):
                self.decoded[layer] = why
                self._decode(f"{name}.{end}", [f"{stem}.{end}"])

        return None

    def _place(
        self, name: str, weights: dict[str, list[StoredWeight]], parts: Any, count: int = 0
    ) -> str | None:
        """Make the layer on the meta device, so that the operators say what they cannot take."""
        module, firsts = self.model.get_submodule(name), {p: some[0] for p, some in weights.items()}

        try:
            recipe = layers.for_stored(module, firsts, parts)
            one = {p: some[: len(some) // (count or 1)] for p, some in weights.items()}
            tensors = layers.read(recipe, one, min(count, 1), "meta")
            recipe.build(tensors)
        except (ValueError, TypeError) as error:
            return str(error).removesuffix(".")

        tensors = {k: t.new_empty(count, *t.shape[1:]) if count else t for k, t in tensors.items()}
        layers.replace(self.model, name, layers.Unpacked(recipe, tensors | layers.biases(module)))
        self.held |= {} if count or parts else {f"{name}.{p}": w for p, w in firsts.items()}

        def job(like: torch.Tensor) -> layers.Tensors:
            read = layers.read(recipe, weights, count, like.device)

            return {f"{name}.{key}": tensor for key, tensor in read.items()}

        sources = (key for some in weights.values() for w in some for key in w.keys.values())
        self._run(job, f"{name}.{next(iter(tensors))}", sources)

        return None

    def _flips(self, module: Any, parameter: str, weight: StoredWeight) -> bool:
        """Say whether a weight is stored as the transpose of its parameter, and check its shape."""
        *batch, rows, columns = wanted = tuple(getattr(module, parameter).shape)
        packed, flipped = not weight.keys["codes"].endswith(parameter), (*batch, columns, rows)
        packed |= weight.keys["codes"].endswith("qweight")

        # Codes under the plain name may lie either way. Ours are as the GEMM reads them.
        if isinstance(module, Conv1D) and not packed:
            flips = self._saved_here if rows == columns else weight.shape == flipped
        else:
            flips = packed and (
                isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            )

        _check_shape(weight, flipped if flips else wanted)

        return flips

    def _decode(self, target: str, names: list[str], converter: Any = None) -> None:
        """Load a parameter from weights that may be plain, through its converter if it has one."""
        (module, _, parameter), first = target.rpartition("."), self.weights.get(names[0])
        owner = self.model.get_submodule(module)
        flips = first and not converter and self._flips(owner, parameter, first)

        def load(name: str, like: torch.Tensor) -> torch.Tensor:
            if not (weight := self.weights.get(name)):
                return self.tensors[self.plain[name]].to(like)

            values = FORMATS[weight.spec.format].decode(weight, like.device).to(like.dtype)

            return (values.mT if flips else values).contiguous()

        def job(like: torch.Tensor) -> layers.Tensors:
            if not converter:
                return {target: load(names[0], like)}

            twin = copy.deepcopy(converter)

            for name in names:
                pattern = converter.rename_source_key(name)[1]  # Saving will now undo it.
                twin.add_tensor(target, name, pattern, functools.partial(load, name, like))

            return twin.convert(target, model=self.model, config=self.model.config)

        some = (
            self.weights[n].keys.values() if n in self.weights else [self.plain[n]] for n in names
        )
        self._run(job, target, (key for sources in some for key in sources))

    def _run(self, job: keys.Job, target: str, sources: Any) -> None:
        self._jobs[target] = job
        self._table.update((self.router.renamed(key), target) for key in sources)

    def finish(self) -> None:
        """Pack one layer at a time, so that only one is ever held twice."""
        for name in list(layers.ours(self.model)):
            module = self.model.get_submodule(name).requires_grad_(False)

            if not any(tensor.is_meta for tensor in module.parameters()):
                layers.replace(self.model, name, module.packed())

        # These are undone when the model is saved, and ours must not be.
        self.model._weight_conversions = [c for c in self._conversions if c.was_used()]


def _form(weight: StoredWeight | None) -> Any:
    """What must be the same in the matrices that are stacked."""
    if weight is None:
        return None

    tensors = weight.tensors["codes"], weight.tensors["scales"]

    return weight.spec, weight.shape, weight.obstacle, *((t.dtype, t.shape) for t in tensors)


def _check_shape(weight: StoredWeight, wanted: Any) -> None:
    if weight.shape != tuple(wanted):
        checks.fail(weight.keys["codes"], f"hold a weight of {tuple(wanted)}", weight.shape)
