"""The only timer: spaced CUDA-graph replays for device time, and a host clock for eager calls."""

import contextlib
import functools
import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.harness.case import Protocol, as_tuple

Call = Callable[[], Any]

DEVICE = torch.device("cuda")
LEAST_CALLS = 12  # In one graph, so that the cost of starting it hardly counts.
_ROUNDS = 11

# A prefill holds the GPU at its power limit, which takes far longer to reach than one replay.
SUSTAINED_MS, _SUSTAINED_ROUNDS = 200, 3


class EmptyGraphError(Exception):
    pass


class Time(NamedTuple):
    """Microseconds a call: the median round, and the spread of the rounds."""

    median: float
    low: float
    high: float


class Graph:
    """Calls on rotating input sets, captured once, each followed by a plain one-element kernel.

    In a model, another kernel runs between two calls. Without it, a dependent launch would overlap
    its own previous call.
    """

    def __init__(self, calls: Sequence[Call], least: int = LEAST_CALLS) -> None:
        # Holding each set's result keeps the outputs rotating too.
        self._calls = calls
        self._results = [call() for call in calls]
        self._count = -(-least // len(calls)) * len(calls)
        self._spacer = spacer()
        self._graph = torch.cuda.CUDAGraph()
        self._spacer()
        torch.cuda.synchronize()

        # `torch.cuda.graph` would also empty the allocator's cache, which is slow to fill again.
        with _no_collection(), torch.cuda.stream(_capture_stream()):
            self._graph.capture_begin()

            try:
                for i in range(self._count):
                    self._results[i % len(calls)] = calls[i % len(calls)]()
                    self._spacer()
            finally:
                self._graph.capture_end()

        # A side that faults or hangs only in a graph does so here, where it can be told apart.
        with _written(as_tuple(self._results[-1])[0]):
            self._graph.replay()
            torch.cuda.synchronize()

    def replay_us(self, replays: int = 1) -> float:
        """Return the time of one call and the plain kernel after it, from twice so many replays."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        # A side that lets L2 drop its own lines first would go on finding the last side's there.
        _other_data().sum()

        # The first half lets the clock settle, and keeps the GPU busy while the rest is queued.
        for event in (start, end):
            for _ in range(replays):
                self._graph.replay()

            event.record()

        end.synchronize()

        return start.elapsed_time(end) * 1e3 / (replays * self._count)

    def replays_in(self, ms: float) -> int:
        """Return the `replays` for which a turn lasts so long."""
        return math.ceil(ms * 1e3 / (2 * self._count * self.replay_us()))


@contextlib.contextmanager
def _written(result: Any) -> Iterator[None]:
    """Raise unless the result's first row is written. Some drivers capture nothing, in silence."""
    if not isinstance(result, torch.Tensor):
        yield

        return

    row, mark = result[(0,) * (result.ndim - 1)], torch.tensor(3.0)
    before = row.clone()
    row.copy_(mark.to(row.dtype).to(row.device))

    yield

    if (row.cpu().float() == mark).all():
        raise EmptyGraphError(
            "a replay computes nothing, so this GPU's graphs cannot time the call"
        )

    row.copy_(before)  # A call may work in place.


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an earlier graph during a capture would end that capture."""
    gc.disable()

    try:
        yield
    finally:
        gc.enable()


def spacer() -> Call:
    one = torch.zeros(1, device=DEVICE)

    return lambda: one.add_(1)


def l2_bytes() -> int:
    return torch.cuda.get_device_properties(DEVICE).L2_cache_size


@functools.cache
def _other_data() -> torch.Tensor:
    """Return twice as many bytes as L2 holds."""
    return torch.zeros(l2_bytes() // 2, device=DEVICE)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@functools.cache
def _spacers_alone() -> Graph:
    return Graph([lambda: None], least=128)


def device_us(graphs: Mapping[str, Graph], sustained: bool = False) -> dict[str, Time]:
    """Time the graphs in turns, so that a drifting clock or temperature meets them all alike.

    Each round has its own order: at the power limit, the clock depends on the load just before.
    The plain kernel is timed alone in the same rounds, and its time is taken off.
    `sustained` takes a few long turns in place of many short ones.
    """
    every, chance = (_spacers_alone(), *graphs.values()), random.Random(0)
    replays = {graph: graph.replays_in(SUSTAINED_MS) for graph in graphs.values() if sustained}

    def one_round() -> list[float]:
        order = chance.sample(every, len(every))
        times = {graph: graph.replay_us(replays.get(graph, 1)) for graph in order}

        return [times[graph] for graph in every]

    rounds = [one_round() for _ in range(_SUSTAINED_ROUNDS if sustained else _ROUNDS)]
    gap = statistics.median(times[0] for times in rounds)

    return _summaries(graphs, ([us - gap for us in times[1:]] for times in rounds))


def contest_us(calls: Mapping[str, Call], protocol: Protocol) -> dict[str, Time]:
    """Time eager calls by the wall clock, as the contest does. The sides take turns."""
    for call in calls.values():
        _back_to_back_us(call, protocol.warm_up)

    rounds = [
        [_back_to_back_us(call, protocol.calls) for call in calls.values()]
        for _ in range(protocol.rounds)
    ]

    return _summaries(calls, rounds)


def _summaries(names: Iterable[str], rounds: Iterable[list[float]]) -> dict[str, Time]:
    samples = map(sorted, zip(*rounds, strict=True))

    return {name: _summary(times) for name, times in zip(names, samples, strict=True)}


def _summary(times: list[float]) -> Time:
    """The spread leaves out the fastest and the slowest round, if there are five or more."""
    kept = times[1:-1] if len(times) >= 5 else times

    return Time(statistics.median(times), kept[0], kept[-1])


def eager_us(call: Call) -> float:
    """Time back-to-back calls from Python: the host's or the device's time, whichever is more.

    The fastest of three runs counts, since a host is noisy. A run has up to 100 calls or 5 ms.
    """
    call()
    repeats = min(100, 1 + int(5000 / _back_to_back_us(call, 1)))

    return min(_back_to_back_us(call, repeats) for _ in range(3))


def _back_to_back_us(call: Call, repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()

    for _ in range(repeats):
        call()

    torch.cuda.synchronize()

    return (time.perf_counter() - start) * 1e6 / repeats
