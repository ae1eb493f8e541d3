"""One line for each operator, model or contest task, and what those figures rest on."""

import statistics
from collections.abc import Sequence

from benchmarks import results as data
from benchmarks.report import labels
from benchmarks.report.language import say, term
from benchmarks.report.markdown import filled, table
from benchmarks.results import Results, Row


def overview(run: Results, ops: Sequence[str]) -> str:
    """Hold each operator to the fastest rival of each case. The worst is that of all its cases."""
    lines = []

    for op in ops:
        rows = data.comparable(run, op)

        if ranked := data.slowest_first(rows):
            headline, eager = data.rows_of(run, op), data.slowest_first(rows, eager=True)
            summary = data.summarise(headline)
            count = sum(bool(row["rivals"]) for row in headline)
            lines.append(
                [
                    f"`{op}`",
                    labels.rivals(data.rivals_of(rows)),
                    f"**{summary.mean:.2f}x** ({count})" if summary else "-",
                    standing(ranked[0]),
                    lost(ranked),
                    f"{eager[0].ratio:.2f}x" if eager else "-",
                ]
            )

    header = [
        labels.title(run),
        say("against the fastest of", "对比对象（取最快者）"),
        say("geometric mean (headline cases)", "几何平均（主要用例数）"),
        say("worst of all cases", "全部用例中的最差"),
        say("cases lost", "落后的用例"),
        say("worst in eager mode", "eager 模式最差"),
    ]

    return table(header, lines) if lines else ""


def standing(ranked: data.Ranked) -> str:
    return f"{ranked.ratio:.2f}x {labels.rival(ranked.rival)}: {labels.case(ranked.row)}"


def lost(ranked: Sequence[data.Ranked]) -> str:
    return f"{sum(one.lost for one in ranked)} / {len(ranked)}"


def basis(run: Results, ops: Sequence[str]) -> str:
    """List when the cases were timed, and each thing that their figures leave out."""
    rows = [row for op in ops for row in data.every_case(run, op)]
    notes = [f"{stamps(rows)} {software(run)}"] if rows else []
    missing: dict[str, list[Row]] = {}

    for row in rows:
        for name in row["missing"]:
            missing.setdefault(labels.rival(name), []).append(row)

    for name, some in missing.items():
        where = _names([row["op"] for row in some])
        notes.append(
            say(
                f"{name} is missing from {len(some)} of the cases of {where}.",
                f"{where} 有 {len(some)} 个用例缺少 {name}。",
            )
        )

    for untimed in dict.fromkeys(pair for row in rows for pair in row.get("untimed", {}).items()):
        where = _names([row["op"] for row in rows if untimed in row.get("untimed", {}).items()])
        name = labels.untimed(*untimed)
        notes.append(say(f"Not timed beside {where}: {name}.", f"{where} 未与 {name}对比。"))

    if failed := [row["op"] for row in run["failures"] if row["op"] in ops]:
        notes.append(
            say(
                f"Our side failed on {len(failed)} of the cases of {_names(failed)}, which are"
                " left out.",
                f"{_names(failed)} 有 {len(failed)} 个用例本库运行失败，未计入。",
            )
        )

    if invariant := data.slowest_first(filter(data.is_invariant, rows)):
        worst = f"`{invariant[0].row['op']}`, {standing(invariant[0])}"
        notes.append(
            say(
                "Cases with `batch_invariant=True` are left out, since the rivals are timed without"
                f" that guarantee. Their worst is {worst}.",
                f"`batch_invariant=True` 的用例未计入（对比对象无此保证）。其中最差：{worst}。",
            )
        )

    if absent := [op for op in ops if not data.every_case(run, op)]:
        notes.append(say(f"Not measured: {_names(absent)}.", f"未测量：{_names(absent)}。"))

    return "\n".join(f"- {note}" for note in notes)


def stamps(rows: Sequence[Row]) -> str:
    each = dict.fromkeys(
        say(f"on {r['date']} at commit ", f"{r['date']}，提交 ") + labels.commit(r) for r in rows
    )

    return say(f"Measured {' and '.join(each)}.", f"测量于 {'；'.join(each)}。")


def software(run: Results) -> str:
    versions = ", ".join(f"{name} {value}" for name, value in run["versions"].items() if value)

    return say(f"Software: {versions}.", f"软件：{versions}。")


def engine(run: Results) -> str:
    lines = []

    for row in data.timed_models(run):
        rates = {title: load["tokens_per_second"] for title, load in row["workloads"].items()}
        ours, control = (
            {title: rate[side] / rate["stock"] for title, rate in rates.items() if side in rate}
            for side in ("ours", "control")
        )
        lines.append(
            [
                row["op"],
                labels.layers(row),
                f"**{_range(list(ours.values()))}**",
                term(min(ours, key=ours.__getitem__)),
                _range(list(control.values())),
                without(run, row),
                labels.commit(run | row),
            ]
        )

    header = [
        run["gpu"],
        say("layers", "层数"),
        say("tokens/s over stock vLLM", "吞吐量（相对原版 vLLM）"),
        say("worst workload", "最差的负载"),
        say("a second stock engine (noise)", "另一个原版引擎（噪声）"),
        say("stock ran without", "原版缺少"),
        say("commit", "提交"),
    ]
    notes = [software(run)]
    notes += (say(f"{r['op']} failed.", f"{r['op']} 运行失败。") for r in run["failures"])

    return table(*filled(header, lines)) + "\n\n" + "\n".join(f"- {note}" for note in notes)


def without(run: Results, row: Row) -> str:
    """Name the kernels that a model's stock engine would have picked, had they been installed."""
    if "untimed" not in row:
        return "-" if run["versions"].get("flashinfer") else labels.rival("flashinfer")

    return "; ".join(labels.untimed(*pair) for pair in row["untimed"].items()) or "-"


def score(suite: str, rows: Sequence[Row], rival: str) -> str:
    """The contest takes the arithmetic mean."""
    ratios = [ratio for row in rows if (ratio := data.speed_up(row, rival))]
    mean = statistics.mean(ratios) if suite == "contest" else statistics.geometric_mean(ratios)

    return f"{mean:.2f}x ({min(ratios):.2f}x), {len(ratios)} {say('cases', '个用例')}"


def _range(ratios: list[float]) -> str:
    return f"{min(ratios):.2f}x {say('to', '至')} {max(ratios):.2f}x" if ratios else "-"


def _names(ops: Sequence[str]) -> str:
    return ", ".join(f"`{op}`" for op in dict.fromkeys(ops))
