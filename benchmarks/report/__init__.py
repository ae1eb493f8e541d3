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
    runs, engines, perplexities = (results.load_all(folder, kind) for kind in KINDS)
    suites = {suite: results.load_all(folder, suite) for suite in contest.SUITES}

    if runs or not (engines or perplexities or any(suites.values())):
        write(runs, folder)

    if any(suites.values()):
        contest.write(suites, folder)

    if engines or perplexities:
        text = model_tables.document(engines, perplexities, GENERATED_MODELS)
        (folder / "models.md").write_text(text, encoding="utf-8")

    for run in engines:
        if run["rows"]:
            plots.draw_engine(run, folder / "figures")

    if folder.resolve() == options.REPORTS:
        pictures.draw(folder / "figures")

        for page in pages():
            text = excerpts.refreshed(page.read_text(encoding="utf-8"), runs)
            page.write_text(text, encoding="utf-8")


def pages() -> list[Path]:
    return [options.ROOT / "README.md", *sorted(options.REPORTS.glob("*.md"))]
