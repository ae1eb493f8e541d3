"""Writes the tables and figures of a folder of results: `python -m benchmarks.report FOLDER`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks import plots, results, tables

GENERATED = "Written by `scripts/evaluate.sh` from the files in `results/`."


def write(runs: Sequence[results.Results], folder: Path, caveat: str = "") -> None:
    """`caveat` is stamped on the tables and on every figure."""
    folder.mkdir(parents=True, exist_ok=True)
    text = tables.document(runs, f"**{caveat}**" if caveat else GENERATED)
    (folder / "results.md").write_text(text, encoding="utf-8")

    for run in runs:
        plots.draw(run, folder / "figures", caveat)


def write_folder(folder: Path) -> None:
    write(results.load_all(folder), folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    if not (runs := results.load_all(folder)):
        parser.error(f"expected result files in {folder / 'results'}; got none")

    write(runs, folder)
