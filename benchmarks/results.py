"""The result files, `results/<gpu>.json`, and the figures that follow from them.

`docs/evaluation.md` describes the format.
"""

import itertools
import json
import os
import re
import statistics
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import result_format

FORMAT = 1
SECTIONS = ("rows", "sweep", "failures")

# The method of each suite's folder under `results/`. A file that names none is back to back.
SPACED, EAGER, BACK_TO_BACK = "spaced", "eager", "back-to-back"
METHODS = {"": SPACED, "contest": EAGER, "portable": SPACED}
KINDS = (*METHODS, "engine", "perplexity")
_WITHOUT_VLLM = "portable", "perplexity"

# An eager row keeps the time of `add_` on one element among its rivals', though it is none.
FLOOR = "add_"

Results = dict[str, Any]
Row = dict[str, Any]
Stored = dict[str, list[Results]]  # By kind.


class Summary(NamedTuple):
    mean: float  # Geometric.
    worst: float


class Ranked(NamedTuple):
    ratio: float  # The speed-up over the case's fastest rival.
    rival: str
    row: Row

    @property
    def lost(self) -> bool:
        return round(self.ratio, 2) < 1


def slug(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-")


def method(results: Results) -> str:
    return results.get("method", BACK_TO_BACK)


def title(results: Results) -> str:
    """A run that was set aside also names its vLLM, which may be all that tells it apart."""
    vllm = results["versions"].get("vllm") if "-vllm-" in stem(results) else None

    return f"{results['gpu']} ({method(results)}{f', vLLM {vllm}' if vllm else ''})"


def stem(results: Results) -> str:
    """Return the name of the run's file, which also ends the names of its figures."""
    return results.get("file") or slug(results["gpu"])


def begin(conditions: dict[str, Any]) -> Results:
    """Return a run that has no cases yet."""
    return conditions | {name: [] for name in SECTIONS}


def load(path: Path) -> Results:
    """Raise a `ValueError` of one line if the file is not whole."""
    try:
        results = json.loads(path.read_text(encoding="utf-8-sig"))

        if (found := results.get("format") if isinstance(results, dict) else None) != FORMAT:
            raise ValueError(f"it must have format {FORMAT}; got {found!r}")

        result_format.check(results, path.parent.name)
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is not a result file: {error}") from None

    results.pop("file", None)

    return results if path.stem == slug(results["gpu"]) else results | {"file": path.stem}


def load_all(folder: Path, kind: str = "") -> list[Results]:
    """The operators' results lie in `results/`, and those of another `kind` in a folder there."""
    paths = (folder / "results" / kind).glob("*.json")

    return [load(path) for path in sorted(paths, key=lambda path: path.stem)]


def load_or_exit(folder: Path) -> Stored:
    """Read every kind. A command calls this first, so that a bad file stops it before any work."""
    try:
        return {kind: load_all(folder, kind) for kind in KINDS}
    except ValueError as error:
        raise SystemExit(f"{error}. Mend it, or move it away.") from None


def current(runs: list[Results]) -> list[Results]:
    """Leave out the runs that `save` has set aside for a later one on the same GPU."""
    fresh = [run for run in runs if "file" not in run]

    return fresh + [run for run in runs if all(run["gpu"] != other["gpu"] for other in fresh)]


def without(results: Results, ops: Collection[str]) -> Results:
    return results | {name: [r for r in results[name] if r["op"] not in ops] for name in SECTIONS}


def save(results: Results, folder: Path, kind: str = "") -> None:
    """Write a run into its GPU's file, where its cases replace their earlier rows and no others.

    A file of another method or another vLLM is renamed first, and stays whole.
    """
    path = folder / "results" / kind / f"{slug(results['gpu'])}.json"
    merged = {"format": FORMAT} | results
    merged.pop("file", None)

    if path.exists():
        if apart := difference(earlier := load(path), results, kind):
            names = (f"{path.stem}-{slug(apart)}{end}.json" for end in _endings())
            path.rename(next(p for p in map(path.with_name, names) if not p.exists()))
        else:
            merged |= {name: _merged(earlier, results, name) for name in SECTIONS}

    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".part").write_text(json.dumps(merged, indent=1) + "\n", encoding="utf-8")
    os.replace(path.with_suffix(".part"), path)


def difference(earlier: Results, later: Results, kind: str) -> str | None:
    """Name what keeps an earlier run's rows from standing under a later one's heading."""
    if method(earlier) != method(later):
        return method(earlier)

    then, now = (run["versions"].get("vllm") for run in (earlier, later))

    if then != now and kind not in _WITHOUT_VLLM:
        return f"vLLM {then}" if then else "without vLLM"

    return None


def _endings() -> Iterable[str]:
    return itertools.chain([""], (f"-{number}" for number in itertools.count(2)))


def _merged(earlier: Results, results: Results, section: str) -> list[Row]:
    fresh = {key(row): row for row in results[section]}
    moved = {key(row) for name in SECTIONS for row in results[name]} - set(fresh)
    kept = {key(row): row for row in earlier[section] if key(row) not in moved}

    return list((kept | fresh).values())


def key(row: Row) -> tuple[str, str]:
    # A whole model's row has no case, though its failure has.
    return row["op"], row.get("case", "engine")


def ceiling_share(row: Row, ceilings: dict[str, float]) -> float | None:
    """Divide the least time that memory or the tensor cores allow by our time."""
    if "bytes_per_second" not in ceilings:
        return None

    rate = ceilings.get(f"{row['arithmetic']}_flops_per_second")
    least = max(row["bytes"] / ceilings["bytes_per_second"], row["flops"] / rate if rate else 0)

    return round(least / (row["us"] * 1e-6), 3)


def operators(results: Results) -> list[str]:
    """Matrix products come first, whichever operators were run last."""
    rows = sorted(results["rows"] + results["sweep"], key=lambda row: not row["flops"])

    return list(dict.fromkeys(row["op"] for row in rows))


def models(results: Results) -> list[Row]:
    return sorted(results["rows"], key=lambda row: row["op"].lower())


def timed_models(results: Results) -> list[Row]:
    """The others are run for their log-probabilities alone."""
    return [row for row in models(results) if row["workloads"]]


def rows_of(results: Results, op: str, section: str = "rows") -> list[Row]:
    return [row for row in results[section] if row["op"] == op]


def every_case(results: Results, op: str) -> list[Row]:
    return rows_of(results, op) + rows_of(results, op, "sweep")


def is_invariant(row: Row) -> bool:
    return "batch-invariant" in row["case"]


def comparable(results: Results, op: str) -> list[Row]:
    """Return the cases in which we and the rivals do the same job."""
    return [row for row in every_case(results, op) if not is_invariant(row)]


def slowest_first(rows: Iterable[Row], eager: bool = False) -> list[Ranked]:
    ranked = []

    for row in rows:
        times = row["eager_us"] if eager else row["rivals"] | {"ours": row["us"]}

        if rivals := [name for name in rivals_of([row]) if name in times]:
            fastest = min(rivals, key=times.get)
            ranked.append(Ranked(times[fastest] / times["ours"], fastest, row))

    return sorted(ranked, key=lambda one: one.ratio)


def rivals_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["rivals"] if name != FLOOR))


def speed_up(row: Row, rival: str | None = None) -> float | None:
    """Return the rival's time over ours; by default, that of the fastest rival on this case."""
    times = {name: row["rivals"][name] for name in rivals_of([row])}
    us = times.get(rival) if rival else min(times.values(), default=None)

    return None if us is None else us / row["us"]


def summarise(rows: Iterable[Row], rival: str | None = None) -> Summary | None:
    ratios = [ratio for row in rows if (ratio := speed_up(row, rival)) is not None]

    if not ratios:
        return None

    return Summary(statistics.geometric_mean(ratios), min(ratios))
