"""Writes the tables and figures of a folder of results: `python -m benchmarks.report [FOLDER]`."""

from benchmarks import options, report, results

if __name__ == "__main__":
    parser = options.Parser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "folder", type=options.folder, nargs="?", default=options.REPORTS, help="default: reports/"
    )
    folder = parser.parse_args().folder

    if not any(results.load_or_exit(folder).values()):
        parser.error(f"expected result files in {folder / 'results'}; got none")

    if reason := options.unwritable(folder):
        parser.error(reason)

    report.write_folder(folder)
