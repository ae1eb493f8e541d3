"""What a worker process is asked to do. Each step has its own time limit, and fails alone."""

import contextlib
import gc
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.harness import case as cases
from benchmarks.harness import machine, measure, timing, worker
from benchmarks.harness.ablations import ABLATIONS
from benchmarks.harness.case import Case

_measurement: measure.Measurement | None = None


class Failure(NamedTuple):
    reason: str
    trace: str


def attempt(step: Callable[..., Any], *arguments: Any) -> Any:
    """Return the step's result or a `Failure`. Raise only if this process has lost the GPU."""
    try:
        return step(*arguments)
    except Exception as error:
        try:
            # A fault spoils every later call, and a broken capture spoils the random numbers.
            torch.rand(1, device=timing.DEVICE).item()
        except Exception:
            raise error from None

        return Failure(worker.reason(error), traceback.format_exc())


def start() -> None:
    torch.zeros(1, device=timing.DEVICE)


def warm(case: Case, side: str, keep: bool = False) -> None:
    """Call one side once, which compiles and loads its kernels. `keep` leaves its weights."""
    ablation = ABLATIONS.get(case.op, {}).get(side, contextlib.nullcontext)
    rival = case.rivals().get(side)

    with ablation():
        measure.call_once(rival.prepare if rival else case.ours, case)

    if not keep:
        release()


def rehearse(case: Case) -> None:
    """Load the kernels of the check and the timer, which takes a second in each process."""
    measure.check(case, timing.DEVICE)
    timing.device_us({})


def release() -> None:
    """Give the GPU's memory back to the other workers."""
    global _measurement
    _measurement = None
    cases.forget()

    # A collection takes a third of a second once vLLM is imported.
    if torch.cuda.memory_allocated() > 2**28:
        gc.collect()

    torch.cuda.empty_cache()


def ceiling(name: str) -> float:
    return machine.CEILINGS[name]()


def begin(case: Case) -> None:
    global _measurement
    _measurement = None
    torch.cuda.empty_cache()
    _measurement = measure.Measurement(case)


def proceed(method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a method of the `Measurement` that `begin` made."""
    return method(_measurement, *arguments)
