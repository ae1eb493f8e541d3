"""Writes `contest.md` and its figures: the contest's protocol, and the portable path in graphs."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import options
from benchmarks import results as data
from benchmarks.report import plots, tables
from benchmarks.report.tables import table
from benchmarks.results import Results

Suites = Mapping[str, Sequence[Results]]

SUITES = {"contest": "The contest's cases", "portable": "Model shapes on the portable path"}

_GENERATED = "Written by `scripts/evaluate.sh --contest` from the files in `results/`."
_LEGEND = """\
Times are microseconds a call. A speed-up is the baseline's time over ours. The contest scores a
task by the arithmetic mean of its speed-ups; the model shapes get the geometric mean. `predecoded`
and `widened` are our renderings of a description of the contest's baselines, and the cases of T3
and T4 are our choice. `add_` is no baseline: it adds 1 to one element, which shows what any launch
from Python costs on this host. Each figure holds for the named GPU alone."""
_LABELS = {op: label.upper() for label, op in options.LABELS.items()}


def write(suites: Suites, folder: Path, caveat: str = "") -> None:
    """`caveat` is stamped on the tables and on every figure."""
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    (folder / "contest.md").write_text(document(suites, caveat), encoding="utf-8")

    for suite in SUITES:
        for run in suites[suite]:
            where = f"{data.title(run)}, Triton {run['versions'].get('triton')}\n{caveat}".strip()

            for op in data.operators(run):
                path = folder / "figures" / f"{suite}-{op}-{data.stem(run)}.png"
                plots.operator(run, op, where).savefig(path, dpi=100)


def document(suites: Suites, caveat: str = "") -> str:
    parts = ["# The contest", f"**{caveat}**" if caveat else _GENERATED, scores(suites), _LEGEND]

    for suite, heading in SUITES.items():
        for run in suites[suite]:
            parts += [f"## {heading} on {data.title(run)}"]
            parts += [f"{tables.method(run)} {tables.conditions(run)}"]

            for op in data.operators(run):
                parts += _task(suite, run, op)

            parts += tables.failures(run)

    return "\n\n".join(filter(None, parts)) + "\n"


def scores(suites: Suites) -> str:
    lines = [
        [
            f"{_LABELS.get(op, op)}, {'contest' if suite == 'contest' else 'model shapes'}",
            data.title(run),
            str(run["versions"].get("triton")),
            f"`{rival}`",
            _score(suite, data.rows_of(run, op), rival),
        ]
        for suite in SUITES
        for run in suites[suite]
        for op in data.operators(run)
        for rival in data.rivals_of(data.rows_of(run, op))
    ]
    header = ["task", "GPU (method)", "Triton", "against", "mean speed-up (lowest)"]

    return table(header, lines) if lines else "There are no speed-ups to show."


def _score(suite: str, rows: list[data.Row], rival: str) -> str:
    ratios = [ratio for row in rows if (ratio := data.speed_up(row, rival))]
    mean = statistics.mean(ratios) if suite == "contest" else statistics.geometric_mean(ratios)

    return f"{mean:.2f}x ({min(ratios):.2f}x), {len(ratios)} cases"


def _task(suite: str, run: Results, op: str) -> list[str]:
    rows = data.every_case(run, op)
    rivals = data.rivals_of(rows)
    lines = (
        [
            row["case"],
            f"{row['us']:.1f}",
            *(tables.rival_cell(row, name) for name in rivals),
            " / ".join(f"{side} {error:.2g}" for side, error in row["error"].items()),
        ]
        for row in rows
    )

    return [
        f"### {_LABELS.get(op, 'Task')}: `{op}`",
        f"Measured {tables.stamps(rows)}.",
        tables.calls(rows),
        tables.figure(run, f"{suite}-{op}"),
        table([rows[0]["axes"], "ours", *rivals, "relative error in norm"], lines),
        tables.missing_rivals(rows),
    ]
