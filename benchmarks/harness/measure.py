"""Checks and times one case, for us and for each rival."""

import math
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import results
from benchmarks.harness import float64, timing
from benchmarks.harness.ablations import ABLATIONS
from benchmarks.harness.case import Case, Inputs, Run, Tensors
from ntops_quant.runtime import fallbacks

_L2_FILLS = 4  # The input sets together are this many times the L2 cache...
_MOST_SETS = 128  # ...unless it takes more than this many.

# A graph needs fewer than `timing.LEAST_CALLS` calls if so many take this long at Hopper's rates.
_REPLAY_SECONDS, _BYTES_PER_SECOND, _FLOPS_PER_SECOND = 2e-3, 3e12, 1e15

# From so many operations on, a case is a prefill's, and is timed under sustained load.
_LARGE_FLOPS = 2e11


class WrongResultError(Exception):
    pass


def check(case: Case, device: torch.device) -> tuple[float, Tensors]:
    """Hold our result to the reference. Return its error in norm, and the reference's result."""
    inputs = _inputs(case, 0, device)

    if float64.works(torch.empty(0, device=device)):
        expected = case.expected(inputs)
    else:
        expected = float64.on_cpu(case.expected, device, inputs)

    return _hold(case, expected, device), expected


def _hold(case: Case, expected: Tensors, device: torch.device) -> float:
    result = _result(case.ours, case, device)

    for got, want in zip(result, expected, strict=True):
        got, want = got.float(), want.float()
        bound = case.rtol * want.abs() + case.atol * want.square().mean().sqrt()

        if wrong := int((~((got - want).abs() <= bound)).sum()):
            raise WrongResultError(f"{wrong} of {want.numel()} values differ from the reference")

    if (error := _error(result, expected)) > case.l2:
        raise WrongResultError(f"the relative error is {error:.2g}, above {case.l2:.2g}")

    return error


class Measurement:
    """One case on an idle GPU. Each step checks a side's result before it is timed."""

    def __init__(self, case: Case) -> None:
        self._case, self._spaced = case, results.METHODS[case.suite] == results.SPACED
        error, self._expected = check(case, timing.DEVICE)
        self._sets = input_sets(case) if self._spaced else [_inputs(case, 0, timing.DEVICE)]
        self._bytes = sum(map(case.traffic, self._sets)) // len(self._sets)
        seconds = max(self._bytes / _BYTES_PER_SECOND, case.flops / _FLOPS_PER_SECOND)
        self._least = min(math.ceil(_REPLAY_SECONDS / seconds), timing.LEAST_CALLS)

        self._errors: dict[str, float] = {}
        self._calls: dict[str, timing.Call] = {}
        self._graphs: dict[str, timing.Graph] = {}
        self._eager: dict[str, float] = {}
        self._enter("ours", case.ours, error)
        self._add_us = timing.eager_us(timing.spacer())

    def add_rival(self, name: str) -> None:
        prepare = self._case.rivals()[name].prepare
        error = _error(_result(prepare, self._case, timing.DEVICE), self._expected)

        if not error <= self._case.rival_error:
            raise WrongResultError(f"its relative error is {error:.2g}")

        self._enter(name, prepare, error)

    def _enter(self, name: str, prepare: Callable[[Inputs], Run], error: float) -> None:
        calls = [prepare(inputs).call for inputs in self._sets]

        if self._spaced:
            graph = timing.Graph(calls, self._least)
            self._eager[name] = timing.eager_us(calls[0])
            self._graphs[name] = graph

        self._calls[name], self._errors[name] = calls[0], error

    def row(self) -> dict[str, Any]:
        """Time the sides in turns, and return the case's row of the results."""
        case, calls = self._case, {name: rival.calls for name, rival in self._case.rivals().items()}
        sustained = self._spaced and case.flops >= _LARGE_FLOPS

        if self._spaced:
            times, eager = timing.device_us(self._graphs, sustained), self._eager
        else:
            times = timing.contest_us(self._calls | {results.FLOOR: timing.spacer()}, case.protocol)
            eager = {name: t.median for name, t in times.items()}
            calls[results.FLOOR] = "Tensor.add_ on one element"

        if lost := [name for name, t in times.items() if t.low <= 0]:
            raise RuntimeError(f"{lost[0]} took no time beside the plain kernel; is the GPU idle?")

        return {
            "op": case.op,
            "case": case.name,
            "axes": case.axes,
            "us": round(times["ours"].median, 3),
            "rivals": {name: round(t.median, 3) for name, t in times.items() if name != "ours"},
            "calls": calls,
            "spread_us": {name: [round(t.low, 3), round(t.high, 3)] for name, t in times.items()},
            "eager_us": {name: round(us, 1) for name, us in eager.items()},
            "eager_add_us": round(eager.get(results.FLOOR, self._add_us), 2),
            "error": {name: float(f"{value:.4g}") for name, value in self._errors.items()},
            "bytes": self._bytes,
            "flops": case.flops,
            "arithmetic": case.arithmetic,
            "cold": self._spaced and self._bytes * len(self._sets) >= 2 * timing.l2_bytes(),
            "sustained_ms": timing.SUSTAINED_MS * sustained,
            "untimed": dict(case.untimed),
            "fallbacks": list(fallbacks.reported),
        } | ({} if self._spaced else {"protocol": case.protocol._asdict()})

    def ablated(self, name: str) -> float:
        """Return an ablation's time over that of the whole design, timed with it alone.

        At the power limit, a slow kernel would leave the next one in a round a faster clock.
        """
        with ABLATIONS[self._case.op][name]():
            _hold(self._case, self._expected, timing.DEVICE)
            graph = timing.Graph([self._case.ours(one).call for one in self._sets], self._least)

        times = timing.device_us({name: graph, "ours": self._graphs["ours"]})

        return round(times[name].median / times["ours"].median, 3)


def call_once(prepare: Callable[[Inputs], Run], case: Case) -> None:
    _result(prepare, case, timing.DEVICE)
    torch.cuda.synchronize()


def input_sets(case: Case) -> list[Inputs]:
    first = _inputs(case, 0, timing.DEVICE)
    count = min(max(2, -(-_L2_FILLS * timing.l2_bytes() // case.traffic(first))), _MOST_SETS)

    return [first] + [_inputs(case, index, timing.DEVICE) for index in range(1, count)]


def _inputs(case: Case, index: int, device: torch.device) -> Inputs:
    torch.manual_seed(index)

    return case.inputs(index, device)


def _result(prepare: Callable[[Inputs], Run], case: Case, device: torch.device) -> Tensors:
    # The inputs are made anew, since some calls overwrite theirs.
    run = prepare(_inputs(case, 0, device))

    return run.read(run.call())


def _error(result: Tensors, expected: Tensors) -> float:
    errors = [
        (got.float() - want.float()).norm() / want.float().norm()
        for got, want in zip(result, expected, strict=True)
    ]

    return float(torch.stack(errors).max())
