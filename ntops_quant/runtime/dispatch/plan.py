"""Launch plans: a wrapper's allocations and launches, recorded and replayed with new addresses.

A wrapper decides everything from its arguments' metadata. A later call with the same metadata would
pass the same checks and make the same launches, so a plan skips straight to them.
"""

import contextvars
import dataclasses
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from ntops_quant.runtime.dispatch import memory

# A plan takes the tensor arguments' addresses and the tensors. It returns this if they do not fit.
MISFIT = object()
Plan = Callable[[list[int], list[torch.Tensor]], Any]


class Launch(NamedTuple):
    call: Callable[..., None]  # It takes the grid, the stream, and the arguments.
    grid: int
    arguments: Sequence[Any]


@dataclasses.dataclass
class _Recording:
    allocations: list[torch.Tensor] = dataclasses.field(default_factory=list)
    launches: list[Launch] = dataclasses.field(default_factory=list)


class _NoPlanError(Exception):
    """The wrapper used memory that is neither an argument nor from `empty`, such as a copy."""


_RECORDING: contextvars.ContextVar[_Recording | None] = contextvars.ContextVar(
    "recording", default=None
)


def empty(
    like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Allocate on `like`'s device. Wrappers allocate nothing otherwise, and fill it by kernels."""
    tensor = like.new_empty(shape, dtype=dtype)

    if recording := _RECORDING.get():
        recording.allocations.append(tensor)

    return tensor


def note(launch: Launch) -> None:
    if recording := _RECORDING.get():
        recording.launches.append(launch)


def record(
    call: Callable[[], Any], tensors: Sequence[torch.Tensor], written: Collection[int]
) -> tuple[Any, Plan | None]:
    """Return `call()`, and its plan if it has one. `written` are places in `tensors`."""
    token = _RECORDING.set(recording := _Recording())

    try:
        result = call()
    finally:
        _RECORDING.reset(token)

    if not recording.launches:
        return result, None

    try:
        return result, _Writer(recording, tensors).write(result, written)
    except _NoPlanError:
        return result, None


class _Writer:
    """Writes a plan as straight-line Python: `p` has the arguments' addresses, `t` the tensors."""

    def __init__(self, recording: _Recording, tensors: Sequence[torch.Tensor]) -> None:
        self._recording, self._tensors = recording, tensors
        self._extents = list(map(memory.extent, tensors))
        self._allocations = list(map(memory.extent, recording.allocations))
        self._layouts = list(recording.allocations)
        self._names: dict[str, Any] = {"MISFIT": MISFIT, "described": _described}
        self._misfits: set[str] = set()

    def write(self, result: Any, written: Collection[int]) -> Plan:
        device = self._tensors[0].device
        results = result if isinstance(result, tuple) else () if result is None else (result,)
        returned = ", ".join(map(self._result, results)) or "None"
        launches = [
            f"{self._name(call)}({grid}, 1, 1, stream, {', '.join(map(self._argument, arguments))})"
            for call, grid, arguments in self._recording.launches
        ]

        for i in written:
            for j in range(len(self._tensors)):
                self._keep_apart(i, j)

        allocate, current, stream = map(self._name, _device_functions())
        lines = [
            f"if {' or '.join(self._misfits) or False}: return MISFIT",
            f"if {current}() != {device.index}:",
            f"    with {self._name(torch.cuda.device)}({device.index}): return plan(p, t)",
            *(
                f"n{i} = {allocate}({tuple(t.shape)}, {t.stride()}, {self._name(t.dtype)})"
                for i, t in enumerate(self._layouts)
            ),
            *(f"a{i} = n{i}.data_ptr()" for i in range(len(self._layouts))),
            f"stream = {stream}({device.index})",
            *launches,
            f"return {returned}",
        ]
        exec("\n    ".join(["def plan(p, t):", *lines]), self._names)

        return self._names["plan"]

    def _name(self, value: Any) -> str:
        self._names[name := f"c{len(self._names)}"] = value

        return name

    def _argument(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self._address(value)

        if hasattr(value, "block_shape"):
            fields = vars(value) | {"base": None}

            return f"described({self._name(fields)}, {self._address(value.base)})"

        return repr(value) if type(value) is int else self._name(value)

    def _address(self, tensor: torch.Tensor) -> str:
        address = tensor.data_ptr()

        if not tensor.numel():
            return "0"

        for i, extent in enumerate(self._allocations):
            if address in extent:
                return f"a{i} + {address - extent.start}"

        if not (owners := [i for i, extent in enumerate(self._extents) if address in extent]):
            raise _NoPlanError

        # It may be a view of any of several arguments, so they must keep their distances.
        self._misfits.update(self._moved(owners[0], other) for other in owners[1:])

        return f"p[{owners[0]}] + {address - self._extents[owners[0]].start}"

    def _moved(self, i: int, j: int) -> str:
        return f"p[{j}] - p[{i}] != {self._extents[j].start - self._extents[i].start}"

    def _keep_apart(self, i: int, j: int) -> None:
        """Two arguments whose extents meet are known not to overlap only at today's distance."""
        first, second = self._extents[i], self._extents[j]

        if i != j:
            meet = f"{-len(second)} < p[{j}] - p[{i}] < {len(first)}"
            self._misfits.add(f"{meet} and {self._moved(i, j)}")

    def _result(self, tensor: torch.Tensor) -> str:
        for i, argument in enumerate(self._tensors):
            if tensor is argument:
                return f"t[{i}]"

        for i, extent in enumerate(self._allocations):
            if memory.extent(tensor) == extent:
                self._layouts[i] = tensor

                return f"n{i}"

            if tensor.data_ptr() == extent.start and tensor.dtype == self._layouts[i].dtype:
                return f"n{i}.as_strided({tuple(tensor.shape)}, {tensor.stride()})"

        raise _NoPlanError


def _described(fields: dict[str, Any], address: int) -> Any:
    """Return what Triton's launcher reads of a `TensorDescriptor`."""
    return types.SimpleNamespace(
        **fields | {"base": types.SimpleNamespace(data_ptr=lambda: address)}
    )


def _device_functions() -> tuple[Callable[..., Any], ...]:
    """Return the functions that Inductor's code uses to allocate, and to find device and stream."""
    return (
        torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
        torch._C._cuda_getDevice,
        torch._C._cuda_getCurrentRawStream,
    )
