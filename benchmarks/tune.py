"""Searches for better tiles: `python -m benchmarks.tune TASK`.

From each case's tiles, it times those with one field halved or doubled, and goes on from the best.
On a device without rules of its own it stores the winners of T1 and T2, and the package then uses
them. Elsewhere it only prints the times, from which to improve a rule in `ntops_quant/tuning/`.
"""

import argparse
import concurrent.futures
import contextlib
import fnmatch
import functools
import os
import queue
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks import contest, evaluate, options
from benchmarks.harness import measure, timing
from benchmarks.harness.ablations import replaced
from benchmarks.harness.case import Case
from benchmarks.harness.worker import Worker, WorkerError
from ntops_quant import tuning
from ntops_quant.runtime import mode
from ntops_quant.tuning import stored

_WATCHDOG = 120  # Seconds.
_GAIN = 0.97  # A smaller gain may be noise.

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


def tune(cases: Sequence[Case], rounds: int) -> None:
    workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    count = min(os.cpu_count() or 1, 16)

    def call(*job: Any) -> Any:
        worker = workers.get()

        try:
            return worker.call(*job)
        except WorkerError as error:
            return str(error)
        finally:
            workers.put(worker)

    def times(case: Case, candidates: list[Any]) -> dict[Any, float]:
        """Compile and check the tiles in parallel, then time those that are right."""
        failures = list(pool.map(lambda tiles: call(_check, case, tiles), candidates))
        right = [tiles for tiles, failure in zip(candidates, failures, strict=True) if not failure]
        found = call(_time, case, right)
        found = dict.fromkeys(right, found) if isinstance(found, str) else found

        for tiles, failure in zip(candidates, failures, strict=True):
            print(f"  {tuple(tiles)}: {failure or found[tiles]}", flush=True)

        return {tiles: us for tiles, us in found.items() if isinstance(us, float)}

    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(count) as pool:
        for _ in range(count):
            workers.put(stack.enter_context(contextlib.closing(Worker(_WATCHDOG))))

        for case in cases:
            start, key = chosen(case, timing.DEVICE)
            print(f"{case.op} {case.name}, in us for {start._fields}", flush=True)
            best = search(start, functools.partial(times, case), rounds)

            if key and best != start:
                stored.store(best, *key)
                print(f"  Stored {best} in {stored.path(key[0])}", flush=True)


def _check(case: Case, tiles: Any) -> str | None:
    try:
        with replaced(tuning, case.rule, lambda *_: tiles):
            measure.check(case, timing.DEVICE)
    except Exception as error:
        torch.cuda.synchronize()  # After a fault this raises, and the worker is replaced.

        return f"{type(error).__name__}: {error}".splitlines()[0][:120]
    finally:
        torch.cuda.empty_cache()

    return None


def _time(case: Case, candidates: Sequence[Any]) -> dict[Any, float]:
    calls = [case.ours(inputs).call for inputs in measure.input_sets(case)]
    graphs = {}

    for tiles in candidates:
        with replaced(tuning, case.rule, lambda *_, tiles=tiles: tiles):
            graphs[tiles] = timing.Graph(calls)

    return {tiles: round(time.median, 2) for tiles, time in timing.device_us(graphs).items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("task", type=options.task)
    parser.add_argument("--contest", action="store_true", help="take the contest's cases")
    parser.add_argument("--case", default="*", metavar="PATTERN", help="only the cases so named")
    parser.add_argument("--rounds", type=int, default=3, help="the most moves for a case (3)")
    given = parser.parse_args()

    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU, and Torch finds none")

    every = contest.CASES if given.contest else evaluate.cases([given.task])
    named = [c for c in every if fnmatch.fnmatch(c.name, given.case)]
    cases = [case for case in named if case.op == given.task or not given.contest]

    if not cases:
        parser.error(f"no case of {given.task} matches {given.case!r}")

    tune(cases, given.rounds)
