"""Follows a checkpoint's keys through transformers' renamings and converters."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

# Makes some of the model's tensors, by name. It gets a tensor with the first's device and dtype.
Job = Callable[[torch.Tensor], dict[str, torch.Tensor]]


class Route(NamedTuple):
    target: str  # The model's name for the tensor.
    converter: Any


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
        renamed = self.renamed(key)

        return key if key in self.state and not self.expects(renamed) else renamed

    def expects(self, name: str) -> bool:
        return self.route(name).target in self.state

    def _route(self, name: str) -> Route:
        target, pattern = core.rename_source_key(
            name, [], self._converters, self._prefix, self.state
        )

        if target not in self.state:
            direct = core.rename_source_key(name, [], [], self._prefix, self.state)[0]

            if direct in self.state:
                return Route(direct, None)

        return Route(target, self._owners.get(pattern))


class Rename(core.WeightRenaming):
    """Renames whole keys by a table, since there may be too many for a pattern each."""

    def __init__(self, table: dict[str, str]) -> None:
        super().__init__("table", "table")
        self.table = table

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.table.get(source_key, source_key), None


class Jobs(core.WeightConverter):
    """Runs a job in place of loading the keys that were renamed to its name.

    transformers then places or offloads the job's tensors as it does any others.
    """

    def __init__(self, jobs: dict[str, Job]) -> None:
        super().__init__("job", "job", [core.Chunk(0)])
        self._jobs, self._loads = jobs, dict[str, Any]()

    def __deepcopy__(self, _: Any) -> "Jobs":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return source_key, "job" if source_key in self._jobs else None

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, load: Any) -> None:
        self._loads[target_key] = load  # The last key is seldom that of the codes, so it is small.

    def convert(self, layer_name: str, **_: Any) -> dict[str, torch.Tensor]:
        return self._jobs[layer_name](self._loads.pop(layer_name)())


def converted_targets(model: Any) -> Callable[[str], bool]:
    """Return a test for the tensors that `save_pretrained` fuses, splits or permutes."""
    undone = _undone(model, core.WeightConverter)

    return lambda key: any(c.rename_source_key(key)[1] is not None for c in undone)


def saved_name(model: Any) -> Callable[[str], str]:
    """Return a function for a module's name in a saved checkpoint, which is its weight's."""
    undone = _undone(model, core.WeightRenaming)

    return functools.cache(
        lambda name: core.rename_source_key(f"{name}.weight", undone, [])[0].rpartition(".")[0]
    )


def _undone(model: Any, kind: type) -> list[Any]:
    if (used := getattr(model, "_weight_conversions", None)) is None:
        usual = get_model_conversion_mapping(model, add_legacy=False)
        used = [c for c in usual if not isinstance(c, core.PrefixChange)]

    return [c.reverse_transform() for c in reversed(used) if isinstance(c, kind)]  # type: ignore[attr-defined]
