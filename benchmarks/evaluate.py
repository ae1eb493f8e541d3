"""Tests, benchmarks and plots: what `scripts/evaluate.sh` runs once everything is installed."""

import argparse
import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence

import torch

from benchmarks import report, results
from benchmarks.harness import machine, measure
from benchmarks.harness.case import Case
from benchmarks.harness.worker import Worker, WorkerError
from benchmarks.options import REPORTS, parse, run_tests
from benchmarks.remote import client
from benchmarks.report import tables

NO_VLLM = """\
vLLM is not installed, so this run gives our times and the ceilings, and no speed-ups. To compare,
run `pip install vllm==0.26.0` in an environment whose Torch may be replaced by 2.11."""
NOT_MEASURED_HERE = "Committed results, not measured on this machine"


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)

    if options.remote:
        return client.evaluate(options)

    if options.gpu is not None:
        os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=str(options.gpu))

    if not (gpu := torch.cuda.is_available()) and options.gpu is not None:
        sys.exit(f"--gpu must be the index of a GPU that Torch can use; got {options.gpu}.")

    if options.output == REPORTS and not gpu:
        sys.exit("Only a run on a GPU can update reports/, and Torch finds none.")

    # A file that cannot be read stops the run now, and not after the first case.
    try:
        earlier = results.load_all(options.output if gpu else REPORTS)
    except ValueError as error:
        sys.exit(f"{error}. Move it away, or choose another --output.")

    failed = [] if options.skip_tests else _test(options.tasks)

    if gpu:
        failed += _benchmark(options)
        report.write_folder(options.output)
    else:
        failed += _check_on_cpu(options.tasks)
        _redraw(earlier, options)

    print(f"\nTables: {options.output / 'results.md'}\nPlots:  {options.output / 'figures'}")
    print(f"FAILED: {'; '.join(failed)}" if failed else "All checks passed.")

    return 1 if failed else 0


def cases(tasks: Sequence[str], kind: str = "CASES") -> list[Case]:
    modules = (importlib.import_module(f"benchmarks.cases.{task}") for task in tasks)

    return [case for module in modules for case in getattr(module, kind)]


def _test(tasks: Sequence[str]) -> list[str]:
    print(f"== Testing {', '.join(tasks)}", flush=True)

    return ["the tests"] if run_tests([f"tests/operators/test_{task}.py" for task in tasks]) else []


def _check_on_cpu(tasks: Sequence[str]) -> list[str]:
    print("\n== No GPU: checking small cases in Triton's interpreter. No speed is measured.")
    failed = []

    for case in cases(tasks, "SMALL"):
        try:
            outcome = f"right, relative error {measure.check(case, torch.device('cpu'))[0]:.1g}"
        except Exception as error:
            outcome = f"FAILED: {type(error).__name__}: {error}"
            failed.append(f"{case.op} {case.name}")

        print(f"{case.op} {case.name}: {outcome}", flush=True)

    return failed


def _redraw(committed: list[results.Results], options: argparse.Namespace) -> None:
    ops = {case.op for case in cases(options.tasks)}
    runs = [
        run | {name: [row for row in run[name] if row["op"] in ops] for name in results.SECTIONS}
        for run in committed
    ]
    report.write(runs, options.output, NOT_MEASURED_HERE)
    print("\nThe tables and plots show the committed results, which are not from this machine.")


def _benchmark(options: argparse.Namespace) -> list[str]:
    chosen = [case for case in cases(options.tasks) if case.headline or not options.headline]
    stamp = machine.stamp(options.commit)

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # Its notices would split our lines.

    with contextlib.closing(Worker(options.timeout)) as worker:
        print("\n== Measuring the ceilings", flush=True)

        try:
            run = results.begin(worker.call(machine.describe) | stamp)
        except WorkerError as error:
            return [f"the ceilings ({error})"]

        print(f"== Timing {len(chosen)} cases on {run['gpu']}; new kernels compile on first use")

        for number, case in enumerate(chosen, 1):
            print(f"[{number}/{len(chosen)}] {case.op} {case.name}: ", end="", flush=True)

            try:
                row = worker.call(measure.measure, case) | stamp
            except WorkerError as error:
                run["failures"].append({"op": case.op, "case": case.name, "reason": str(error)})
                print(f"FAILED: {error}")
            else:
                row["ceiling_share"] = round(results.ceiling_share(row, run["ceilings"]), 3)
                run["rows" if case.headline else "sweep"].append(row)
                print(_progress(row))

            results.save(run, options.output)

    print("\n" + (tables.overview([run]) if importlib.util.find_spec("vllm") else NO_VLLM))

    return [f"{row['op']} {row['case']}" for row in run["failures"]]


def _progress(row: results.Row) -> str:
    rivals = [f"{name} {us / row['us']:.2f}x" for name, us in row["rivals"].items()]
    missing = [f"{name} missing" for name in row["missing"]]

    return ", ".join(
        [f"{row['us']:.1f} us", f"{row['ceiling_share']:.0%} of ceiling", *rivals, *missing]
    )


if __name__ == "__main__":
    sys.exit(main())
