"""Follows a checkpoint's keys through transformers' renamings and converters."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

from ntops_quant.integrations.transformers import stored

Function = Callable[[torch.Tensor], torch.Tensor]


class Route(NamedTuple):
    target: str  # The model's name for the tensor.
    converter: Any
    pattern: str | None  # The converter's source pattern that matched.


class Router:
    """Predicts where transformers' loader will send a key: it renames, and then it converts."""

    def __init__(self, model: Any, conversions: list[Any]) -> None:
        self.state, self._prefix = model.state_dict(), model.base_model_prefix
        renamings = [c for c in conversions if isinstance(c, core.WeightRenaming)]
        converters = [c for c in conversions if isinstance(c, core.WeightConverter)]

        # A transform notes that it has matched, and would then be undone when the model is saved.
        self._renamings, self._converters = copy.deepcopy((renamings, converters))
        self._owners = {pattern: c for c in converters for pattern in c.source_patterns}
        self.route = functools.cache(self._route)

    def renamed(self, key: str) -> str:
        return core.rename_source_key(key, self._renamings, [])[0]

    def name(self, key: str) -> str:
        """Rename a key, and scales as their weight, since a renaming may mention that alone."""
        layer, _, last = key.rpartition(".")

        if self.expects(renamed := self.renamed(key)):
            return renamed

        if last in stored.COMPANIONS and key not in self.state:
            weight = self.name(f"{layer}.weight")

            return weight.removesuffix("weight") + last if weight.endswith(".weight") else renamed

        return key if key in self.state else renamed

    def expects(self, name: str) -> bool:
        return self.route(name).target in self.state

    def _route(self, name: str) -> Route:
        target, pattern = core.rename_source_key(
            name, [], self._converters, self._prefix, self.state
        )

        if target not in self.state:
            direct = core.rename_source_key(name, [], [], self._prefix, self.state)[0]

            if direct in self.state:
                return Route(direct, None, None)

        return Route(target, self._owners.get(pattern), pattern)


class Rename(core.WeightRenaming):
    """Renames whole keys by a table, since there may be too many for a pattern each."""

    def __init__(self, table: dict[str, str]) -> None:
        super().__init__("table", "table")
        self.table = table

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.table.get(source_key, source_key), None


class Apply(core.ConversionOps):
    """Passes a converter's tensors through functions, in front of its own operations.

    Args:
        functions: For a target and a source pattern, one for each tensor, in the loader's order.
    """

    def __init__(self, functions: dict[tuple[str, Any], list[Function]]) -> None:
        self._find = functions.__getitem__  # The loader copies each operation deeply, but not this.

    def convert(self, input_dict: dict[str, Any], full_layer_name: str, **_: Any) -> Any:
        return {
            pattern: [
                f(t) for f, t in zip(self._find((full_layer_name, pattern)), some, strict=True)
            ]
            for pattern, some in input_dict.items()
        }


class Single(core.WeightConverter):
    """Passes single tensors through functions, by their names in the model."""

    def __init__(self, functions: dict[str, Function]) -> None:
        super().__init__("single", "single", [_ApplyOne(functions)])
        self._find = functions.get

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return source_key, "single" if self._find(source_key) else None


class _ApplyOne(core.ConversionOps):
    def __init__(self, functions: dict[str, Function]) -> None:
        self._find = functions.__getitem__

    def convert(self, input_dict: dict[str, Any], full_layer_name: str, **_: Any) -> Any:
        return {full_layer_name: self._find(full_layer_name)(*input_dict["single"])}


def converted_targets(model: Any) -> Callable[[str], bool]:
    """Return a test for the tensors that `save_pretrained` fuses, splits or permutes."""
    undone = [
        c.reverse_transform() for c in _saved_with(model) if isinstance(c, core.WeightConverter)
    ]

    return lambda key: any(c.rename_source_key(key)[1] is not None for c in undone)


def saved_names(model: Any, names: list[str]) -> list[str]:
    """Return the names that modules have in a saved checkpoint."""
    undone = [
        c.reverse_transform() for c in _saved_with(model) if isinstance(c, core.WeightRenaming)
    ]

    return [core.rename_source_key(f"{n}.", undone[::-1], [])[0].removesuffix(".") for n in names]


def _saved_with(model: Any) -> list[Any]:
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return used

    usual = get_model_conversion_mapping(model, add_legacy=False)

    return [c for c in usual if not isinstance(c, core.PrefixChange)]
