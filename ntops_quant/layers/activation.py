"""The activation between an expert layer's two projections."""

import math
from typing import Any, NamedTuple

import torch

from ntops_quant import checks
from ntops_quant.language.functions import DeviceFunction, bound

# Each activation's options. The kernels take them as `alpha` and `limit`.
_OPTIONS = {
    "silu": (None, None),
    "clamped_silu": (None, "limit"),
    "situ": ("gate_cap", "up_cap"),
    "swigluoai": ("alpha", "limit"),
    "swigluoai_halves": ("alpha", "limit"),
    "relu2": (None, None),
}
_DEFAULTS = {"alpha": 1.702, "limit": None, "gate_cap": 4.0, "up_cap": 25.0}


class Activation(NamedTuple):
    name: str
    alpha: float
    limit: float

    @classmethod
    def checked(cls, name: str, **options: Any) -> "Activation":
        """Refuse an option that this activation would ignore, unless it has its default."""
        checks.choice("activation", name, _OPTIONS)

        for option, value in options.items():
            if option not in _OPTIONS[name] and value != _DEFAULTS[option]:
                users = " or ".join(f'"{user}"' for user in _OPTIONS if option in _OPTIONS[user])
                checks.fail(option, f"be {_DEFAULTS[option]} unless `activation` is {users}", value)

        if options["up_cap"] is None:
            options["up_cap"] = math.inf

        for option in filter(None, _OPTIONS[name]):
            checks.number(option, options[option], positive=option != "alpha")

        alpha, limit = (float(options[option]) if option else 0.0 for option in _OPTIONS[name])

        return cls(name, alpha, limit)

    @staticmethod
    def takes(name: str, option: str) -> bool:
        checks.choice("activation", name, _OPTIONS)

        return option in _OPTIONS[name]

    @property
    def rows(self) -> int:
        """Of `gate_up`, for each result: a gate and an up value, or one value."""
        return 1 if self.name == "relu2" else 2

    @property
    def interleaved(self) -> bool:
        """Whether the gate and up rows alternate, as gpt-oss's do. Others lie in two halves."""
        return self.name == "swigluoai"

    @property
    def scalars(self) -> dict[str, float]:
        return {"alpha": self.alpha, "limit": self.limit}

    def of(self, function: DeviceFunction) -> DeviceFunction:
        """Return a device function of `kernels/device/activation.py` for this activation."""
        return bound(function, name=self.name)

    def split(self, tensor: torch.Tensor, axis: int) -> tuple[torch.Tensor, ...]:
        """Return the gates and the up values."""
        if self.interleaved:
            return tensor.unflatten(axis, (-1, 2)).unbind(axis + 1)

        return tensor.chunk(2, axis) if self.rows == 2 else (tensor, tensor)
