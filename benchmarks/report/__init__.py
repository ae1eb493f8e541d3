"""Writes the tables and figures of a folder of results."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks import options, results
from benchmarks.report import contest, excerpts, model_tables, pictures, plots, tables

GENERATED = "Written by `scripts/evaluate.sh` from the files in `results/`."
GENERATED_MODELS = (
    "Written by `python -m benchmarks.engine` and `python -m benchmarks.perplexity` from the files"
    " in `results/`. `docs/evaluation.md` has the method."
)
KINDS = ("", "engine", "perplexity")


def write(runs: Sequence[results.Results], folder: Path, caveat: str = "") -> None:
    """`caveat` is stamped on the tables and on every figure."""
    folder.mkdir(parents=True, exist_ok=True)
    text = tables.document(runs, f"**{caveat}**" if caveat else GENERATED)
    (folder / "results.md").write_text(text, encoding="utf-8")

    for run in runs:
        plots.draw(run, folder / "figures", caveat)


def write_folder(folder: Path) -> None:
    """Write all that follows from the results in `folder`; in `reports/`, the pages' tables too."""
    stored = {kind: results.load_all(folder, kind) for kind in results.KINDS}
    runs, engines, perplexities = (stored[kind] for kind in KINDS)

    if published := folder.resolve() == options.REPORTS:
        for stale in folder.glob("figures/*.png"):
            stale.unlink()

    if runs or not any(stored.values()):
        write(runs, folder)

    if published or any(stored[suite] for suite in contest.SUITES):
        contest.write(stored, folder)

    if engines or perplexities:
        text = model_tables.document(engines, perplexities, GENERATED_MODELS)
        (folder / "models.md").write_text(text, encoding="utf-8")

    for run in engines:
        if results.timed_models(run):
            plots.draw_engine(run, folder / "figures")

    if published:
        pictures.draw(folder / "figures")

        for page in pages():
            page.write_text(excerpts.refreshed(page, stored), encoding="utf-8")


def pages() -> list[Path]:
    return sorted([*options.ROOT.glob("README*.md"), *options.REPORTS.glob("*.md")])
