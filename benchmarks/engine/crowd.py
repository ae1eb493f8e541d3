"""Starts engines side by side, and hands over each model's as soon as they are all up."""

import concurrent.futures
import contextlib
import os
import signal
from collections.abc import Generator, Iterable
from pathlib import Path

from benchmarks.engine import side
from benchmarks.harness.worker import Worker

Starts = dict[str, concurrent.futures.Future[Worker]]


def started(
    models: dict[str, dict[str, str]], logs: Path, timeout: float
) -> Generator[tuple[str, Starts], None, None]:
    """Yield each model with how its sides' starts ended. `models` has each side's operators.

    Until the next one is asked for, the engines that are still starting are stopped, so that they
    take neither the GPU nor a core from those that are timed.
    """
    workers = {(name, s): Worker(timeout) for name in models for s in models[name]}
    starting: dict[tuple[str, str], int] = {}

    def start(name: str, s: str) -> Worker:
        try:
            starting[name, s] = workers[name, s].call(os.getpid)
            workers[name, s].call(side.start, name, models[name][s], logs / f"{name}-{s}.log")
        finally:
            starting.pop((name, s), None)

        return workers[name, s]

    with concurrent.futures.ThreadPoolExecutor(len(workers)) as pool, contextlib.ExitStack() as up:
        for worker in workers.values():
            up.callback(worker.close)

        waiting = {name: {s: pool.submit(start, name, s) for s in models[name]} for name in models}

        while waiting:
            busy = {future for starts in waiting.values() for future in starts.values()}
            busy = {future for future in busy if not future.done()}

            if not (ready := [name for name in waiting if busy.isdisjoint(waiting[name].values())]):
                concurrent.futures.wait(busy, return_when=concurrent.futures.FIRST_COMPLETED)
                continue

            _send(signal.SIGSTOP, stopped := list(starting.values()))
            yield ready[0], waiting.pop(ready[0])
            _send(signal.SIGCONT, stopped)

            for s in models[ready[0]]:
                workers[ready[0], s].close()


def _send(number: int, processes: Iterable[int]) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)
