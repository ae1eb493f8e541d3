"""Undoes one design choice at a time, by changing the kernels' tiles, target or launch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from ntops_quant import runtime, tuning

Ablation = Callable[[], contextlib.AbstractContextManager[None]]


@contextlib.contextmanager
def replaced(owner: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replace a function that the wrappers decide by."""
    runtime.forget_plans()

    try:
        with mock.patch.object(owner, name, function):
            yield
    finally:
        runtime.forget_plans()


def _changed(owner: object, name: str, **fields: Any) -> Ablation:
    """Change the fields that a function's result has. A callable gets the old value."""
    original = getattr(owner, name)

    def function(*arguments: Any) -> Any:
        old = original(*arguments)
        known = {field: value for field, value in fields.items() if field in old._fields}

        return old._replace(
            **{
                f: value(getattr(old, f)) if callable(value) else value
                for f, value in known.items()
            }
        )

    return lambda: replaced(owner, name, function)


def _tallest_power_of_two(heights: tuple[int, ...]) -> tuple[int]:
    return (max(height for height in heights if height & height - 1 == 0),)


def _dependent() -> contextlib.AbstractContextManager[None]:
    return replaced(runtime, "kernel", functools.partial(runtime.kernel, dependent_launch=True))


ABLATIONS: dict[str, dict[str, Ablation]] = {
    "mxfp4_grouped_gemm": {
        "one tile height": _changed(tuning, "mxfp4_grouped_gemm", heights=_tallest_power_of_two),
        "Triton back end": _changed(runtime, "target_of", tma=False),
    },
    "fp8_block_gemm": {
        "no split of K": _changed(tuning, "fp8_block_gemm", splits=1),
        "Triton back end": _changed(runtime, "target_of", tma=False),
        "one step to a stage": _changed(tuning, "fp8_block_gemm", steps=1),
    },
    "rms_norm_gated": {
        "one group to a program": _changed(tuning, "rms_norm_gated", block_rows=1),
        "as a dependent launch": _dependent,
    },
    "mla_rope_cache": {
        "one head to a program": _changed(tuning, "mla_rope_cache", block_heads=1),
        "as a dependent launch": _dependent,
    },
    "fp8_quant_per_group": {
        "one group to a program": _changed(tuning, "cast", block=1, warps=1),
        "integer encoder": _changed(runtime, "target_of", fp8_dot=False),
        "as a dependent launch": _dependent,
    },
}
