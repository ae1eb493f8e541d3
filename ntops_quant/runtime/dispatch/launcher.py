"""Launches a compiled kernel, and gives the plan a way to repeat the launch."""

from collections.abc import Sequence
from typing import Any

from ntops_quant.runtime.compat import TRITON
from ntops_quant.runtime.dispatch import plan


def launch(
    function: Any,
    compiled: Any,
    grid: tuple[int],
    arguments: Sequence[Any],
    options: dict[str, Any],
) -> None:
    """Launch on the current device. `compiled` is what `function` gave for these arguments."""
    function.run(*arguments, grid=grid, warmup=False, **options)
    launcher, hooks = compiled.run, (compiled.packed_metadata, None, None, None)

    # In the release that the tiles are tuned for, also skip the launcher's search for scratch.
    if TRITON == (3, 6) and hasattr(launcher, "launch_pdl"):
        flags = launcher.launch_cooperative_grid, launcher.launch_pdl, None, None
        plan.note(
            plan.Launch(launcher.launch, grid[0], (compiled.function, *flags, *hooks, *arguments))
        )
    elif TRITON >= (3, 3):
        plan.note(plan.Launch(launcher, grid[0], (compiled.function, *hooks, *arguments)))
