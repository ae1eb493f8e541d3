"""Recognises a gated RMSNorm by what it computes.

Each family has a class of its own, and a class's formula can change between versions of
transformers, so a table of names would go wrong silently.
"""

import copy
import itertools
from typing import Any

import torch

from ntops_quant import nn, reference

# The second is a decoding step, for which some classes drop an axis.
_SHAPES = ((2, 2), (2, 1))


def is_candidate(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("RMSNormGated")


def options(module: Any) -> dict[str, Any] | None:
    """Return the arguments with which `nn.RMSNormGated` computes the same, if there are any."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))

    if eps is None or list(module.state_dict()) != ["weight"] or module.weight.ndim != 1:
        return None

    size, generator = len(module.weight), torch.Generator().manual_seed(0)
    draw: dict[str, Any] = {"generator": generator, "device": "cpu", "dtype": torch.float32}
    twin = copy.copy(module)
    twin._parameters = {"weight": torch.randn(size, **draw)}

    # The values grow along a row, so that the groups show, and are small, so that `eps` does.
    ramp = torch.rand(size, **draw).cumsum(0) / size * 8 * eps**0.5
    inputs = [
        (torch.randn(*s, size, **draw) * ramp, torch.randn(*s, size, **draw)) for s in _SHAPES
    ]

    try:
        wanted = [type(module).forward(twin, x.clone(), z.clone()) for x, z in inputs]
    except Exception:  # It may take other arguments, or run on a GPU alone.
        return None

    groups = getattr(module, "group_size", None), size // getattr(module, "n_groups", 1), size

    for group, before, activation in itertools.product(groups, (True, False), ("silu", "sigmoid")):
        if group and size % group == 0:
            found: dict[str, Any] = {
                "eps": eps,
                "group_size": None if group == size else group,
                "norm_before_gate": before,
                "activation": activation,
            }
            got = (reference.rms_norm_gated(x, twin.weight, z, **found) for x, z in inputs)

            if all(map(_same, got, wanted)):
                return found

    return None


def build(module: Any, arguments: dict[str, Any]) -> nn.RMSNormGated:
    norm = nn.RMSNormGated(len(module.weight), **arguments)
    norm.weight = module.weight

    return norm


def _same(got: torch.Tensor, want: Any) -> bool:
    return getattr(want, "shape", None) == got.shape and got.allclose(want.float(), 1e-4, 1e-6)
