"""Writes the tables and figures of a folder of results: `python -m benchmarks.report FOLDER`."""

import argparse
from pathlib import Path

from benchmarks import results
from benchmarks.report import KINDS, write_folder

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    if not any(results.load_all(folder, kind) for kind in KINDS):
        parser.error(f"expected result files in {folder / 'results'}; got none")

    write_folder(folder)
