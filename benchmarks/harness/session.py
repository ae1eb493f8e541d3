"""A run on a GPU: the parallel phases, then one case at a time, each saved as it ends."""

import argparse
import collections
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks import results
from benchmarks.harness import machine, steps, timing, tuner, warming
from benchmarks.harness.case import Case
from benchmarks.harness.measure import Measurement
from benchmarks.harness.pool import Pool, default_size
from benchmarks.harness.worker import Worker, WorkerError

_BY_SIDE = ("rivals", "calls", "spread_us", "eager_us", "error", "missing")
_TUNING_SECONDS, _TUNING_ROUNDS = 300, 3
_TUNED = "fp8_block_gemm", "mxfp4_grouped_gemm"  # T2 comes first, since the device decides it.
_MOST_LOSSES = 2  # Of a process, to one rival on one operator. A new process takes long to start.


@contextlib.contextmanager
def phase(title: str) -> Iterator[None]:
    print(f"\n== {title}", flush=True)
    start = time.monotonic()

    yield

    print(f"== {title} took {time.monotonic() - start:.0f} s", flush=True)


def run(cases: Sequence[Case], options: argparse.Namespace) -> list[str]:
    """Return what failed on our side. A rival's failure is only recorded."""
    reasons = warming.unavailable(cases, options.without)
    size = min(options.jobs or default_size(), len(warming.jobs(cases)))
    log = options.output / "logs" / "errors.log"
    tuning = _tune(cases, options)

    with contextlib.closing(Pool(size, options.timeout, log)) as pool:
        if not options.skip_compile:
            with phase(f"Compiling {len(cases)} cases in {size} processes"):
                seconds = warming.compile_all(pool, cases, reasons)
                print("Seconds by side:", ", ".join(f"{n} {s:.0f}" for n, s in seconds.items()))
                _print_reasons(reasons)

        if options.compile_only:
            return [f"{c.op} {c.name} ({side})" for c, side in reasons if side not in c.rivals()]

        with phase("Loading the kernels"):
            owners = warming.load(pool, cases, reasons)

        with phase(f"Timing {len(cases)} cases"):
            return _Timer(pool, reasons, options).run(cases, owners, tuning)


def _tune(cases: Sequence[Case], options: argparse.Namespace) -> dict[str, Any] | None:
    """Tune the contest's GEMMs on a chip that our rules were not measured on. Say what was done."""
    wanted = [case for op in _TUNED for case in cases if (case.suite, case.op) == ("contest", op)]

    if not wanted or options.compile_only:
        return None

    default = 0 if machine.is_hopper() else _TUNING_SECONDS

    if not (limit := default if options.tune is None else options.tune):
        return None

    with phase(f"Tuning {len(wanted)} cases for at most {limit} s"):
        searched, winners = tuner.tune(wanted, _TUNING_ROUNDS, limit, options.jobs)

    return {
        "limit_s": limit,
        "cases": len(wanted),
        "searched": len(searched),
        "winners": {f"{case.op} {case.name}": tiles._asdict() for case, tiles in winners.items()},
    }


def _print_reasons(reasons: warming.Reasons) -> None:
    names: dict[tuple[str, str], list[str]] = {}

    for (case, side), reason in reasons.items():
        names.setdefault((side, reason), []).append(f"{case.op} {case.name}")

    for (side, reason), (first, *more) in names.items():
        print(f"{side} cannot run {first}{f' and {len(more)} more' * bool(more)}: {reason}")


class _Timer:
    def __init__(self, pool: Pool, reasons: warming.Reasons, options: argparse.Namespace) -> None:
        self._pool, self._reasons, self._options = pool, reasons, options
        self._worker = pool.workers[0]
        self._losses: collections.Counter[tuple[str, str]] = collections.Counter()

    def run(
        self, cases: Sequence[Case], owners: dict[Case, Worker], tuning: dict[str, Any] | None
    ) -> list[str]:
        stamp = machine.stamp(self._options.commit)
        conditions, failed = machine.identify() | stamp | self._ceilings(), []
        conditions |= {"tuning": tuning} if tuning else {}

        for number, case in enumerate(cases, 1):
            print(f"[{number}/{len(cases)}] {case.op} {case.name}: ", end="", flush=True)
            run = results.begin(conditions | {"method": results.METHODS[case.suite]})
            start = time.monotonic()

            try:
                row = self._row(case, owners.get(case, self._worker)) | stamp
            except WorkerError as error:
                run["failures"].append({"op": case.op, "case": case.name, "reason": str(error)})
                # The contest's own cases need no graphs, so they still count where there are none.
                excused = case.suite == "portable" and timing.EmptyGraphError.__name__ in str(error)
                failed += [f"{case.op} {case.name}"] * (not excused)
                outcome = f"{'not timed' if excused else 'FAILED'}: {error}"
            else:
                row["ceiling_share"] = results.ceiling_share(row, run["ceilings"])
                run["rows" if case.headline else "sweep"].append(row)
                failed += [f"{case.op} {case.name} ({a})" for a in row.get("failed_ablations", ())]
                outcome = _progress(row)

            results.save(run, self._options.output, case.suite)
            print(f"{outcome} ({time.monotonic() - start:.1f} s)", flush=True)

        return failed

    def _ceilings(self) -> dict[str, Any]:
        found, missing = {}, {}

        for name in machine.CEILINGS:
            self._turn_to(self._worker)

            try:
                found[name] = self._call(steps.ceiling, name)
            except WorkerError as error:
                missing[name] = str(error)
                print(f"The ceiling {name} is missing: {error}")

        return {"ceilings": found, "missing_ceilings": missing}

    def _row(self, case: Case, owner: Worker) -> results.Row:
        if reason := self._reasons.get((case, "ours")):
            raise WorkerError(reason)

        self._turn_to(owner)
        self._call(steps.begin, case)

        for name in (name for name in case.rivals() if (case, name) not in self._reasons):
            if self._losses[case.op, name] >= _MOST_LOSSES:
                reason = f"not tried, after it crashed or hung on {_MOST_LOSSES} other cases"
                self._reasons[case, name] = reason
                continue

            try:
                self._call(steps.proceed, Measurement.add_rival, name, rival=name)
            except WorkerError as error:
                self._reasons[case, name] = str(error)

                # The rival took the process with it, so another starts over without that rival.
                if not self._worker.running:
                    self._losses[case.op, name] += 1

                    return self._row(case, owner)

        row = self._call(steps.proceed, Measurement.row)
        row["missing"] = self._why_not(case, list(case.rivals()))

        # These come afterwards, so that the rivals are timed under the same load without them.
        return _fastest_variants(row) | self._ablations(case)

    def _ablations(self, case: Case) -> results.Row:
        ratios, names = {}, warming.ablations(case)

        for name in (name for name in names if (case, name) not in self._reasons):
            try:
                if not self._worker.running:
                    self._turn_to(self._worker)
                    self._call(steps.begin, case)

                ratios[name] = self._call(steps.proceed, Measurement.ablated, name)
            except WorkerError as error:
                self._reasons[case, name] = str(error)

        parts = {"ablations": ratios, "failed_ablations": self._why_not(case, names)}

        return {key: part for key, part in parts.items() if part}

    def _why_not(self, case: Case, sides: list[str]) -> dict[str, str]:
        return {side: self._reasons[case, side] for side in sides if (case, side) in self._reasons}

    def _turn_to(self, worker: Worker) -> None:
        """Use this worker from now on or, if it has died, one that need not start first."""
        worker = next((w for w in (worker, self._worker, *self._pool.workers) if w.running), worker)

        if worker is not self._worker:
            self._pool.release(self._worker)
            self._worker = worker

    def _call(self, *call: Any, rival: str = "") -> Any:
        return self._pool.call(self._worker, *call, rival=rival)


def _fastest_variants(row: results.Row) -> results.Row:
    """Of the rivals named `NAME/VARIANT`, keep the fastest as `NAME`."""
    kept: dict[str, str] = {}

    for name in sorted(row["calls"], key=lambda name: row["rivals"].get(name, float("inf"))):
        kept.setdefault(name.partition("/")[0], name)

    names = {"ours": "ours"} | {variant: name for name, variant in kept.items()}

    return row | {
        key: {names[side]: value for side, value in row[key].items() if side in names}
        for key in _BY_SIDE
    }


def _progress(row: results.Row) -> str:
    share = [f"{row['ceiling_share']:.0%} of ceiling"] if row["ceiling_share"] else []
    rivals = [f"{name} {results.speed_up(row, name):.2f}x" for name in results.rivals_of([row])]
    missing = [f"{name} missing" for name in row["missing"]]
    failed = [f"FAILED with {name}" for name in row.get("failed_ablations", ())]

    return ", ".join([f"{row['us']:.1f} us", *share, *rivals, *missing, *failed])
