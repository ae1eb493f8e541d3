"""Runs models in vLLM with and without the plugin, and compares log-probabilities and speed."""

import concurrent.futures
import contextlib
import importlib.util
import re
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import options, report, results
from benchmarks.engine import side
from benchmarks.engine.models import MODELS
from benchmarks.harness import machine
from benchmarks.harness.worker import Worker, WorkerError

SIDES = {"stock": "", "ours": "all"}


def main() -> int:
    parser = options.Parser(prog="python -m benchmarks.engine", description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    options.add_common(parser, timeout=900)
    chosen = options.checked(parser, parser.parse_args())
    results.load_or_exit(chosen.output)

    if not (torch.cuda.is_available() and importlib.util.find_spec("vllm")):
        parser.error("this needs a GPU and vLLM")

    logs, stamp = chosen.output / "logs", machine.stamp(chosen.commit)
    logs.mkdir(parents=True, exist_ok=True)
    run = results.begin(machine.identify() | stamp)
    memory = torch.cuda.get_device_properties("cuda").total_memory

    for names in _batches(dict.fromkeys(chosen.model or MODELS), 0.95 * memory / 1e9):
        print(f"== Starting {', '.join(names)}, which takes minutes. Logs: {logs}", flush=True)

        with _engines(names, logs, chosen.timeout) as starts:
            for name in names:
                try:
                    workers = {s: starts[name, s].result() for s in _sides(name)}
                    run["rows"].append(_compare(name, workers, logs) | stamp)
                except WorkerError as error:
                    run["failures"].append({"op": name, "case": "engine", "reason": str(error)})

                results.save(run, chosen.output, "engine")

    report.write_folder(chosen.output)
    failed = [f"{row['op']} ({row['reason']})" for row in run["failures"]]
    print(f"FAILED: {'; '.join(failed)}" if failed else "All checks passed.")

    return 1 if failed else 0


def _sides(name: str) -> dict[str, str]:
    return SIDES | ({"control": SIDES["stock"]} if MODELS[name].control else {})


def _batches(names: Iterable[str], gigabytes: float) -> list[list[str]]:
    """Group the models whose engines fit on the GPU together."""
    batches: list[list[str]] = []

    for name in names:
        joined = [*batches[-1], name] if batches else []

        if joined and sum(MODELS[n].gigabytes * len(_sides(n)) for n in joined) <= gigabytes:
            batches[-1] = joined
        else:
            batches.append([name])

    return batches


@contextlib.contextmanager
def _engines(
    names: list[str], logs: Path, timeout: float
) -> Iterator[dict[tuple[str, str], concurrent.futures.Future[Worker]]]:
    """Start the engines side by side. Yield how each start ended, by model and side."""

    def start(name: str, s: str) -> Worker:
        workers[name, s].call(side.start, name, _sides(name)[s], logs / f"{name}-{s}.log")

        return workers[name, s]

    workers = {(name, s): Worker(timeout) for name in names for s in _sides(name)}

    with concurrent.futures.ThreadPoolExecutor(len(workers)) as pool, contextlib.ExitStack() as up:
        for worker in workers.values():
            up.callback(worker.close)

        starts = {key: pool.submit(start, *key) for key in workers}
        concurrent.futures.wait(starts.values())

        yield starts


def _compare(name: str, workers: dict[str, Worker], logs: Path) -> dict[str, Any]:
    choices = workers["stock"].call(side.choices)

    for worker in workers.values():
        worker.call(side.adopt, choices)

    agreement = _agreement(workers["stock"], workers["ours"])
    print(f"{name}: log-probabilities {agreement}", flush=True)
    rounds = MODELS[name].rounds
    workloads = {title: _throughput(workers, w, rounds) for title, w in side.WORKLOADS.items()}

    # The profiler comes last, since it slows later launches.
    for title, workload in side.WORKLOADS.items():
        for s in SIDES:
            busy, kernels = workers[s].call(side.profile, workload)
            workloads[title]["busy_us_per_token"][s] = round(busy * 1e6 / workload.tokens, 3)
            workloads[title]["our_kernels"][s] = _ours_among(kernels, busy)

            with (logs / "profiles.log").open("a") as log:
                print(f"\n{name}, {title}, {s}: {busy * 1e3:.2f} ms", file=log)

                for kernel in sorted(kernels, key=lambda kernel: -kernels[kernel])[:25]:
                    print(f"{kernels[kernel] * 1e3:9.2f} {kernel[:110]}", file=log)

        print(f"{name}, {title}: {workloads[title]}", flush=True)

    seen = {s: {k for w in workloads.values() for k in w["our_kernels"][s]} for s in SIDES}

    if seen["stock"] or not seen["ours"] >= set(MODELS[name].kernels):
        raise WorkerError(f"expected {MODELS[name].kernels} on our side alone; got {seen}")

    # Stock vLLM's decode and prefill disagree too: they round apart, and some routes then flip.
    if not max(agreement["prefill"], agreement["decode"]) <= 2 * agreement["stock"] + 0.02:
        raise WorkerError(f"the log-probabilities disagree: {agreement}")

    layers = MODELS[name].changes["num_hidden_layers"]

    return {"op": name, "layers": layers, "agreement": agreement, "workloads": workloads}


def _agreement(stock: Worker, ours: Worker) -> dict[str, float]:
    """Return mean distances from stock vLLM's prefill, and the spread of its log-probabilities."""

    def distance(got: list[list[float]], want: list[list[float]]) -> float:
        return float((torch.tensor(got) - torch.tensor(want)[:, -len(got[0]) :]).abs().mean())

    sequences, decoded = ours.call(side.continuations)
    own_sequences, own_decoded = stock.call(side.continuations)
    scores = stock.call(side.score, sequences)
    figures = {
        "prefill": distance(ours.call(side.score, sequences), scores),
        "decode": distance(decoded, scores),
        "stock": distance(own_decoded, stock.call(side.score, own_sequences)),
        "spread": float(torch.tensor(scores).std()),
    }

    return {name: round(value, 4) for name, value in figures.items()}


def _throughput(workers: dict[str, Worker], workload: side.Workload, count: int) -> dict[str, Any]:
    rounds = [[w.call(side.seconds, workload) for w in workers.values()] for _ in range(count)]
    rates = {
        s: sorted(round(workload.tokens / time, 1) for time in times)
        for s, times in zip(workers, zip(*rounds, strict=True), strict=True)
    }

    return {
        "tokens_per_second": {s: statistics.median(values) for s, values in rates.items()},
        "spread": {s: [values[1], values[-2]] for s, values in rates.items()},
        "busy_us_per_token": {},
        "our_kernels": {},
    }


def _ours_among(kernels: dict[str, float], busy: float) -> dict[str, float]:
    """Return each of our kernels' share of the time. They are named after their files."""
    files = [path.stem for path in options.ROOT.glob("ntops_quant/kernels/**/*.py")]

    return {
        kernel: round(seconds / busy, 4)
        for kernel, seconds in kernels.items()
        if re.fullmatch("|".join(files), kernel)
    }


if __name__ == "__main__":
    sys.exit(main())
