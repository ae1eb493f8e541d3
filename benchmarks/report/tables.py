"""Writes results as Markdown."""

from collections.abc import Iterable, Sequence

from benchmarks import results as data
from benchmarks.report import labels, summaries
from benchmarks.report.markdown import table
from benchmarks.results import Results, Row

_LEGEND = """\
Times are microseconds a call, the median of CUDA-graph replays. A speed-up is the rival's time over
ours, so below 1 we lose. "Ceiling" is the share of the read bandwidth or the cuBLAS rate, whichever
binds. Both are measured rates and no bounds, so a faster kernel can pass 100%. So can a short case,
whose clock is higher than cuBLAS's at the power limit. "Eager" is the time of a call from Python.
"Error" is relative, in norm, against the reference. The weights and inputs are random. A case
marked * is too small for its inputs to leave the L2 cache, and one marked † was timed under
sustained load."""
METHODS = {
    data.SPACED: "a plain kernel follows each call, as in a model, and its time is taken off",
    data.BACK_TO_BACK: "no kernel runs between the calls, which flatters our small cases",
    data.EAGER: "the wall clock of calls from Python, of which the median round counts",
}


def document(runs: Sequence[Results], note: str) -> str:
    parts = ["# Results", note, overview(runs), _LEGEND]

    for run in runs:
        parts += [f"## {data.title(run)}", f"{method(run)} {conditions(run)}"]

        parts += _eager_calls(run)

        for op in data.operators(run):
            parts += _operator(run, op)

        parts += failures(run)

    return "\n\n".join(filter(None, parts)) + "\n"


def failures(run: Results) -> list[str]:
    cells = [[row["op"], row["case"], row["reason"]] for row in run["failures"]]
    cells += [
        [row["op"], f"{row['case']}, with {name}", reason]
        for row in run["rows"]
        for name, reason in row.get("failed_ablations", {}).items()
    ]

    return ["### Failed cases", table(["operator", "case", "reason"], cells)] if cells else []


def method(run: Results) -> str:
    name = data.method(run)

    turn = max((row.get("sustained_ms", 0) for row in run["rows"] + run["sweep"]), default=0)
    sustained = f" Large cases run under sustained load, in turns of {turn} ms." * bool(turn)

    return f"Method: {name}" + (f"; {METHODS[name]}." if name in METHODS else ".") + sustained


def overview(runs: Sequence[Results]) -> str:
    parts = []

    for run in runs:
        if summary := summaries.overview(run, data.operators(run)):
            ops = [*data.operators(run), *(row["op"] for row in run["failures"])]
            parts += [summary, summaries.basis(run, ops)]

    return "\n\n".join(parts) or "No rival ran, so there are no speed-ups."


def conditions(run: Results) -> str:
    ceilings = ", ".join(
        f"{rate / 1e12:.2f} TB/s read"
        if name == "bytes_per_second"
        else f"{rate / 1e12:.0f} TFLOP/s {name.partition('_')[0]}"
        for name, rate in run.get("ceilings", {}).items()
    )

    missing = "".join(
        f" The ceiling `{name}` is missing: {reason}"
        for name, reason in run.get("missing_ceilings", {}).items()
    )

    rows = run["rows"] + run["sweep"]
    slower = dict.fromkeys(f" {reason}" for row in rows for reason in row.get("fallbacks", ()))
    ceilings = f" Ceilings: {ceilings}." * bool(ceilings)

    return summaries.software(run) + ceilings + missing + "".join(slower)


def figure(run: Results, name: str, link: str = "") -> str:
    """Show a figure, or with `link`, link to it under that text."""
    text = f"[{link}]" if link else f"![{name} on {run['gpu']}]"

    return f"{text}(figures/{name}-{data.stem(run)}.png)"


def mean_cell(rows: list[Row], rival: str) -> str:
    summary = data.summarise(rows, rival)

    return f"**{summary.mean:.2f}x**" if summary else "-"


def _eager_calls(run: Results) -> list[str]:
    """Take each operator's shortest case, where the host's time shows."""
    lines = []

    for op in data.operators(run):
        if rows := [row for row in data.rows_of(run, op) if "eager_add_us" in row]:
            row = min(rows, key=lambda row: row["us"])
            ours, add = row["eager_us"]["ours"], row["eager_add_us"]
            times = f"{row['us']:.1f}", f"{ours:.1f}", f"{add:.1f}", f"{ours / add:.1f}x"
            lines.append([f"`{op}`", labels.case(row), *times])

    header = ["operator", "shortest case", "in a graph", "eager", "`add_(1)`", "eager over `add_`"]

    return ["### Eager calls", table(header, lines)] if lines else []


def _operator(run: Results, op: str) -> list[str]:
    headline, sweep = data.rows_of(run, op), data.rows_of(run, op, "sweep")
    rows = headline + sweep

    return [
        f"### `{op}`",
        summaries.stamps(rows),
        calls(rows),
        figure(run, op),
        _cases(headline),
        *(["Between and beyond the headline cases:", _cases(sweep)] if sweep else []),
        missing_rivals(rows),
    ]


def calls(rows: list[Row]) -> str:
    lines = (
        f"- {labels.rival(name)}: `{call}`"
        for row in rows
        for name, call in row["calls"].items()
        if name != data.FLOOR
    )

    return "\n".join(dict.fromkeys(lines))


def missing_rivals(rows: list[Row]) -> str:
    missing: dict[tuple[str, str], list[str]] = {}

    for row in rows:
        for rival_and_reason in row["missing"].items():
            missing.setdefault(rival_and_reason, []).append(row["case"])

    def named(cases: list[str]) -> str:
        return f"all {len(rows)} cases" if len(cases) == len(rows) > 1 else "; ".join(cases)

    # CUDA follows an error with advice on where to look it up.
    return "\n".join(
        f"- {labels.rival(rival)} is missing from {named(cases)}: "
        + reason.partition(" Search for `cuda")[0]
        for (rival, reason), cases in missing.items()
    )


def _cases(rows: list[Row]) -> str:
    if not rows:
        return ""

    rivals = data.rivals_of(rows)
    sides = ["ours", *rivals]
    header = [
        "case",
        rows[0]["axes"],
        "ours",
        "ceiling",
        *map(labels.rival, rivals),
        "eager, in that order",
        "error, likewise",
    ]
    lines = [
        [
            labels.case(row),
            row["case"] + " *" * (not row["cold"]) + " †" * bool(row.get("sustained_ms")),
            *time_cells(row, rivals),
            " / ".join(f"{row['eager_us'][s]:.0f}" if s in row["eager_us"] else "-" for s in sides),
            " / ".join(f"{row['error'][s]:.3g}" if s in row["error"] else "-" for s in sides),
        ]
        for row in rows
    ]

    if rivals:
        lines.append(["geometric mean", "", "", "", *(mean_cell(rows, r) for r in rivals), "", ""])

    return table(header, lines)


def time_cells(row: Row, rivals: Iterable[str]) -> list[str]:
    """Return our time, our share of the ceiling, and each rival's time."""
    return [f"{row['us']:.1f}", share_cell(row), *(rival_cell(row, name) for name in rivals)]


def share_cell(row: Row) -> str:
    return "-" if row["ceiling_share"] is None else f"{row['ceiling_share']:.0%}"


def rival_cell(row: Row, name: str) -> str:
    ratio = data.speed_up(row, name)

    return "-" if ratio is None else f"{row['rivals'][name]:.1f} ({ratio:.2f}x)"
