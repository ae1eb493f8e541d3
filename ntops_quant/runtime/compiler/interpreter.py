"""Runs a Triton kernel on the CPU.

Triton chooses between compiling and interpreting when it is imported. Here the choice is made for
one launch, by patches that are undone after it, so the import order does not matter.
"""

import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import sys
import textwrap
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime import interpreter as stock

from ntops_quant.runtime.compiler import numerics

_BUILDER = stock.interpreter_builder

# All that the patches touch. Triton itself undoes its own only from 3.6 on.
_PATCHED = (
    *(tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction, _BUILDER),
    *filter(None, [getattr(tl.core, "tensor_descriptor_base", None)]),
)


def run(function: Any, grid: tuple[int], arguments: Sequence[Any]) -> None:
    """Run the `triton.jit` function once for each program of `grid`, one thread at a time."""
    annotations = function.fn.__annotations__

    with warnings.catch_warnings(), _interpreting(), _on_host(arguments) as arguments:
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about NaN and overflow.
        values = [
            value if "constexpr" in str(annotations.get(name)) else stock._implicit_cvt(value)
            for name, value in zip(function.arg_names, arguments, strict=True)
        ]
        _BUILDER.set_grid_dim(grid[0], 1, 1)

        for program in range(grid[0]):
            _BUILDER.set_grid_idx(program, 0, 0)
            _call(function, *values)


def _call(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return _rewritten(function.fn)(*arguments, **keywords)


def _truth(value: Any) -> bool:
    """A kernel's `if` asks for a scalar's value. Triton's own asks whether an argument was given.

    Triton 3.0 and 3.1 confuse the two, and drop a store's mask if that is a single False.
    """
    data, asker = value.handle.data, sys._getframe(1).f_globals.get("__name__")

    return asker == "triton.language.semantic" or data.size != 1 or bool(data)


@contextlib.contextmanager
def _on_host(arguments: Sequence[Any]) -> Iterator[list[Any]]:
    """With `TRITON_INTERPRET=1`, tensors may be a GPU's. Copy each one's storage there and back."""
    copies: dict[int, tuple[torch.UntypedStorage, Any]] = {}

    def moved(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.is_cpu:
            return value

        storage = value.untyped_storage()
        _, copy = copies.setdefault(storage.data_ptr(), (storage, storage.cpu()))
        layout = value.storage_offset(), value.shape, value.stride()

        return torch.empty(0, dtype=value.dtype, device="cpu").set_(copy, *layout)

    yield list(map(moved, arguments))

    for storage, copy in copies.values():
        storage.copy_(copy)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    # Triton imports its compiler on first use, which would then keep the patched builtins for good.
    importlib.import_module("triton.compiler.code_generator")
    stock._implicit_cvt(0)

    saved = [(owner, dict(vars(owner))) for owner in _PATCHED]

    try:
        # Triton's own device functions, such as `tl.sum`, reach the builtins through `tl.core`.
        for language in (tl.core, tl):
            stock._patch_lang(types.SimpleNamespace(__globals__={"tl": language}))

        tl.tensor.__bool__ = _truth
        tl.tensor.__index__ = lambda value: int(value.handle.data.item())
        tl.tensor.T = property(lambda value: tl.trans(value))
        triton.JITFunction.__call__ = _call
        vars(_BUILDER).update(numerics.mended_operations(_BUILDER))

        if hasattr(_BUILDER.options, "sanitize_overflow"):  # The check doubles a GEMM's time.
            _BUILDER.options = dataclasses.replace(_BUILDER.options, sanitize_overflow=False)

        yield
    finally:
        for owner, attributes in saved:
            for name, value in list(vars(owner).items()):
                if name in attributes and value is not attributes[name]:
                    setattr(owner, name, attributes[name])
                elif name not in attributes and not inspect.ismodule(value):
                    delattr(owner, name)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make each plain assignment turn a number into a tensor, as the compiler does."""
    lines, first = inspect.getsourcelines(function)
    tree: Any = ast.parse(textwrap.dedent("".join(lines)))
    tree.body[0].decorator_list = []

    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            node.value = ast.Call(ast.Name("_assigned", ast.Load()), [node.value], [])

    ast.increment_lineno(ast.fix_missing_locations(tree), first - 1)
    function.__globals__["_assigned"] = _assigned
    defined: dict[str, Any] = {}
    exec(compile(tree, function.__code__.co_filename, "exec"), function.__globals__, defined)

    return defined[function.__name__]


def _assigned(value: Any) -> Any:
    number = value.value if isinstance(value, tl.constexpr) else value

    return tl.core.to_tensor(number) if isinstance(number, int | float) else value
