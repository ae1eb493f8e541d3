"""Times the neighbours of each case's tiles: `python -m benchmarks.tune TASK`.

It changes nothing. Turn what it finds into a rule in `ntops_quant/tuning/__init__.py`.
"""

import argparse
import concurrent.futures
import contextlib
import os
import queue
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from benchmarks import evaluate, options
from benchmarks.harness import measure, timing
from benchmarks.harness.ablations import replaced
from benchmarks.harness.case import Case
from benchmarks.harness.worker import Worker, WorkerError
from ntops_quant import tuning

_WATCHDOG = 120  # Seconds.


def sweep(candidates: Mapping[Case, Sequence[Any]]) -> None:
    """Compile and check all the tiles in parallel, then time each case's in turn."""
    workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    count = min(os.cpu_count() or 1, 16)

    def passes(job: tuple[Case, Any]) -> bool:
        worker = workers.get()

        try:
            failure = worker.call(_check, *job)
        except WorkerError as error:
            failure = str(error)
        finally:
            workers.put(worker)

        if failure:
            print(f"{job[0].op} {job[0].name} {tuple(job[1])}: {failure}", flush=True)

        return not failure

    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(count) as pool:
        for _ in range(count):
            workers.put(stack.enter_context(contextlib.closing(Worker(_WATCHDOG))))

        jobs = [(case, tiles) for case, options in candidates.items() for tiles in options]
        right = [job for job, passed in zip(jobs, pool.map(passes, jobs), strict=True) if passed]
        worker = workers.get()

        for case in candidates:
            try:
                times = worker.call(_time, case, [tiles for owner, tiles in right if owner == case])
            except WorkerError as error:
                print(f"{case.op} {case.name}: {error}", flush=True)
            else:
                ranking = " ".join(f"{tiles}={us:.2f}" for us, tiles in sorted(times))
                print(f"{case.op} {case.name}: {ranking}", flush=True)


def _neighbours(case: Case) -> list[Any]:
    """Return the rule's own choice, and that choice with each field halved or doubled."""
    rule, chosen = getattr(tuning, case.rule), []

    def record(*arguments: Any) -> Any:
        chosen.append(rule(*arguments))

        return chosen[-1]

    with replaced(tuning, case.rule, record):
        case.ours(case.inputs(0, torch.device("cuda"))).call()

    tiles = chosen[0]

    return [tiles] + [
        tiles._replace(**{field: size})
        for field, value in tiles._asdict().items()
        if type(value) is int
        for size in ((value - 1, value + 1) if field == "stages" else (value // 2, value * 2))
        if size
    ]


def _check(case: Case, tiles: Any) -> str | None:
    try:
        with replaced(tuning, case.rule, lambda *_: tiles):
            measure.check(case, torch.device("cuda"))
    except Exception as error:
        torch.cuda.synchronize()  # After a fault this raises, and the worker is replaced.

        return f"{type(error).__name__}: {error}".splitlines()[0][:120]
    finally:
        torch.cuda.empty_cache()

    return None


def _time(case: Case, candidates: Sequence[Any]) -> list[tuple[float, str]]:
    calls = [case.ours(inputs).call for inputs in measure.input_sets(case)]
    graphs = {}

    for tiles in candidates:
        with replaced(tuning, case.rule, lambda *_, tiles=tiles: tiles):
            graphs[str(tuple(tiles)).replace(" ", "")] = timing.Graph(calls)

    return [(time.median, tiles) for tiles, time in timing.device_us(graphs).items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=options.task)
    task = parser.parse_args().task

    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU, and Torch finds none")

    sweep({case: _neighbours(case) for case in evaluate.cases([task])})
