"""The only timer: CUDA-graph replays for device time, and a host clock for eager calls."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

Call = Callable[[], Any]

_LEAST_CALLS = 12  # In one graph, so that the cost of starting it hardly counts.
_ROUNDS = 11


class Time(NamedTuple):
    """Microseconds a call: the median replay, and the second fastest and second slowest."""

    median: float
    low: float
    high: float


class Graph:
    """Calls on rotating input sets, captured once."""

    def __init__(self, calls: Sequence[Call]) -> None:
        # Holding each set's result keeps the outputs rotating too.
        self._calls = calls
        self._results = [call() for call in calls]
        self._count = -(-_LEAST_CALLS // len(calls)) * len(calls)
        self._graph = torch.cuda.CUDAGraph()

        with torch.cuda.graph(self._graph):
            for i in range(self._count):
                self._results[i % len(calls)] = calls[i % len(calls)]()

    def replay_us(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        # The first replay keeps the GPU busy while the host queues the timed one.
        self._graph.replay()
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()

        return start.elapsed_time(end) * 1e3 / self._count


def device_us(graphs: Mapping[str, Graph]) -> dict[str, Time]:
    """Time the graphs in turns, so that a drifting clock or temperature meets them all alike."""
    rounds = [[graph.replay_us() for graph in graphs.values()] for _ in range(_ROUNDS)]
    samples = map(sorted, zip(*rounds, strict=True))

    return {
        name: Time(statistics.median(times), times[1], times[-2])
        for name, times in zip(graphs, samples, strict=True)
    }


def eager_us(call: Call) -> float:
    """Time back-to-back calls from Python: the host's or the device's time, whichever is more.

    Short calls are timed in several runs, and the fastest counts, since a host is noisy.
    """
    call()
    us = _back_to_back_us(call, 10)

    return us if us > 200 else min(_back_to_back_us(call, 100) for _ in range(3))


def _back_to_back_us(call: Call, repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()

    for _ in range(repeats):
        call()

    torch.cuda.synchronize()

    return (time.perf_counter() - start) * 1e6 / repeats
