"""Writes the results of whole models as Markdown: in vLLM's engine, and SmolLM2's perplexity."""

from collections.abc import Sequence

from benchmarks import results
from benchmarks.report import labels, summaries, tables
from benchmarks.report.markdown import table
from benchmarks.results import Results

_THROUGHPUT = """\
Tokens a second are the median of rounds in which the engines take turns, with the second slowest
and second fastest round in brackets. "GPU time" is stock's time with a kernel running over ours.
"GPU busy" is that time's share of our wall clock: where it is low, the host sets the pace."""
_CONTROL = '\n"Control" is the speed-up of a second stock engine, and so is noise.'
_AGREEMENT = """\
Each figure is the mean absolute difference from the log-probabilities of stock vLLM's prefill on
the same tokens. Stock vLLM's own decode shows how far rounding alone moves them. "Wrong experts"
is our prefill after each expert has been given its neighbour's down projection."""


def document(engines: Sequence[Results], perplexities: Sequence[Results], note: str) -> str:
    parts = ["# Whole models", note]

    for run in engines:
        parts += _engine(run)

    for run in perplexities:
        parts += _perplexity(run)

    return "\n\n".join(filter(None, parts)) + "\n"


def _engine(run: Results) -> list[str]:
    speeds, agreements, profiles = [], [], []

    for row in results.models(run):
        name, figures = f"{row['op']}, {row['layers']} layers", row["agreement"]
        keys = "prefill", "decode", "stock", "wrong", "spread"
        gaps = [f"{figures[key]:.3f}" if key in figures else "" for key in keys]
        agreements.append([name, *gaps, labels.commit(run | row)])

        for title, load in row["workloads"].items():
            rates, busy = load["tokens_per_second"], load["busy_us_per_token"]
            cells = [
                "{:.0f} ({:.0f} to {:.0f})".format(rates[s], *load["spread"][s])
                for s in ("stock", "ours")
            ]
            cells += [
                f"{rates[s] / rates['stock']:.3f}x" if s in rates else ""
                for s in ("ours", "control")
            ]
            share = f"{busy['ours'] * rates['ours'] / 1e6:.0%}"
            speeds.append([name, title, *cells, f"{busy['stock'] / busy['ours']:.3f}x", share])
            kernels = sorted(load["our_kernels"]["ours"].items(), key=lambda item: -item[1])
            profiles.append([name, title, ", ".join(f"`{k}` {part:.1%}" for k, part in kernels)])

    sides = ["stock, tokens/s", "plugin, tokens/s", "speed-up", "control", "GPU time", "GPU busy"]
    distances = ["our prefill", "our decode", "stock's decode", "wrong experts"]
    distances += ["their standard deviation", "commit"]
    header = ["model", "workload", *sides]

    if not any(line[header.index("control")] for line in speeds):
        speeds = [[c for h, c in zip(header, s, strict=True) if h != "control"] for s in speeds]
        header.remove("control")

    return [
        f"## vLLM's engine on {run['gpu']}",
        _provenance(run),
        tables.figure(run, "engine") * bool(speeds),
        _THROUGHPUT + _CONTROL * ("control" in header),
        table(header, speeds),
        "\n".join(
            f"- For {row['op']}, stock ran without {names}."
            for row in results.timed_models(run)
            if (names := summaries.without(run, row)) != "-"
        ),
        _AGREEMENT,
        table(["log-probabilities", *distances], agreements),
        table(["model", "workload", "our kernels in the profile, by share of GPU time"], profiles),
        "\n".join(f"- {row['op']} failed: {row['reason']}" for row in run["failures"]),
    ]


def _perplexity(run: Results) -> list[str]:
    lines = [
        [
            *row["op"].split(", "),
            f"{row['perplexity']:.2f}",
            f"{row['weight_bytes'] / 1e6:.1f}",
            str(row["cache_bytes_per_token"]),
        ]
        for row in run["rows"]
    ]
    checks = [
        [f"`{name}`", row["op"], str(len(errors)), f"{max(errors):.2g}"]
        for row in run["rows"]
        for name, errors in row["checks"].items()
    ]
    first = run["rows"][0]

    return [
        f"## {run['model']} on {run['gpu']}",
        _provenance(run),
        f"**Computed by the {first['by']}**, on {first['tokens']} tokens of `examples/alice.txt`.",
        table(["weights", "KV cache", "perplexity", "weights, MB", "cache, bytes a token"], lines),
        "The kernels repeated a sample of those calls, on the real weights and activations:"
        * bool(checks),
        table(["kernel", "weights, KV cache", "calls", "largest error in norm"], checks)
        * bool(checks),
    ]


def _provenance(run: Results) -> str:
    rows = [run | row for row in run["rows"]] or [run]

    return f"{summaries.stamps(rows)} {tables.conditions(run)}"
