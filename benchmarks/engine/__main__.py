"""Runs models in vLLM with and without the plugin, and compares log-probabilities and speed."""

import contextlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from benchmarks import options, report, results
from benchmarks.engine import crowd, side
from benchmarks.engine.models import MODELS, Model
from benchmarks.harness import machine
from benchmarks.harness.worker import Worker, WorkerError

SIDES = "stock", "ours"

_OURS = {"list_tiles", "sum_splits", "sum_gated_splits", "sort_count", "sort_scan", "sort_place"}
_OURS = _OURS.union({"fp8_quant_per_group"}, *(model.kernels for model in MODELS.values()))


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
    begin = time.monotonic()

    for names in _batches(dict.fromkeys(chosen.model or MODELS), 0.95 * memory / 1e9):
        print(f"== Starting {', '.join(names)}, which takes minutes. Logs: {logs}", flush=True)

        engines = crowd.started({name: _sides(name) for name in names}, logs, chosen.timeout)

        with contextlib.closing(engines):
            for name, starts in engines:
                print(f"== {name}, after {time.monotonic() - begin:.0f} s", flush=True)

                try:
                    workers = {s: start.result() for s, start in starts.items()}
                    run["rows"].append(_compare(name, workers, logs) | stamp)
                except WorkerError as error:
                    run["failures"].append({"op": name, "case": "engine", "reason": str(error)})
                    print(f"{name} failed: {error}", flush=True)

                results.save(run, chosen.output, "engine")

    report.write_folder(chosen.output)
    failed = [f"{row['op']} ({row['reason']})" for row in run["failures"]]
    print(f"FAILED: {'; '.join(failed)}" if failed else "All checks passed.")

    return 1 if failed else 0


def _sides(name: str) -> dict[str, str]:
    """Return the plugin's switch for each engine."""
    model = MODELS[name]

    return {"stock": "", "ours": model.operators} | ({"control": ""} if model.control else {})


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


def _compare(name: str, workers: dict[str, Worker], logs: Path) -> dict[str, Any]:
    model, choices = MODELS[name], workers["stock"].call(side.choices)

    for worker in workers.values():
        worker.call(side.adopt, choices)

    sequences, decoded = workers["ours"].call(side.continuations)
    scores = workers["stock"].call(side.score, sequences)
    own_sequences, own_decoded = workers["stock"].call(side.continuations)
    agreement = {
        "prefill": _distance(workers["ours"].call(side.score, sequences), scores),
        "decode": _distance(decoded, scores),
        "stock": _distance(own_decoded, workers["stock"].call(side.score, own_sequences)),
        "spread": round(float(torch.tensor(scores).std()), 4),
    }
    print(f"{name}: log-probabilities {agreement}", flush=True)
    loads, workloads = side.workloads(model.decoded) if model.rounds else {}, {}

    for title, workload in loads.items():
        workloads[title] = _throughput(workers, workload, model.rounds)
        print(f"{name}, {title}: {workloads[title]['tokens_per_second']}", flush=True)

    # The profiler comes after the timing, since it slows later launches.
    seen: dict[str, set[str]] = {s: set() for s in SIDES}

    for title, workload in (loads or {"untimed": side.Workload(16, 64, 4)}).items():
        for s in SIDES:
            busy, ours = _profile(workers[s], workload, logs, f"{name}, {title}, {s}")
            seen[s] |= set(ours)

            if loads:
                workloads[title]["busy_us_per_token"][s] = round(busy * 1e6 / workload.tokens, 3)
                workloads[title]["our_kernels"][s] = ours

    if workers["ours"].call(side.mix_up_experts):
        agreement["wrong"] = _distance(workers["ours"].call(side.score, sequences), scores)

    row = {"op": name, "layers": model.layers, "agreement": agreement, "workloads": workloads}
    row["untimed"] = _untimed(model)
    print(row, flush=True)

    if seen["stock"] or not seen["ours"] >= set(model.kernels):
        raise WorkerError(f"expected {model.kernels} on our side alone; got {seen}")

    _check(agreement, model.allowance)

    return row


def _untimed(model: Model) -> dict[str, str]:
    """Return the kernels that stock would pick and lacks, and where it would pick them."""
    if "weight_block_size" not in model.quantization or importlib.util.find_spec("flashinfer"):
        return {}

    return {"flashinfer": "for FP8 linear layers below 32 rows"}


def _distance(got: list[list[float]], want: list[list[float]]) -> float:
    gaps = torch.tensor(got) - torch.tensor(want)[:, -len(got[0]) :]

    return round(float(gaps.abs().mean()), 4)


def _check(agreement: dict[str, float], allowance: float) -> None:
    # Stock vLLM's decode and prefill disagree too: they round apart, and some routes then flip.
    bound = 2 * agreement["stock"] + allowance

    if not all(agreement[key] <= bound for key in ("prefill", "decode")):
        raise WorkerError(f"the log-probabilities disagree: {agreement}")

    if "wrong" in agreement and not agreement["wrong"] > max(bound, 2 * agreement["prefill"]):
        raise WorkerError(f"the wrong experts agree nearly as well: {agreement}")


def _throughput(workers: dict[str, Worker], workload: side.Workload, count: int) -> dict[str, Any]:
    rounds = [[w.call(side.seconds, workload) for w in workers.values()] for _ in range(count)]
    rates = {
        s: sorted(round(workload.tokens / seconds, 1) for seconds in times)
        for s, times in zip(workers, zip(*rounds, strict=True), strict=True)
    }

    return {
        "tokens_per_second": {s: statistics.median(values) for s, values in rates.items()},
        "spread": {s: [values[1], values[-2]] for s, values in rates.items()},
        "busy_us_per_token": {},
        "our_kernels": {},
    }


def _profile(
    worker: Worker, workload: side.Workload, logs: Path, title: str
) -> tuple[float, dict[str, float]]:
    """Return the seconds in which some kernel ran, and each of our kernels' share of them."""
    busy, kernels = worker.call(side.profile, workload)

    with (logs / "profiles.log").open("a") as log:
        print(f"\n{title}: {busy * 1e3:.2f} ms", file=log)

        for kernel in sorted(kernels, key=lambda kernel: -kernels[kernel])[:25]:
            print(f"{kernels[kernel] * 1e3:9.2f} {kernel[:110]}", file=log)

    return busy, {name: round(kernels[name] / busy, 4) for name in kernels if name in _OURS}


if __name__ == "__main__":
    sys.exit(main())
