"""The tables inside written pages. A page asks for one with `<!-- NAME OPERATOR... -->`.

What stands from there to `<!-- end -->` is rewritten from the results.
"""

import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import results as data
from benchmarks.report import contest, labels, language, summaries, tables
from benchmarks.report.language import say, term
from benchmarks.report.markdown import table
from benchmarks.results import Results, Stored

BLOCK = re.compile(r"(<!-- (?!end )(\w+)([\w ]*) -->\n).*?(<!-- end -->)", re.DOTALL)
_WORST_LOSSES = 3


def refreshed(page: Path, stored: Stored) -> str:
    """The runs that a later one has replaced are left to `results.md`."""
    stored = {kind: data.current(runs) for kind, runs in stored.items()}

    def rewrite(block: re.Match[str]) -> str:
        text = "\n\n".join(filter(None, _parts(block[2], block[3].split(), stored)))
        nothing = say("The committed results do not have this.", "已提交的结果中没有此项。")

        return f"{block[1]}\n{text or nothing}\n\n{block[4]}"

    with language.of(page):
        return BLOCK.sub(rewrite, page.read_text(encoding="utf-8"))


def _parts(name: str, ops: list[str], stored: Stored) -> Iterator[str]:
    if name == "overview":
        for run in stored[""]:
            yield from (summaries.overview(run, ops), summaries.basis(run, ops))
    elif name == "engine":
        yield from map(summaries.engine, stored["engine"])
    elif name == "scores":
        yield contest.scores(stored)
    elif name in contest.SUITES:
        for run in stored[name]:
            yield from (contest.cases(name, run, op) for op in ops if data.rows_of(run, op))
            yield from (summaries.basis(run, ops), contest.age(stored, run))
    else:
        for run in stored[""]:
            if measured := [op for op in ops if data.rows_of(run, op)]:
                yield _BY_RUN[name](run, measured)


def _calls(run: Results, ops: list[str]) -> str:
    rows = [row for op in ops for row in data.every_case(run, op)]
    lines = dict.fromkeys(
        (f"`{row['op']}`", labels.rival(name), f"`{call}`")
        for row in rows
        for name, call in row["calls"].items()
    )
    header = [labels.title(run), say("rival", "对比对象"), say("what is timed", "计时的调用")]

    return f"{table(header, lines)}\n\n{tables.missing_rivals(rows)}".strip()


def _times(run: Results, ops: list[str]) -> str:
    parts = []

    for op in ops:
        rows = data.rows_of(run, op)
        rivals = data.rivals_of(rows)
        lines = [[labels.case(row), *tables.time_cells(row, rivals)] for row in rows]
        means = [tables.mean_cell(rows, name) for name in rivals]
        header = [
            f"`{op}`, {labels.title(run)}",
            say("ours, µs", "本库，µs"),
            say("share of ceiling", "占硬件上限"),
            *(f"{labels.rival(name)}, µs" for name in rivals),
        ]
        lines += [[say("geometric mean", "几何平均"), "", "", *means]] * bool(rivals)
        parts += [table(header, lines), tables.figure(run, op)]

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
                labels.case(largest),
                f"{largest['us']:.1f}",
                tables.share_cell(largest),
            ]
        )

    header = [labels.title(run), "shortest, µs", "largest case", "its µs", "its share of ceiling"]

    return table(header, lines)


def _errors(run: Results, ops: list[str]) -> str:
    lines = []

    for op in ops:
        rows = data.every_case(run, op)

        for side in ("ours", *data.rivals_of(rows)):
            errors = [row["error"][side] for row in rows if side in row["error"]]
            figures = (f"{value:.3g}" for value in (statistics.median(errors), max(errors)))
            name = say("ours", "本库") if side == "ours" else labels.rival(side)
            lines.append([f"`{op}`", name, str(len(errors)), *figures])

    header = [
        labels.title(run),
        say("implementation", "实现"),
        say("cases", "用例数"),
        say("median error", "误差中位数"),
        say("largest", "最大误差"),
    ]

    return table(header, lines)


def _ablations(run: Results, ops: list[str]) -> str:
    rows = [row for op in ops for row in data.rows_of(run, op) if "ablations" in row]
    names = list(dict.fromkeys(name for row in rows for name in row["ablations"]))
    lines = []

    for row in rows:
        ratios = (row["ablations"].get(name) for name in names)
        lines.append([labels.case(row), *(f"{ratio:.2f}" if ratio else "-" for ratio in ratios)])

    corner = f"{say('time over ours', '相对完整设计的耗时')}, {labels.title(run)}"

    return table([corner, *map(term, names)], lines) if rows else ""


def _losses(run: Results, ops: list[str]) -> str:
    lines = []

    for op in ops:
        for eager, mode in enumerate([say("CUDA graph", "CUDA 图"), "eager"]):
            if ranked := data.slowest_first(data.comparable(run, op), bool(eager)):
                worst = [one for one in ranked if one.lost][:_WORST_LOSSES] or ranked[:1]
                cases = "; ".join(map(summaries.standing, worst))
                lines.append([f"`{op}`", mode, summaries.lost(ranked), cases])

    header = [
        labels.title(run),
        say("mode", "模式"),
        say("cases lost", "落后的用例"),
        say("the worst", "最差的用例"),
    ]

    return table(header, lines) if lines else ""


_BY_RUN: dict[str, Callable[[Results, list[str]], str]] = {
    "calls": _calls,
    "times": _times,
    "casts": _casts,
    "errors": _errors,
    "ablations": _ablations,
    "losses": _losses,
}
