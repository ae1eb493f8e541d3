"""One cached kernel for each variant, and its launch on a GPU, on the CPU, or offline."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ntops_quant.language import Pair
from ntops_quant.runtime import compat, fallbacks, mode
from ntops_quant.runtime.compiler import front, hopper, interpreter, offline, storage, triton_loop
from ntops_quant.runtime.compiler.front import Program
from ntops_quant.runtime.compiler.generate import execute, generate, prologue
from ntops_quant.runtime.compiler.hopper import assembler
from ntops_quant.runtime.compiler.schedules import Loop, Pipeline
from ntops_quant.runtime.dispatch.launcher import launch
from ntops_quant.runtime.target import Target

_LOCK = storage.LOCK

# Offsets are 64-bit, but indices 32-bit, and those of a last tile run past the end.
_MOST_INDICES = 2**31 - 2**16


class _Settings(NamedTuple):
    warps: int
    stages: int
    schedule: Loop

    def __str__(self) -> str:
        plain = " and the plain loop" * (self.schedule == Loop())

        return f"num_warps={self.warps}, num_stages={self.stages}{plain}"


class _RefusedError(RuntimeError):
    """The device's compiler or loader failed, and nothing was launched."""


@functools.cache
def kernel(
    premake: Callable[..., Pair],
    target: Target,
    *,
    warps: int,
    stages: int = 1,
    schedule: Loop = Loop(),  # noqa: B008
    pipeline: Pipeline | None = None,
    dependent_launch: bool = False,
    launch_dependents_early: bool = False,
    name: str = "",
    **options: Hashable,
) -> Callable[..., None]:
    """Return the launch of `premake(**options)`, which builds each variant when it first meets it.

    It takes the pair's parameters by name, less its constants, and runs on their device. It checks
    nothing: that is the wrapper's job. With a `pipeline`, the Hopper back end takes the launches
    that it can; the other settings are for the Triton back end, which takes the rest.

    A `dependent_launch` may start while the kernel before drains. With `launch_dependents_early` it
    also lets the next such kernel onto the GPU at once, to set up and wait. This hides a launch,
    but the waiting programs take room, and may crowd onto a few SMs. A `name` stands in profiles
    for the application's own.

    If the device's compiler refuses these settings, the Triton back end tries plainer ones.
    """
    warps = min(warps, target.most_warps)
    target = target._replace(
        dependent_launch=target.dependent_launch and (dependent_launch or launch_dependents_early)
    )
    plainer = _Settings(warps, 1, schedule), _Settings(min(warps, 4), 1, Loop())
    choices = list(dict.fromkeys([_Settings(warps, stages, schedule), *plainer]))
    refused: set[int] = set()

    @functools.cache
    def variant(absent: frozenset[str]) -> tuple[Program, hopper.Kernel | None]:
        program = front.read(premake(**options), premake.__module__.rpartition(".")[2], absent)
        program = program._replace(name=name or program.name)

        if pipeline and target.tma and target.ptx:
            with fallbacks.reporting(program.name):
                return program, hopper.kernel(program, pipeline, target, launch_dependents_early)

        return program, None

    @functools.cache
    def by_triton(
        absent: frozenset[str], warps: int, stages: int, schedule: Loop
    ) -> Callable[..., None]:
        program = variant(absent)[0]
        body = triton_loop.lower(program, schedule, stages, target)
        module = execute(
            generate(program, warps, stages, prologue(target, launch_dependents_early), body)
        )
        limits: Any = {"maxnreg": schedule.registers} if schedule.registers and target.ptx else {}
        module[program.name] = _Dispatcher(module[program.name], target, program, **limits)

        return module[f"launch_{program.name}"]

    def call(*positional: Any, **arguments: Any) -> None:
        nonlocal choices
        absent = frozenset(key for key, value in arguments.items() if value is None)
        given = {key: value for key, value in arguments.items() if key not in absent}

        with _LOCK:
            program, piped = variant(absent)

        if piped:
            with fallbacks.reporting(program.name):
                fallbacks.require(not positional, "the arguments by name")

                with _LOCK:
                    found = piped.prepare(given)

                dispatcher = _Dispatcher(found.function, target, program, assembler.assembling)

                try:
                    if id(found.function) not in refused:
                        return dispatcher.launch(found.grid, *found.arguments, **found.options)
                except _RefusedError as refusal:
                    refused.add(id(found.function))  # Triton would try again for each shape.
                    raise fallbacks.DeclinedError(f"a kernel that compiles ({refusal})") from None

        refusals: list[_RefusedError] = []

        for i, choice in enumerate(tried := choices):
            with _LOCK:
                caller = by_triton(absent, *choice)

            try:
                caller(*positional, **program.defaults | given)
            except _RefusedError as refusal:
                refusals.append(refusal)
                continue

            if refusals:
                choices = tried[i:]
                fallbacks.report_fallback(f"`{program.name}` runs with {choice}. {refusals[0]}")

            return None

        raise refusals[0]

    return call


class _Dispatcher:
    """Takes the Triton kernel's place in the generated `kernel[grid](...)`."""

    def __init__(
        self,
        function: Any,
        target: Target,
        program: Program,
        assembling: Callable[
            [], contextlib.AbstractContextManager[Any]
        ] = compat.keeping_subnormals,
        **options: Any,
    ) -> None:
        self._function, self._target, self._assembling = function, target, assembling
        self._height = int(str(program.first.innermost().shape[0]))  # Of a program's tile.
        self._options = options | {"enable_fp_fusion": True}  # Triton's default is to change.

    def __getitem__(self, grid: Callable[..., tuple[int]]) -> Callable[..., None]:
        return functools.partial(self.launch, grid(None))

    def launch(self, grid: tuple[int], *arguments: Any, **options: Any) -> None:
        described = (value.base if hasattr(value, "block_shape") else value for value in arguments)
        tensors = [value for value in described if isinstance(value, torch.Tensor)]
        device, runs = tensors[0].device, mode.current.get() is mode.Mode.RUN
        _check_indices(grid[0] * self._height, tensors)

        options |= self._options

        if self._target.dependent_launch:
            options["launch_pdl"] = True

        if self._target.interpreted:
            if runs:
                with _LOCK:
                    interpreter.run(self._function, grid, arguments)
        elif device.type == "meta":
            with _LOCK, storage.checked_cache(), self._assembling():
                offline.compile_if_asked(self._function, grid, arguments, options)
        else:
            with torch.cuda.device(device):
                compiled = self._load(grid, arguments, options)

                if runs:
                    launch(self._function, compiled, grid, arguments, options)

    def _load(self, grid: tuple[int], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        try:
            with _LOCK, storage.checked_cache(), self._assembling():
                compiled = self._function.run(*arguments, grid=grid, warmup=True, **options)
                compiled._init_handles()
        except OSError:  # No other schedule helps with the cache's files.
            raise
        except Exception as error:  # A vendor's compiler may raise anything.
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
            raise _RefusedError(
                f"Triton refused `{self._function.__name__}` with {options} ({cause})."
            ) from error

        return compiled


def _check_indices(tile_rows: int, tensors: Sequence[torch.Tensor]) -> None:
    counts = (count for t in tensors for count in (t.shape[-1], math.prod(t.shape[:-1])))

    if (most := max(tile_rows, *counts)) > _MOST_INDICES:
        raise ValueError(
            f"The arguments must have at most {_MOST_INDICES} rows, groups, and values in a row;"
            f" got {most}. Split the call."
        )
