"""Searches the tiles next to a case's own, and stores those that win on an unknown device."""

import concurrent.futures
import contextlib
import functools
import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks import results
from benchmarks.harness import measure, pool, timing
from benchmarks.harness.ablations import replaced
from benchmarks.harness.case import Case, Protocol
from benchmarks.harness.worker import Worker, WorkerError
from ntops_quant import tuning
from ntops_quant.runtime import fallbacks, mode
from ntops_quant.tuning import stored

_WATCHDOG = 120  # Seconds.
_GAIN = 0.97  # A smaller gain may be noise.
_EAGER = Protocol(warm_up=20, calls=100, rounds=5)

# Not `block_k`: a row's bits may depend on it, and must not change with the number of rows.
_SEARCHED = ("block", "chunk", "warps", "stages", "splits", "band", "swap", "ahead", "widened")


def neighbours(tiles: Any) -> list[Any]:
    def values(field: str, value: Any) -> tuple[Any, ...]:
        if isinstance(value, bool):
            return (not value,)

        near = (value - 1, value + 1) if field == "stages" else (value // 2, value * 2)

        return tuple(filter(None, near))

    return [
        tiles._replace(**{field: other})
        for field, value in tiles._asdict().items()
        if field.startswith(_SEARCHED) and field != "block_k"
        for other in values(field, value)
    ]


def search(start: Any, times: Callable[[list[Any]], dict[Any, float]], rounds: int) -> Any:
    """Move to the fastest neighbour while it gains. `times` leaves out the tiles that fail."""
    best, tried = start, {start}

    for _ in range(rounds):
        fresh = [tiles for tiles in neighbours(best) if tiles not in tried]
        tried.update(fresh)
        found = times([best, *fresh])
        winner = min(found, key=found.__getitem__, default=best)

        if winner == best or found[winner] > _GAIN * found.get(best, float("inf")):
            break

        best = winner

    return best


def chosen(case: Case, device: torch.device) -> tuple[Any, tuple[Any, ...] | None]:
    """Return a case's tiles, and under which arguments its rule looks for a stored winner."""
    rule, winner, choices, asked = getattr(tuning, case.rule), stored.winner, [], []

    def choose(*arguments: Any) -> Any:
        choices.append(rule(*arguments))

        return choices[-1]

    def ask(kind: Any, *arguments: Any) -> Any:
        asked.append(arguments)

        return winner(kind, *arguments)

    run = case.ours(case.inputs(0, device))

    with (
        replaced(tuning, case.rule, choose),
        replaced(stored, "winner", ask),
        mode.only(mode.Mode.COMPILE),
    ):
        run.call()

    return choices[0], asked[0] if len(asked) == len(choices) == 1 and asked[0][0].name else None


class Outcome(NamedTuple):
    searched: list[Case]
    winners: dict[Case, Any]  # The tiles that were stored.


def tune(
    cases: Sequence[Case], rounds: int, seconds: float = math.inf, jobs: int | None = None
) -> Outcome:
    """Take the cases in order. After `seconds`, any step that still runs is ended."""
    outcome = Outcome([], {})

    with _Workers.open(jobs or pool.default_size(), seconds) as workers:
        # One stored winner serves several cases, such as two dtypes, and must be right for all.
        groups: dict[Any, list[Case]] = {}

        for case, found in zip(cases, workers.each(_start, cases), strict=True):
            if isinstance(found, str):
                print(f"{case.op} {case.name} is not tuned: {found}", flush=True)
            else:
                groups.setdefault((*found, None if found[1] else case), []).append(case)

        for (start, key, _), group in groups.items():
            if workers.left <= 0:
                break

            names = "; ".join(case.name for case in group)
            print(f"{group[0].op} {names}, in us for {start._fields}", flush=True)
            best = search(start, functools.partial(_times, workers, group), rounds)
            outcome.searched.extend(group)

            if key and best != start:
                stored.store(best, *key)
                outcome.winners.update(dict.fromkeys(group, best))
                print(f"  Stored {best} in {stored.path(key[0])}", flush=True)

    return outcome


class _Workers:
    def __init__(self, threads: concurrent.futures.Executor, seconds: float) -> None:
        self.free: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._threads, self._end = threads, time.monotonic() + seconds

    @classmethod
    @contextlib.contextmanager
    def open(cls, count: int, seconds: float) -> Iterator["_Workers"]:
        with concurrent.futures.ThreadPoolExecutor(count) as threads, contextlib.ExitStack() as up:
            workers = cls(threads, seconds)
            up.callback(setattr, workers, "_end", 0)

            for _ in range(count):
                workers.free.put(up.enter_context(contextlib.closing(Worker(_WATCHDOG))))

            yield workers

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def each(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Return each item's result or, as text, why there is none."""
        return list(self._threads.map(functools.partial(self._call, function), items))

    def _call(self, *job: Any) -> Any:
        worker = self.free.get()
        worker.timeout = min(_WATCHDOG, self.left)

        try:
            return worker.call(*job) if worker.timeout > 0 else "the time for tuning is over"
        except WorkerError as error:
            return str(error)
        finally:
            self.free.put(worker)


def _times(workers: _Workers, cases: Sequence[Case], candidates: list[Any]) -> dict[Any, float]:
    """Compile and check the tiles in parallel, then time those that are right."""
    failures = workers.each(functools.partial(_check, cases), candidates)
    right = [tiles for tiles, failure in zip(candidates, failures, strict=True) if not failure]
    (found,) = workers.each(functools.partial(_time, cases), [right])
    found = dict.fromkeys(right, found) if isinstance(found, str) else found

    for tiles, failure in zip(candidates, failures, strict=True):
        print(f"  {tuple(tiles)}: {failure or found[tiles]}", flush=True)

    return {tiles: us for tiles, us in found.items() if isinstance(us, float)}


def _start(case: Case) -> tuple[Any, tuple[Any, ...] | None]:
    return chosen(case, timing.DEVICE)


def _taking(case: Case, tiles: Any) -> contextlib.AbstractContextManager[None]:
    return replaced(tuning, case.rule, lambda *_: tiles)


def _check(cases: Sequence[Case], tiles: Any) -> str | None:
    fallbacks.reported.clear()

    try:
        for case in cases:
            with _taking(case, tiles):
                measure.check(case, timing.DEVICE)
    except Exception as error:
        torch.cuda.synchronize()  # After a fault this raises, and the worker is replaced.

        return f"{type(error).__name__}: {error}".splitlines()[0][:120]
    finally:
        torch.cuda.empty_cache()

    # If the compiler refused these tiles, a plainer kernel has run in their place.
    return fallbacks.reported[0][:120] if fallbacks.reported else None


def _time(cases: Sequence[Case], candidates: Sequence[Any]) -> dict[Any, float]:
    """Return the mean over the cases, each timed by its own suite's method."""
    each = [
        (_eager if results.METHODS[case.suite] == results.EAGER else _in_graphs)(case, candidates)
        for case in cases
    ]

    return {t: round(sum(times[t].median for times in each) / len(each), 2) for t in candidates}


def _eager(case: Case, candidates: Sequence[Any]) -> dict[Any, timing.Time]:
    call = case.ours(case.inputs(0, timing.DEVICE)).call
    times: dict[Any, timing.Time] = {}

    for tiles in candidates:
        with _taking(case, tiles):
            times |= timing.contest_us({tiles: call}, _EAGER)

    return times


def _in_graphs(case: Case, candidates: Sequence[Any]) -> dict[Any, timing.Time]:
    calls, graphs = [case.ours(inputs).call for inputs in measure.input_sets(case)], {}

    for tiles in candidates:
        with _taking(case, tiles):
            graphs[tiles] = timing.Graph(calls)

    return timing.device_us(graphs)
