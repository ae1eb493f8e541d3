"""Mends the operations of Triton's interpreter, so that the CPU computes what a GPU does.

The stock ones truncate to bf16, round FP8 wrongly, do arithmetic on the raw bits of both, and round
twice in `fma`. Before Triton 3.2, their loads and stores also misread NumPy 2's arrays.
"""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock

# NumPy lacks these types, so the interpreter holds their bits.
_HELD_AS_BITS = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}


def mended_operations(builder: Any) -> dict[str, Callable[..., Any]]:
    """Return the methods that take the place of `builder`'s."""
    binary_op, create_dot = builder.binary_op, builder.create_dot

    def exact_binary_op(left: Any, right: Any, operation: Callable[..., Any]) -> Any:
        if left.dtype.scalar != tl.bfloat16:
            return binary_op(left, right, operation)

        result = operation(_widen(left).data, _widen(right).data)

        return _narrow(result, tl.int1 if result.dtype == bool else tl.bfloat16)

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

    return {
        "binary_op": exact_binary_op,
        "cast_impl": convert,
        "create_fp_to_fp": convert,
        "create_fma": fused_multiply_add,
        "create_dot": lambda a, b, *rest: create_dot(_widen(a), _widen(b), *rest),
        "create_maxnumf": lambda a, b: exact_binary_op(a, b, np.fmax),
        "create_minnumf": lambda a, b: exact_binary_op(a, b, np.fmin),
        "create_masked_load": _load,
        "create_masked_store": _store,
        "get_int1_ty": lambda: tl.int1,
        "get_bf16": lambda value: _narrow(np.array([value]), tl.bfloat16),
    }


def _load(pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
    dtype = pointers.get_element_ty()
    values = np.zeros(pointers.data.shape, stock._get_np_dtype(dtype))

    if other is not None:
        values[...] = other.data

    memory, places, wanted = _locate(pointers, mask, values.dtype)
    values[wanted] = memory[places]

    return stock.TensorHandle(values, dtype)


def _store(pointers: Any, value: Any, mask: Any, *_: Any, **__: Any) -> None:
    # Not the value's own dtype: NumPy widens a sum of integers to 64 bits.
    dtype = np.dtype(stock._get_np_dtype(pointers.get_element_ty()))
    memory, places, wanted = _locate(pointers, mask, dtype)
    memory[places] = np.broadcast_to(value.data, wanted.shape)[wanted]


def _locate(pointers: Any, mask: Any, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """Return the memory that the unmasked pointers span, their indices in it, and the mask."""
    wanted = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
    addresses = pointers.data[wanted].astype(np.int64)
    first, last = (int(addresses.min()), int(addresses.max())) if addresses.size else (0, 0)
    interface = {
        "version": 3,
        "data": (first or 1, False),
        "typestr": np.dtype(dtype).str,
        "shape": ((last - first) // dtype.itemsize + 1,),
    }
    memory = np.asarray(types.SimpleNamespace(__array_interface__=interface))

    return memory, (addresses - first) // dtype.itemsize, wanted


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
