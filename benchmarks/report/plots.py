"""Draws results."""

import itertools
import math
import re
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import results as data
from benchmarks.report import labels
from benchmarks.results import Results, Row

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
_MOST_LEVEL_LABELS = 24  # With more bars, a label is wider than its bar.
_LABEL_GROUND = {"facecolor": "white", "edgecolor": "none", "pad": 0.3}


def draw(run: Results, folder: Path, note: str = "") -> None:
    """Write the overview and one figure for each operator. `note` goes under each title."""
    folder.mkdir(parents=True, exist_ok=True)
    vllm = run["versions"].get("vllm")
    where = data.title(run) + (f", vLLM {vllm}" if vllm else "") + (f"\n{note}" if note else "")
    figures = {op: operator(run, op, where) for op in data.operators(run)}

    if any(row["rivals"] for row in run["rows"]):
        figures["overview"] = _overview(run, where)

    for name, figure in figures.items():
        figure.savefig(folder / f"{name}-{data.stem(run)}.png", dpi=100)


def draw_engine(run: Results, folder: Path) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle(f"The plugin against stock vLLM {run['versions'].get('vllm')} on {run['gpu']}")
    rows = [row for row in data.models(run) if row["workloads"]]
    figure.set_figwidth(max(13, 3.25 * len(rows)))
    panels = figure.subplots(1, len(rows) or 1, sharey=True, squeeze=False)[0]

    for axes, row in zip(panels, rows, strict=False):
        ratios, whiskers, controls = [], [], []

        for load in row["workloads"].values():
            rates = load["tokens_per_second"]
            (low, high), (our_low, our_high) = load["spread"]["stock"], load["spread"]["ours"]
            ratios.append(ratio := rates["ours"] / rates["stock"])
            whiskers.append((ratio - our_low / high, our_high / low - ratio))
            controls.append(rates.get("control", math.nan) / rates["stock"])

        names = [title.replace(", ", "\n") for title in row["workloads"]]
        bars = axes.bar(
            names, ratios, 0.6, yerr=list(zip(*whiskers, strict=True)), color=_COLOURS[0]
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=8, padding=4, bbox=_LABEL_GROUND)
        axes.plot([i + 0.2 for i in range(len(names))], controls, "D", color=_COLOURS[1], ms=5)
        axes.axhline(1, color="black", linestyle="--", linewidth=1)
        axes.set_title(f"{row['op']}, {row['layers']} layers", loc="left", fontsize=10)
        axes.set_xlabel("workload")
        axes.tick_params(axis="x", labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(y=0.12)

    panels[0].set_ylabel("Tokens a second, plugin / stock")
    loads = [load for row in rows for load in row["workloads"].values()]
    control = any("control" in load["tokens_per_second"] for load in loads)
    key = "whiskers: spread; dashed line: parity" + "; diamonds: a second stock engine" * control
    figure.supxlabel(key, size=9)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"engine-{data.stem(run)}.png", dpi=100)


def _bounds(row: Row, rival: str) -> tuple[float, float]:
    """Return the least and the most speed-up that the two sides' spreads allow."""
    (our_low, our_high), (low, high) = row["spread_us"]["ours"], row["spread_us"][rival]

    return low / our_high, high / our_low


def _overview(run: Results, where: str) -> Figure:
    summaries = {
        op: summary
        for op in data.operators(run)
        if (summary := data.summarise(data.rows_of(run, op)))
    }
    figure = Figure(figsize=(9, 1.8 + 0.42 * len(summaries)), layout="constrained")
    axes, names = figure.subplots(), []

    for place, (op, summary) in enumerate(summaries.items()):
        ratios = [ratio for row in data.rows_of(run, op) if (ratio := data.speed_up(row))]
        axes.barh(place, summary.mean, 0.6, color="#9ecae1" if summary.mean >= 1 else "#fdae6b")
        axes.plot(ratios, [place] * len(ratios), "o", color="#333333", markersize=3.5)
        others = [one.ratio for one in data.slowest_first(data.comparable(run, op))]
        axes.plot(others, [place] * len(others), "o", color="#333333", markersize=3.5, mfc="none")
        axes.text(0.03, place, f"{summary.mean:.2f}x", va="center", weight="bold")
        names.append(f"{op}\nover {labels.rivals(data.rivals_of(data.every_case(run, op)))}")

    axes.set_yticks(range(len(summaries)), names, fontsize=8)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set_xlabel(
        "Speed-up\nbar: geometric mean of the headline cases (solid dots); rings: the others"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Against the fastest rival timed on each case\n{where}", fontsize=11)

    return figure


def operator(run: Results, op: str, where: str) -> Figure:
    sections = {"Headline cases": "rows", "Between and beyond them": "sweep"}
    panels = {
        title: rows for title, name in sections.items() if (rows := data.rows_of(run, op, name))
    }
    rivals = data.rivals_of(row for rows in panels.values() for row in rows)
    curves = _curves(run, op) if rivals and data.rows_of(run, op) else {}
    drawn = [row for rows in curves.values() for row in rows.values()]
    panels = {
        title: rest
        for title, rows in panels.items()
        if (rest := [row for row in rows if sections[title] == "rows" or row not in drawn])
    }
    heights = [4.2 * len(panels), 2.9 * -(-len(curves) // 4)][: 1 + bool(curves)]
    figure = Figure(figsize=(10, 0.6 + sum(heights)), layout="constrained")
    figure.suptitle(f"{op} on {where}", fontsize=12)
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]

    for place, (shape, by_count) in enumerate(curves.items(), 1):
        axes = parts[1].add_subplot(-(-len(curves) // 4), min(len(curves), 4), place)
        title = "\n".join(dict.fromkeys((labels.model(op, shape), shape)))
        _curve(axes, title, by_count, rivals, labelled=place % 4 == 1)

    for axes, (title, rows) in zip(
        parts[0].subplots(len(panels), squeeze=False).flat, panels.items(), strict=True
    ):
        if rivals:
            _speed_ups(axes, rows, rivals)
        elif data.method(run) != data.EAGER and all(r["ceiling_share"] is not None for r in rows):
            _shares(axes, rows)
        else:
            axes.bar_label(axes.bar(range(len(rows)), [row["us"] for row in rows], 0.6), fmt="%.1f")
            axes.set_ylabel("Our time, µs\n(no rival ran)")

        crowded = max(len(part) for row in rows for part in labels.parts(row)) * len(rows) > 115
        names = [(", " if crowded else "\n").join(labels.parts(row)) for row in rows]
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xticks(range(len(rows)), names, fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(y=0.16)
        axes.set_xlim(-0.6, max(len(rows), 3) - 0.4)

        if crowded:
            for label in axes.get_xticklabels():
                label.set(rotation=25, ha="right", rotation_mode="anchor")

    return figure


def _curves(run: Results, op: str) -> dict[str, dict[int, Row]]:
    """Return, for each shape that is timed at many row counts, its cases by that count."""
    shapes: dict[str, dict[int, Row]] = {}

    for row in data.every_case(run, op):
        if name := re.fullmatch(r"(\d+)(?:x|, )(\d+(?:x\d+)+)", row["case"]):
            shapes.setdefault(name[2], {})[int(name[1])] = row

    return {shape: dict(sorted(rows.items())) for shape, rows in shapes.items() if len(rows) >= 5}


def _curve(axes: Axes, title: str, rows: dict[int, Row], rivals: list[str], labelled: bool) -> None:
    for rival, colour in zip(rivals, itertools.cycle(_COLOURS)):
        ratios = {
            count: ratio for count, row in rows.items() if (ratio := data.speed_up(row, rival))
        }
        axes.plot(
            list(ratios),
            list(ratios.values()),
            "o-",
            color=colour,
            markersize=3,
            label=labels.rival(rival),
        )
        bounds = [_bounds(rows[count], rival) for count in ratios]
        lows, highs = ([pair[side] for pair in bounds] for side in (0, 1))
        axes.fill_between(list(ratios), lows, highs, color=colour, alpha=0.25, linewidth=0)

    axes.axhline(1, color="black", linestyle="--", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks := [1, 16, 256, 4096], map(str, ticks))
    axes.set_ylim(bottom=0)
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_xlabel("tokens")
    axes.spines[["top", "right"]].set_visible(False)

    if labelled:
        axes.set_ylabel("Speed-up (bands: spread)")
        axes.legend(fontsize=7, frameon=False, loc="lower left")


def _speed_ups(axes: Axes, rows: list[Row], rivals: list[str]) -> None:
    width = 0.8 / len(rivals)
    turn = 90 * (len(rows) * len(rivals) > _MOST_LEVEL_LABELS)

    for index, rival in enumerate(rivals):
        places, ratios, below, above = [], [], [], []

        for place, row in enumerate(rows):
            if ratio := data.speed_up(row, rival):
                low, high = _bounds(row, rival)
                places.append(place - 0.4 + width * (index + 0.5))
                ratios.append(ratio)
                below.append(ratio - low)
                above.append(high - ratio)

        if not ratios:
            continue

        colour = _COLOURS[index % len(_COLOURS)]
        bars = axes.bar(
            places, ratios, width, yerr=(below, above), color=colour, label=labels.rival(rival)
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2, rotation=turn, bbox=_LABEL_GROUND)

    axes.axhline(1, color="black", linestyle="--", linewidth=1, label="parity")
    axes.set_ylabel("Speed-up: rival's time / ours\n(whiskers: spread of rounds)")
    axes.legend(fontsize=8, frameon=False, ncols=5, loc="lower right", bbox_to_anchor=(1, 0.98))


def _shares(axes: Axes, rows: list[Row]) -> None:
    shares = [100 * row["ceiling_share"] for row in rows]
    whiskers = [
        [
            abs(share * (row["us"] / row["spread_us"]["ours"][end] - 1))
            for share, row in zip(shares, rows, strict=True)
        ]
        for end in (1, 0)
    ]
    bars = axes.bar(range(len(rows)), shares, 0.6, yerr=whiskers)
    axes.bar_label(
        bars, [f"{row['us']:.1f} µs" for row in rows], fontsize=8, padding=2, bbox=_LABEL_GROUND
    )
    axes.axhline(100, color="black", linestyle="--", linewidth=1)
    axes.set_ylabel("Share of the ceiling, %\n(whiskers: spread; no rival ran)")
