"""Runs a Triton kernel on the CPU, with exact bf16 and FP8.

Triton chooses between compiling and interpreting when it is imported. Here the choice is made for
one launch, by patches that are undone after it, so the import order does not matter. The patches
also mend the stock interpreter, which truncates to bf16, rounds FP8 wrongly, does arithmetic on
the raw bits of both, and rounds twice in `fma`.
"""

import contextlib
import dataclasses
import functools
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter as stock

# NumPy lacks these types, so the interpreter holds their bits.
_HELD_AS_BITS = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}


def run(function: Any, grid: tuple[int], arguments: Sequence[Any]) -> None:
    """Run the `triton.jit` function once for each program of `grid`, one thread at a time."""
    parameters = function.fn.__annotations__

    with warnings.catch_warnings(), _interpreting():
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about NaN and overflow.
        executor = stock.GridExecutor(_rewritten(function.fn), function.arg_names, grid)
        executor.constexprs = [name for name in parameters if "constexpr" in str(parameters[name])]
        executor(*arguments)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return stock.FunctionRewriter(function).rewrite_ast()


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    builder = stock.interpreter_builder
    binary_op, create_dot, patch_tensor = (
        builder.binary_op,
        builder.create_dot,
        stock._patch_lang_tensor,
    )

    def exact_binary_op(left: Any, right: Any, operation: Callable[..., Any]) -> Any:
        if left.dtype.scalar != tl.bfloat16:
            return binary_op(left, right, operation)

        result = operation(_widen(left).data, _widen(right).data)

        return _narrow(result, tl.int1 if result.dtype == bool else tl.bfloat16)

    def patch_tensor_as_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))

    def convert(value: Any, dtype: Any, rounding: Any = None) -> Any:
        wide = _widen(value).data
        result = _narrow(wide, dtype.scalar)

        if rounding == stock._ir.ROUNDING_MODE.RTZ:
            bits = result.data.view(f"u{result.data.itemsize}")
            bits -= np.abs(_widen(result).data) > np.abs(wide)

        return result

    def fused_multiply_add(a: Any, b: Any, c: Any) -> Any:
        exact = _widen(a).data.astype(np.float64) * _widen(b).data + _widen(c).data

        return _narrow(exact, c.dtype.scalar)

    mended = {
        "options": dataclasses.replace(builder.options, sanitize_overflow=False),
        "binary_op": exact_binary_op,
        "cast_impl": convert,
        "create_fp_to_fp": convert,
        "create_fma": fused_multiply_add,
        "create_dot": lambda a, b, *rest: create_dot(_widen(a), _widen(b), *rest),
        "create_maxnumf": lambda a, b: exact_binary_op(a, b, np.fmax),
        "create_minnumf": lambda a, b: exact_binary_op(a, b, np.fmin),
        "get_bf16": lambda value: _narrow(np.array([value]), tl.bfloat16),
    }

    with (
        mock.patch.multiple(builder, create=True, **mended),
        mock.patch.object(stock, "_patch_lang_tensor", patch_tensor_as_index),
        mock.patch.object(triton.JITFunction, "__call__", _call_device_function),
    ):
        # Triton's own device functions, such as `tl.sum`, reach the builtins through `tl.core`.
        scope = stock._patch_lang(types.SimpleNamespace(__globals__={"core": tl.core}))

        try:
            yield
        finally:
            scope.restore()


def _call_device_function(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return _rewritten(function.fn)(*arguments, **keywords)


def _widen(value: Any) -> Any:
    if (dtype := _HELD_AS_BITS.get(value.dtype.scalar.name)) is None:
        return value

    return stock.TensorHandle(
        torch.from_numpy(value.data.copy()).view(dtype).float().numpy(), tl.float32
    )


def _narrow(data: np.ndarray, dtype: Any) -> Any:
    if (narrow := _HELD_AS_BITS.get(dtype.name)) is None:
        return stock.TensorHandle(data.astype(stock._get_np_dtype(dtype)), dtype)

    values = torch.from_numpy(np.array(data, np.float32))

    if narrow.itemsize == 2:
        return stock.TensorHandle(values.to(narrow).view(torch.uint16).numpy(), dtype)

    # The GPU's conversion to FP8 saturates.
    largest = torch.finfo(narrow).max
    codes = values.clamp(-largest, largest).to(narrow)

    return stock.TensorHandle(codes.view(torch.uint8).numpy(), dtype)
