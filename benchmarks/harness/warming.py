"""The parallel phases before the timing: compile every kernel, then load it where it is timed."""

import collections
import concurrent.futures
import contextlib
import importlib.util
import itertools
import random
import time
from collections.abc import Collection, Sequence

from benchmarks.harness import steps
from benchmarks.harness.ablations import ABLATIONS
from benchmarks.harness.case import Case
from benchmarks.harness.pool import Pool
from benchmarks.harness.worker import TooSlowError, Worker, WorkerError

Job = tuple[Case, str]  # The side is "ours", a rival or an ablation.
Reasons = dict[Job, str]  # Why a side cannot run on a case.

_MOST_HANGS = 3  # Of one side of one operator. Its other cases are then left out.
_SHARE = 7  # Neighbouring cases share weights, so this many go to one worker.


def ablations(case: Case) -> list[str]:
    return list(ABLATIONS.get(case.op, ())) if case.headline and not case.suite else []


def jobs(cases: Sequence[Case]) -> list[Job]:
    return [(case, side) for case in cases for side in ("ours", *case.rivals(), *ablations(case))]


def unavailable(cases: Sequence[Case], without: Collection[str]) -> Reasons:
    reasons = {}

    for case in cases:
        for name, rival in case.rivals().items():
            if name.partition("/")[0] in without:
                reasons[case, name] = "it was left out by --without"
            elif absent := [need for need in rival.needs if not importlib.util.find_spec(need)]:
                reasons[case, name] = f"{absent[0]} is not installed"

    return reasons


def compile_all(pool: Pool, cases: Sequence[Case], reasons: Reasons) -> dict[str, float]:
    """Fill the compilers' caches, and add what fails to `reasons`. Return each side's seconds."""
    hangs: collections.Counter[tuple[str, str]] = collections.Counter()
    seconds: dict[str, float] = collections.defaultdict(float)
    again: list[Job] = []

    def run(worker: Worker, case: Case, side: str, last: bool = False) -> None:
        if hangs[case.op, side] >= _MOST_HANGS:
            reasons[case, side] = f"not tried, after {_MOST_HANGS} other cases ran out of time"

            return

        start = time.monotonic()

        try:
            pool.call(worker, steps.warm, case, side, rival=_rival(case, side))
        except WorkerError as error:
            pool.release(worker)
            hangs[case.op, side] += isinstance(error, TooSlowError)

            # The other workers may be the cause: they take memory, and write to the same caches.
            if "out of memory" in str(error) or (worker.running and not last):
                again.append((case, side))
            else:
                reasons[case, side] = str(error)

        kind = "ablations" if side in ablations(case) else side.partition("/")[0]
        seconds[kind] += time.monotonic() - start

    slow: dict[str, list[Job]] = collections.defaultdict(list)
    quick: list[Job] = []

    for case, side in (job for job in jobs(cases) if job not in reasons):
        starts_slowly = _rival(case, side) and case.rivals()[side].slow_start
        (slow[side] if starts_slowly else quick).append((case, side))

    # Neighbours would compile the same kernel at once, and want gigabytes at once.
    random.Random(0).shuffle(quick)
    firsts = {pool.submit(run, *first, True): (first, rest) for first, *rest in slow.values()}
    pending = [pool.submit(run, *job) for job in quick]

    for future in concurrent.futures.as_completed(firsts):
        first, rest = firsts[future]
        future.result()

        if first in reasons:
            reasons.update(dict.fromkeys(rest, reasons[first]))
        else:
            pending += [pool.submit(run, *job) for job in random.Random(0).sample(rest, len(rest))]

    _wait(pending)
    _wait([pool.submit(run, *job, True) for job in list(again)])

    return seconds


def load(pool: Pool, cases: Sequence[Case], reasons: Reasons) -> dict[Case, Worker]:
    """Have each case's kernels loaded by one worker, and return it. The timing reports failures."""
    owners = {}

    def run(worker: Worker, share: list[Case]) -> None:
        # One side at a time, so that only one packed copy of the weights takes memory.
        wanted = [job for job in jobs(share) if job not in reasons]
        wanted.sort(key=lambda job: _rival(*job))

        for rival, some in itertools.groupby(wanted, lambda job: _rival(*job)):
            for case, side in some:
                with contextlib.suppress(WorkerError):
                    pool.call(worker, steps.warm, case, side, True, rival=rival)

            if not rival:
                with contextlib.suppress(WorkerError):
                    pool.call(worker, steps.rehearse, min(share, key=lambda case: case.flops))

            pool.release(worker)

        owners.update(dict.fromkeys(share, worker))

    working = [case for case in cases if (case, "ours") not in reasons]
    groups = [list(group) for _, group in itertools.groupby(working, lambda case: case.op)]
    shares = [group[i : i + _SHARE] for group in groups for i in range(0, len(group), _SHARE)]
    shares.sort(key=lambda share: -len(jobs(share)))
    _wait([pool.submit(run, share) for share in shares])

    return owners


def _rival(case: Case, side: str) -> str:
    return side if side in case.rivals() else ""


def _wait(futures: Sequence[concurrent.futures.Future[None]]) -> None:
    for future in futures:
        future.result()
