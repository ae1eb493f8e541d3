"""Finds an operator's plan for a call, or runs its wrapper and keeps the plan of that."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ntops_quant.runtime.dispatch import memory, plan, recording
from ntops_quant.runtime.dispatch.guard import MISFIT

_MOST_PLANS = 4096  # For each operator. A serving engine meets ever new token counts.
_MOST_ALIKE = 16  # Plans with one key, which are tried in turn.
_PLAIN = frozenset((bool, int, float, str, type(None), torch.dtype))
_TABLES: list["Table"] = []


def forget_plans() -> None:
    """Call this after changing a tile rule."""
    for table in _TABLES:
        table.clear()


class Table:
    last: plan.Plan  # The plan that served last, which a caller tries first.

    def __init__(self, function: Callable[..., Any], writes: Sequence[str]) -> None:
        self._function, self._writes = function, writes
        self._signature = inspect.signature(function)
        self.clear()
        _TABLES.append(self)

    def __len__(self) -> int:
        return self._count

    def clear(self) -> None:
        self._plans: dict[Any, list[plan.Plan]] = {}
        self._count = 0
        self.last = lambda *args, **kwargs: MISFIT

    def replay(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result of the plan that fits, or `MISFIT`."""
        try:
            alike = self._plans.get(_key(args, kwargs), ())
        except TypeError:  # A symbolic size has no hash.
            return MISFIT

        for found in alike:
            if (result := found(*args, **kwargs)) is not MISFIT:
                self.last = found

                return result

        return MISFIT

    def run(self, args: Sequence[Any], kwargs: dict[str, Any], arguments: dict[str, Any]) -> Any:
        """Run the wrapper. `arguments` are `args` and `kwargs` by name, with the defaults."""
        written = memory.written(arguments, self._writes)

        with recording.record() as recorded:
            result = self._function(*args, **kwargs)

        memory.count_writes(written)
        name = self._function.__name__

        if made := plan.write(name, self._signature, arguments, written, recorded, result):
            if self._count >= _MOST_PLANS:
                self.clear()

            key = _key(args, kwargs)
            self._plans[key] = [made, *self._plans.get(key, ())][:_MOST_ALIKE]
            self._count += 1
            self.last = made

        return result


def _key(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Tell most calls apart cheaply. Each plan checks the rest."""
    key = []

    for value in (*args, *kwargs.values()):
        if type(value) in _PLAIN:
            key.append(value)
        elif isinstance(value, torch.Tensor):
            key.append(value.shape)
        elif hasattr(type(value), "as_tensors"):
            key += value.as_tensors()[1]

    return tuple(key)
