"""Writes `contest.md` and its figures: the contest's protocol, and the portable path in graphs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import options
from benchmarks import results as data
from benchmarks.report import labels, plots, summaries, tables
from benchmarks.report.language import say, term
from benchmarks.report.markdown import table
from benchmarks.results import Results, Row

Suites = Mapping[str, Sequence[Results]]

SUITES = {"contest": "The contest's cases", "portable": "Model shapes on the portable path"}

_GENERATED = "Written by `scripts/evaluate.sh --contest` from the files in `results/`."
_LEGEND = """\
Times are microseconds a call. A speed-up is the baseline's time over ours. The contest scores a
task by the arithmetic mean of its speed-ups; the model shapes get the geometric mean. `predecoded`
and `widened` are our renderings of a description of the contest's baselines. The floor is the time
of `add_` on one element, which is what any launch from Python costs on this host. Each figure
holds for the named GPU alone."""
_LABELS = {op: label.upper() for label, op in options.LABELS.items()}


def write(suites: Suites, folder: Path, caveat: str = "") -> None:
    """`caveat` is stamped on the tables and on every figure."""
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    (folder / "contest.md").write_text(document(suites, caveat), encoding="utf-8")

    for suite in SUITES:
        for run in suites[suite]:
            where = f"{labels.title(run)}, Triton {run['versions'].get('triton')}\n{caveat}".strip()

            for op in data.operators(run):
                path = folder / "figures" / f"{suite}-{op}-{data.stem(run)}.png"
                plots.operator(run, op, where).savefig(path, dpi=100)


def document(suites: Suites, caveat: str = "") -> str:
    parts = ["# The contest", f"**{caveat}**" if caveat else _GENERATED]
    parts += [scores(suites) or "There are no speed-ups to show.", _LEGEND]

    for suite, heading in SUITES.items():
        for run in suites[suite]:
            parts += [f"## {heading} on {labels.title(run)}"]
            parts += [f"{tables.method(run)} {tables.conditions(run)}", tuning(run)]

            for op in data.operators(run):
                parts += _task(suite, run, op)

            parts += tables.failures(run)

    return "\n\n".join(filter(None, parts)) + "\n"


def scores(suites: Suites) -> str:
    """Give each task's mean against each baseline. It is empty if there is none."""
    kinds = {"contest": say("contest", "赛题用例"), "portable": say("model shapes", "模型形状")}
    lines = [
        [
            f"{_LABELS.get(op, op)}, {kinds[suite]}",
            labels.title(run),
            str(run["versions"].get("triton")),
            f"`{rival}`",
            summaries.score(suite, data.rows_of(run, op), rival),
        ]
        for suite in SUITES
        for run in suites[suite]
        for op in data.operators(run)
        for rival in data.rivals_of(data.rows_of(run, op))
    ]
    header = [
        say("task", "任务"),
        say("GPU (method)", "GPU（方法）"),
        "Triton",
        say("against", "基线"),
        say("mean speed-up (lowest)", "平均加速比（最低）"),
    ]

    tuned = dict.fromkeys(filter(None, (tuning(run) for suite in SUITES for run in suites[suite])))

    old = dict.fromkeys(filter(None, (age(suites, run) for s in SUITES for run in suites[s])))

    return "\n\n".join([table(header, lines), *tuned, *old]) if lines else ""


def age(suites: Suites, run: Results) -> str:
    """Warn of a run from before the public cases, whose contest rows recorded no protocol."""
    rows = [row for one in suites["contest"] for row in one["rows"]]
    earlier = {row["commit"] for row in rows if "protocol" not in row}

    return any(row["commit"] in earlier for row in run["rows"]) * say(
        "**These are older results**, from before the contest's cases and baselines were changed to"
        " the public ones. Today's code has not been timed this way.",
        "**这些是较早的结果**，测于赛题用例和基线改为公开版本之前。当前代码尚未按此方式计时。",
    )


def tuning(run: Results) -> str:
    if not (done := run.get("tuning")):
        return ""

    searched, limit = f"{done['searched']} / {done['cases']}", done["limit_s"]
    winners = "; ".join(f"`{name}`" for name in done["winners"]) or say("none", "无")

    return say(
        f"On {run['gpu']}, the tiles were tuned first: {searched} cases of T1 and T2, within"
        f" {limit} s. Cases that got other tiles: {winners}.",
        f"{run['gpu']} 上先调优了分块：T1 和 T2 的 {searched} 个用例，限时 {limit} 秒。"
        f"改用其他分块的用例：{winners}。",
    )


def cases(suite: str, run: Results, op: str) -> str:
    rows = data.every_case(run, op)
    rivals, floors = data.rivals_of(rows), all(data.FLOOR in row["rivals"] for row in rows)
    lines = [
        [
            row["case"] if suite == "contest" else labels.case(row),
            f"{row['us']:.1f}",
            *(tables.rival_cell(row, name) for name in rivals),
            f"{row['error']['ours']:.2g}",
            *([f"{row['rivals'][data.FLOOR]:.1f}"] if floors else []),
        ]
        for row in rows
    ]
    means = (summaries.score(suite, rows, name) for name in rivals)
    header = [
        labels.title(run) + f": {term(rows[0]['axes'])}" * (suite == "contest"),
        say("ours, µs", "本库，µs"),
        *(f"`{name}`, µs" for name in rivals),
        say("our error", "本库误差"),
        *[say("floor of a call, µs", "单次调用下限，µs")] * floors,
    ]
    summary = [say("mean (lowest)", "平均（最低）"), "", *means, "", *[""] * floors]

    return table(header, lines + [summary] * bool(rivals))


def _protocols(rows: Sequence[Row]) -> str:
    text = "{rounds} rounds of {calls} calls, after {warm_up} to warm up."

    return " ".join(dict.fromkeys(text.format(**r["protocol"]) for r in rows if "protocol" in r))


def _task(suite: str, run: Results, op: str) -> list[str]:
    rows = data.every_case(run, op)

    return [
        f"### {_LABELS.get(op, 'Task')}: `{op}`",
        f"{summaries.stamps(rows)} {_protocols(rows)}".strip(),
        tables.calls(rows),
        tables.figure(run, f"{suite}-{op}"),
        cases(suite, run, op),
        tables.missing_rivals(rows),
    ]
