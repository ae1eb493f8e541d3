"""A pretended GPU, on which the evaluation's own code runs: toy cases, graphs and a clock.

Workers run in the test's process. A toy's call adds its cost to the clock, or to the open graph.
"""

import contextlib
import dataclasses
import threading
import types

import torch

from benchmarks import evaluate
from benchmarks.harness import machine, timing
from benchmarks.harness.case import Case, Rival, Run
from benchmarks.harness.worker import TooSlowError, Worker, WorkerError, reason

SPACER_US = 1.25


class Crash(BaseException):
    """Ends the pretended process."""


class Hang(BaseException):
    pass


class Gpu:
    def __init__(self):
        self.now, self.graph = 0.0, None
        self.log = []  # Each call's case and side.
        self.faults = {}  # By case and side: a function that is run in each call.
        self.starts = 0
        self.captures = True  # Whether a graph holds the kernels that were launched into it.

    def spend(self, us):
        if self.graph:
            self.graph.us += us
        else:
            self.now += us


gpu = Gpu()


class Graph:
    def __init__(self):
        self.us, self.writes = 0.0, []

    def capture_begin(self):
        gpu.graph = self

    def capture_end(self):
        gpu.graph = None

    def replay(self):
        gpu.now += self.us

        for result, values in self.writes[-1:] * gpu.captures:
            result.copy_(values)


class Event:
    def __init__(self, enable_timing):
        pass

    def record(self):
        self.at = gpu.now

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end.at - self.at) / 1e3


@dataclasses.dataclass(frozen=True)
class Toy(Case):
    """We take `size` microseconds, and each rival a multiple of that."""

    op = "toy"
    axes = "size"

    size: int

    @property
    def name(self):
        return str(self.size)

    def inputs(self, index, device):
        return {"x": torch.rand(4)}

    def traffic(self, inputs):
        return 1000

    def expected(self, inputs):
        return (inputs["x"] * 2,)

    def ours(self, inputs):
        return self.side("ours", 1)(inputs)

    def rivals(self):
        return {
            "plain": Rival("plain()", self.side("plain", 2), ()),
            "built": Rival("built()", self.side("built", 3), (), slow_start=True),
            "tuned/a": Rival("tuned(a)", self.side("tuned/a", 5), ()),
            "tuned/b": Rival("tuned(b)", self.side("tuned/b", 4), ()),
            "absent": Rival("absent()", self.side("absent", 1), ("no_such_package",)),
        }

    def side(self, name, factor):
        def call(x):
            gpu.log.append((self.size, name))
            gpu.spend(self.size * factor)

            y = x * (gpu.faults.get((self.size, name), lambda: None)() or 2)

            if gpu.graph:
                gpu.graph.writes.append((y, y.clone()))

            return y

        return lambda inputs: Run(lambda: call(inputs["x"]))


class ContestToy(Toy):
    suite = "contest"


class PortableToy(Toy):
    suite = "portable"


def install(monkeypatch):
    gpu.__init__()
    lock = threading.Lock()

    def call(worker, function, *arguments):
        with lock:
            gpu.starts += not worker.running
            worker._running = True

            try:
                return function(*arguments)
            except (Crash, Hang) as error:
                worker.close()
                kind = TooSlowError if isinstance(error, Hang) else WorkerError

                raise kind(reason(error)) from None

    cuda = {
        "is_available": lambda: True,
        "get_device_name": lambda: "Toy GPU",
        "get_device_capability": lambda: (9, 3),
        "get_device_properties": lambda _: types.SimpleNamespace(
            L2_cache_size=1000, total_memory=10**10
        ),
        "CUDAGraph": Graph,
        "Event": Event,
        "stream": contextlib.nullcontext,
        "memory_allocated": lambda: 0,
        "synchronize": lambda: None,
    }

    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(Worker, "kill", lambda worker: None)
    monkeypatch.setattr(Worker, "close", lambda worker: setattr(worker, "_running", None))
    monkeypatch.setattr(timing, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(timing, "spacer", lambda: lambda: gpu.spend(SPACER_US))
    monkeypatch.setattr(timing, "_capture_stream", lambda: None)
    monkeypatch.setattr(timing, "_spacers_alone", timing._spacers_alone.__wrapped__)
    monkeypatch.setattr(timing, "_other_data", timing._other_data.__wrapped__)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: gpu.now / 1e6))
    monkeypatch.setattr(machine, "CEILINGS", {"bytes_per_second": lambda: 1e8})
    monkeypatch.setattr(evaluate, "cases", lambda *_: [Toy(40, headline=False), Toy(10), Toy(20)])

    return gpu
