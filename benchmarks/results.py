"""The result files, `results/<gpu>.json`, and the figures that follow from them.

`docs/evaluation.md` describes the format.
"""

import json
import os
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 1
SECTIONS = ("rows", "sweep", "failures")

Results = dict[str, Any]
Row = dict[str, Any]


class Summary(NamedTuple):
    mean: float  # Geometric.
    worst: float


def slug(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-")


def begin(conditions: dict[str, Any]) -> Results:
    """Return a run that has no cases yet."""
    return conditions | {name: [] for name in SECTIONS}


def load(path: Path) -> Results:
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not a result file: {error}") from None

    if (found := results.get("format") if isinstance(results, dict) else None) != FORMAT:
        raise ValueError(f"{path} must have result format {FORMAT}; got {found!r}")

    return results


def load_all(folder: Path, kind: str = "") -> list[Results]:
    """The operators' results lie in `results/`, and those of another `kind` in a folder there."""
    return [load(path) for path in sorted((folder / "results" / kind).glob("*.json"))]


def save(results: Results, folder: Path, kind: str = "") -> None:
    """Write a run into its GPU's file. The rows of operators that it did not run are kept."""
    path = folder / "results" / kind / f"{slug(results['gpu'])}.json"
    merged = {"format": FORMAT} | results

    if path.exists():
        earlier, ops = load(path), {row["op"] for name in SECTIONS for row in results[name]}

        for name in SECTIONS:
            merged[name] = [row for row in earlier[name] if row["op"] not in ops] + results[name]

    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".part").write_text(json.dumps(merged, indent=1) + "\n", encoding="utf-8")
    os.replace(path.with_suffix(".part"), path)


def ceiling_share(row: Row, ceilings: dict[str, float]) -> float:
    """Divide the least time that memory or the tensor cores allow by our time."""
    rate = ceilings.get(f"{row['arithmetic']}_flops_per_second")
    least = max(row["bytes"] / ceilings["bytes_per_second"], row["flops"] / rate if rate else 0)

    return least / (row["us"] * 1e-6)


def operators(results: Results) -> list[str]:
    """Matrix products come first, whichever operators were run last."""
    rows = sorted(results["rows"] + results["sweep"], key=lambda row: not row["flops"])

    return list(dict.fromkeys(row["op"] for row in rows))


def models(results: Results) -> list[Row]:
    return sorted(results["rows"], key=lambda row: row["op"].lower())


def rows_of(results: Results, op: str, section: str = "rows") -> list[Row]:
    return [row for row in results[section] if row["op"] == op]


def every_case(results: Results, op: str) -> list[Row]:
    return rows_of(results, op) + rows_of(results, op, "sweep")


def rivals_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["rivals"]))


def speed_up(row: Row, rival: str | None = None) -> float | None:
    """Return the rival's time over ours; by default, that of the fastest rival on this case."""
    us = row["rivals"].get(rival) if rival else min(row["rivals"].values(), default=None)

    return None if us is None else us / row["us"]


def summarise(rows: Iterable[Row], rival: str | None = None) -> Summary | None:
    ratios = [ratio for row in rows if (ratio := speed_up(row, rival)) is not None]

    if not ratios:
        return None

    return Summary(statistics.geometric_mean(ratios), min(ratios))
