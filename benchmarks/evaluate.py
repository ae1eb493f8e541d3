"""Tests, benchmarks and plots: what `scripts/evaluate.sh` runs once everything is installed."""

import argparse
import fnmatch
import importlib
import importlib.util
import os
import signal
import sys
from collections.abc import Sequence

import torch

from benchmarks import contest, results
from benchmarks.harness import machine, measure, session, worker
from benchmarks.harness.case import Case
from benchmarks.options import REPORTS, parse, run_tests, tests_of
from benchmarks.remote import client
from benchmarks.results import Stored

NO_VLLM = """\
vLLM is not installed, so this run gives our times and the ceilings, and no speed-ups. To compare,
run `pip install vllm==0.36.0` in an environment whose Torch may be replaced by 2.14."""
NOT_MEASURED_HERE = "Committed results, not measured on this machine"


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)

    if options.remote:
        return client.evaluate(options)

    # A scheduler's time limit then ends the workers too, as Ctrl-C does.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)

    try:
        failed = _evaluate(options)
    except KeyboardInterrupt:
        print(f"\nStopped. What had finished is in {options.output}; --resume adds the rest.")

        return 130
    finally:
        signal.signal(signal.SIGTERM, handler)

    print(f"FAILED: {'; '.join(failed)}" if failed else "All checks passed.")

    return 1 if failed else 0


def cases(tasks: Sequence[str], kind: str = "CASES") -> list[Case]:
    modules = (importlib.import_module(f"benchmarks.cases.{task}") for task in tasks)

    return [case for module in modules for case in getattr(module, kind)]


def _evaluate(options: argparse.Namespace) -> list[str]:
    if options.gpu is not None:
        os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=str(options.gpu))

    if options.contest:
        os.environ["NTOPS_QUANT_PORTABLE"] = "1"  # It is the path that the contest's chips take.

    if not (gpu := torch.cuda.is_available()) and options.gpu is not None:
        sys.exit(f"--gpu must be the index of a GPU that Torch can use; got {options.gpu}.")

    if options.contest and not gpu:
        sys.exit(
            "--contest needs a GPU, and Torch finds none. Check that this shell has loaded the"
            " vendor's libraries, and that PYTHON names the Python with the vendor's Torch."
        )

    if options.output == REPORTS and not gpu:
        sys.exit("Only a run on a GPU can update reports/, and Torch finds none.")

    stored, chosen = results.load_or_exit(options.output if gpu else REPORTS), _chosen(options)
    chosen = _not_yet_timed(chosen, stored) if gpu and options.resume else chosen
    failed = [] if options.skip_tests or options.compile_only else _test(options.tasks)

    if not gpu:
        failed += _check_on_cpu(cases(options.tasks, "SMALL"))
    elif chosen:
        failed += session.run(chosen, options)
    else:
        print(f"{options.output} already has every case.")

    if not (options.no_report or options.compile_only):
        with session.phase("Writing the tables and plots"):
            _report(options) if gpu else _redraw(stored, chosen, options)

        page = options.output / ("contest.md" if options.contest else "results.md")
        print(f"\nTables: {page}\nPlots:  {options.output / 'figures'}")

    return failed


def _cases(options: argparse.Namespace) -> list[Case]:
    if options.contest:
        return [case for case in contest.CASES if case.op in options.tasks]

    return cases(options.tasks)


def _chosen(options: argparse.Namespace) -> list[Case]:
    """Headline cases come first, since a run that is cut off is worth most with them."""
    offered = [case for case in _cases(options) if case.headline or not options.headline]
    rivals = sorted({name.partition("/")[0] for case in offered for name in case.rivals()})

    def matches(case: Case, pattern: str) -> bool:
        return fnmatch.fnmatchcase(f"{case.op} {case.name}", pattern)

    for pattern in options.patterns:
        if not any(matches(case, pattern) for case in offered):
            example = f"{offered[0].op} {offered[0].name}"
            sys.exit(f"--case must match a chosen case, such as {example!r}; got {pattern!r}.")

    if unknown := [name for name in options.without if name not in rivals]:
        sys.exit(f"--without must name one of the rivals {rivals}; got {unknown[0]!r}.")

    chosen = [c for c in offered if any(matches(c, p) for p in options.patterns or ["*"])]

    return sorted(chosen, key=lambda case: not case.headline)


def _not_yet_timed(chosen: list[Case], stored: Stored) -> list[Case]:
    here, done = machine.identify(), set()

    for suite in {case.suite for case in chosen}:
        for run in stored[suite]:
            same_file = results.stem(run) == results.slug(here["gpu"])
            later = here | {"method": results.METHODS[suite]}

            if same_file and not results.difference(run, later, suite):
                for name in ("torch", "triton"):
                    if (then := run["versions"].get(name)) != (now := here["versions"][name]):
                        sys.exit(f"--resume needs the results' own {name}, {then}; got {now}.")

                done |= {(suite, *results.key(row)) for row in run["rows"] + run["sweep"]}

    return [case for case in chosen if (case.suite, case.op, case.name) not in done]


def _test(tasks: Sequence[str]) -> list[str]:
    with session.phase(f"Testing {', '.join(tasks)}"):
        code = run_tests(list(dict.fromkeys(map(tests_of, tasks))))

    return ["the tests"] if code else []


def _check_on_cpu(small: Sequence[Case]) -> list[str]:
    print("\n== No GPU: checking small cases in Triton's interpreter. No speed is measured.")
    failed = []

    for case in small:
        try:
            outcome = f"right, relative error {measure.check(case, torch.device('cpu'))[0]:.1g}"
        except Exception as error:
            outcome = f"FAILED: {worker.reason(error)}"
            failed.append(f"{case.op} {case.name}")

        print(f"{case.op} {case.name}: {outcome}", flush=True)

    return failed


def _report(options: argparse.Namespace) -> None:
    # Matplotlib takes seconds to import for the first time, which only a report should wait for.
    from benchmarks import report

    report.write_folder(options.output)
    stored = results.load_or_exit(options.output)

    if options.contest:
        print(report.contest.scores(stored))
    else:
        print(report.tables.overview(stored[""]) if importlib.util.find_spec("vllm") else NO_VLLM)


def _redraw(committed: Stored, chosen: Sequence[Case], options: argparse.Namespace) -> None:
    from benchmarks import report

    ops = {case.op for case in chosen}
    wanted = [
        run | {name: [r for r in run[name] if r["op"] in ops] for name in results.SECTIONS}
        for run in committed[""]
    ]
    report.write(wanted, options.output, NOT_MEASURED_HERE)
    print("The tables and plots show the committed results, which are not from this machine.")


if __name__ == "__main__":
    sys.exit(main())
