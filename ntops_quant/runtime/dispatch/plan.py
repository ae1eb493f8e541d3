"""Launch plans: a wrapper's allocations and launches, replayed with new addresses.

A wrapper decides everything from its arguments' metadata. A later call with the same metadata would
pass the same checks and make the same launches, so a plan skips straight to them. It is
straight-line Python with the wrapper's signature.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ntops_quant.runtime import compat
from ntops_quant.runtime.dispatch import device, guard, memory, recording
from ntops_quant.runtime.dispatch.guard import NoPlanError

# It returns the wrapper's result, or `guard.MISFIT` before it has done anything.
Plan = Callable[..., Any]


def write(
    name: str,
    signature: inspect.Signature,
    arguments: dict[str, Any],
    written: Sequence[torch.Tensor],
    recorded: recording.Recording,
    result: Any,
) -> Plan | None:
    """Return the plan of a call, if it has one. It wrote the arguments `written` in place."""
    if not (recorded.launches and recorded.repeatable):
        return None

    source = guard.Source()
    passed = [
        f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else p.name
        for p in signature.parameters.values()
    ]

    try:
        writer = _Writer(source, guard.write(source, arguments), recorded)
        writer.write(result, written, again=", ".join([name, *passed]))
    except NoPlanError:
        return None

    return source.function(name, signature)


class _Writer:
    """In a plan, `_p` are the arguments' addresses, `_a` the allocations', and `_n` results."""

    def __init__(
        self, source: guard.Source, tensors: dict[str, torch.Tensor], recorded: recording.Recording
    ) -> None:
        self._source, self._tensors, self._recorded = source, tensors, recorded
        self._extents = list(map(memory.extent, tensors.values()))
        self._allocations = list(map(memory.extent, recorded.allocations))
        self._results: dict[int, torch.Tensor] = {}  # By allocation. The others are scratch.
        self._conditions: dict[str, None] = {}

    def write(self, result: Any, written: Sequence[torch.Tensor], again: str) -> None:
        source, name, lines = self._source, self._source.name, self._source.lines
        index = next(iter(self._tensors.values())).device.index
        allocate, current, stream, capturing, reserve, release = map(name, device.functions())
        returned = self._result(result)
        launches = [
            f"{name(launch.call)}({', '.join(map(self._argument, launch.arguments))})"
            for launch in self._recorded.launches
        ]
        name([launch.owner for launch in self._recorded.launches])
        changed = [key for key, t in self._tensors.items() if any(t is w for w in written)]

        for key in changed:
            self._keep_apart(list(self._tensors).index(key))

        lines += [f"_p{i} = {key}.data_ptr()" for i, key in enumerate(self._tensors)]
        source.require(*self._alignments(), *self._conditions)
        lines += [
            f"if {current}() != {index} or {name(device.thread)}.unbound:",
            f"    return {name(device.run_on)}({index}, {again})",
            f"_stream = {stream}({index})",
        ]

        # The default stream, whose handle is 0, cannot be captured.
        if self._recorded.asks_for_capture:
            source.require(f"not (_stream and {capturing}())")

        for i, t in self._results.items():
            lines.append(f"_n{i} = {allocate}({tuple(t.shape)}, {t.stride()}, {name(t.dtype)})")
            lines.append(f"_a{i} = _n{i}.data_ptr()")

        sizes = enumerate(map(len, self._allocations))

        if scratch := {f"_a{i}": size for i, size in sizes if i not in self._results}:
            lines += [
                f"{' = '.join(scratch)} = 0",
                "try:",
                *(f"    {at} = {reserve}({size}, _stream)" for at, size in scratch.items()),
                *(f"    {launch}" for launch in launches),
                "finally:",
                *(f"    {release}({at})" for at in scratch),
            ]
        else:
            lines += launches

        if counted := [key for key in changed if not self._tensors[key].is_inference()]:
            lines.append(f"{name(memory.count_writes)}(({', '.join(counted)},))")

        lines.append(f"return {returned}")

    def _alignments(self) -> list[str]:
        """Triton compiles for each pointer's alignment."""
        mask = compat.specialized_alignment() - 1
        offsets = {f"_p{i}": extent.start & mask for i, extent in enumerate(self._extents)}
        aligned = " | ".join(address for address, offset in offsets.items() if not offset) or 0
        others = (f"{address} & {mask} == {at}" for address, at in offsets.items() if at)

        return [f"not ({aligned}) & {mask}", *others]

    def _argument(self, value: Any) -> str:
        if value is recording.STREAM:
            return "_stream"

        if isinstance(value, torch.Tensor):
            return self._address(value)

        if isinstance(value, recording.TensorMap):
            return f"{self._source.name(value.encode)}({self._address(value.base)})"

        if type(value) in (tuple, list):
            items = "".join(f"{self._argument(item)}, " for item in value)

            # One without an address, such as the kernel's metadata, is passed as it is.
            if _varies(value):
                return f"({items})" if type(value) is tuple else f"[{items}]"
        elif hasattr(value, "data_ptr"):  # Scratch memory from an allocator of Triton's.
            raise NoPlanError

        return self._source.name(value)

    def _address(self, tensor: torch.Tensor) -> str:
        address = tensor.data_ptr()

        if not tensor.numel():
            return "0"

        for i, extent in enumerate(self._allocations):
            if address in extent:
                return _plus(f"_a{i}", address - extent.start)

        if not (owners := [i for i, extent in enumerate(self._extents) if address in extent]):
            raise NoPlanError

        # It may be a view of any of several arguments, so they must keep their distances.
        self._conditions |= dict.fromkeys(self._unmoved(owners[0], other) for other in owners[1:])

        return _plus(f"_p{owners[0]}", address - self._extents[owners[0]].start)

    def _unmoved(self, i: int, j: int) -> str:
        return f"_p{j} - _p{i} == {self._extents[j].start - self._extents[i].start}"

    def _keep_apart(self, i: int) -> None:
        """Two arguments whose extents meet are known not to overlap only at today's distance."""
        for j in range(len(self._extents)):
            if i != j:
                low, high = sorted((i, j))
                first, second = self._extents[low], self._extents[high]
                meet = f"{-len(second)} < _p{high} - _p{low} < {len(first)}"
                self._conditions[f"(not {meet} or {self._unmoved(low, high)})"] = None

    def _result(self, value: Any) -> str:
        if value is None:
            return "None"

        if type(value) is tuple:
            return f"({''.join(f'{self._result(item)}, ' for item in value)})"

        for key, argument in self._tensors.items():
            if value is argument:
                return key

        # A subclass makes results of its own class, with whatever else they carry.
        for i, extent in enumerate(self._allocations if type(value) is torch.Tensor else ()):
            if memory.extent(value) == extent:
                self._results[i] = value

                return f"_n{i}"

            whole = self._results.get(i, self._recorded.allocations[i])

            if value.data_ptr() == extent.start and value.dtype == whole.dtype:
                self._results[i] = whole

                return f"_n{i}.as_strided({tuple(value.shape)}, {value.stride()})"

        raise NoPlanError


def _plus(address: str, offset: int) -> str:
    return f"{address} + {offset}" if offset else address


def _varies(value: Any) -> bool:
    if type(value) in (tuple, list):
        return any(map(_varies, value))

    return isinstance(value, torch.Tensor | recording.TensorMap)
