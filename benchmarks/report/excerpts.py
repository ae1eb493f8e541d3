"""The tables inside written pages. A page asks for one with `<!-- NAME OPERATOR... -->`.

What stands from there to `<!-- end -->` is rewritten from the results.
"""

import itertools
import re
import statistics
from collections.abc import Callable, Sequence

from benchmarks import results as data
from benchmarks.report import tables
from benchmarks.report.tables import table
from benchmarks.results import Results

_BLOCK = re.compile(r"(<!-- (?!end )(\w+)([\w ]*) -->\n).*?(<!-- end -->)", re.DOTALL)
_WORST_LOSSES = 5


def refreshed(page: str, runs: Sequence[Results]) -> str:
    def rewrite(block: re.Match[str]) -> str:
        if block[2] == "overview":
            text = tables.overview(runs)
        else:
            measured = (
                (run, [op for op in block[3].split() if data.rows_of(run, op)]) for run in runs
            )
            parts = (_EXCERPTS[block[2]](run, ops).split("\n\n") for run, ops in measured if ops)

            # What is the same on every GPU stands once.
            text = "\n\n".join(dict.fromkeys(itertools.chain(*parts)))

        return f"{block[1]}{text}\n{block[4]}"

    return _BLOCK.sub(rewrite, page)


def _calls(run: Results, ops: list[str]) -> str:
    rows = [row for op in ops for row in data.every_case(run, op)]
    lines = dict.fromkeys(
        (f"`{row['op']}`", name, f"`{call}`") for row in rows for name, call in row["calls"].items()
    )
    where = f"{data.title(run)}, {tables.stamps(rows)}. {tables.conditions(run)}"

    return f"{table(['operator', 'rival', 'call'], lines)}\n\n{where}"


def _times(run: Results, ops: list[str]) -> str:
    parts = []

    for op in ops:
        rows = data.rows_of(run, op)
        rivals = data.rivals_of(rows)
        lines = [[row["case"], *tables.time_cells(row, rivals)] for row in rows]
        means = [tables.summary_cell(data.summarise(rows, name)) for name in rivals]
        header = [rows[0]["axes"], "ours, µs", "ceiling", *(f"{name}, µs" for name in rivals)]
        parts += [
            f"`{op}` on {data.title(run)}, against the fastest rival of each case:"
            f" **{tables.summary_cell(data.summarise(rows))}**.",
            table(header, [*lines, ["geometric mean (worst case)", "", "", *means]]),
            tables.figure(run, op),
        ]

    return "\n\n".join(parts)


def _casts(run: Results, ops: list[str]) -> str:
    lines = []

    for op in ops:
        rows = data.rows_of(run, op)
        largest = max(rows, key=lambda row: row["bytes"])
        lines.append(
            [
                tables.figure(run, op, f"`{op}`"),
                f"{min(row['us'] for row in rows):.1f}",
                largest["case"],
                f"{largest['us']:.1f}",
                tables.share_cell(largest),
                tables.summary_cell(data.summarise(rows)),
            ]
        )

    header = [
        data.title(run),
        "shortest, µs",
        "largest case",
        "µs",
        "ceiling",
        "speed-up (worst case)",
    ]

    return table(header, lines)


def _errors(run: Results, ops: list[str]) -> str:
    lines = []

    for op in ops:
        rows = data.every_case(run, op)

        for side in ("ours", *data.rivals_of(rows)):
            errors = [row["error"][side] for row in rows if side in row["error"]]
            figures = (f"{value:.3g}" for value in (statistics.median(errors), max(errors)))
            lines.append([f"`{op}`", side, str(len(errors)), *figures])

    return table([data.title(run), "side", "cases", "median error", "largest"], lines)


def _ablations(run: Results, ops: list[str]) -> str:
    rows = [row for op in ops for row in data.rows_of(run, op) if "ablations" in row]
    names = list(dict.fromkeys(name for row in rows for name in row["ablations"]))
    lines = []

    for row in rows:
        ratios = (row["ablations"].get(name) for name in names)
        lines.append([row["case"], *(f"{ratio:.2f}" if ratio else "-" for ratio in ratios)])

    return table([f"time over ours, {data.title(run)}", *names], lines) if rows else ""


def _losses(run: Results, ops: list[str]) -> str:
    lines = []

    for op in ops:
        timed = [(ratio, row) for row in data.every_case(run, op) if (ratio := data.speed_up(row))]
        timed.sort(key=lambda pair: pair[0])
        lost = [pair for pair in timed if round(pair[0], 2) < 1]
        cases = "; ".join(
            f"{row['case']} ({ratio:.2f}x {min(row['rivals'], key=row['rivals'].get)})"
            for ratio, row in (lost or timed[:1])[:_WORST_LOSSES]
        )
        lines.append([f"`{op}`", f"{len(lost)} of {len(timed)}", cases])

    return table([data.title(run), "cases lost", "the worst"], lines)


_EXCERPTS: dict[str, Callable[[Results, list[str]], str]] = {
    "calls": _calls,
    "times": _times,
    "casts": _casts,
    "errors": _errors,
    "ablations": _ablations,
    "losses": _losses,
}
