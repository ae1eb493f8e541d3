"""Inductor as a rival."""

from collections.abc import Callable
from typing import Any

import torch


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for the first call's exact sizes, which is Inductor's best, and tune in that call.

    It keeps no earlier tuning, on disk or in memory, since that may come from a busy GPU.
    """
    from torch._inductor import codecache, config

    config.autotune_local_cache = False
    codecache.PyCodeCache.cache_clear()
    torch.compiler.reset()

    return torch.compile(function, dynamic=False, fullgraph=True)
