"""Writes the tables and figures of a folder of results: `python -m benchmarks.report [FOLDER]`."""

from benchmarks import options, report, results

if __name__ == "__main__":
    parser = options.Parser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "folder", type=options.folder, nargs="?", default=options.REPORTS, help="default: reports/"
    )
    parser.add_argument(
        "--add",
        type=options.folder,
        action="append",
        default=[],
        metavar="DIR",
        help="first take in the results of this output folder, case by case; repeatable",
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="OPERATOR",
        help="leave this operator's comparison with vLLM as it is stored; repeatable",
    )
    chosen = parser.parse_args()
    folder, stored = chosen.folder, results.load_or_exit(chosen.folder)
    added = {source: results.load_or_exit(source) for source in chosen.add}

    for source, found in (added or {folder: stored}).items():
        if not any(found.values()):
            parser.error(f"expected result files in {source / 'results'}; got none")

    known = sorted({op for run in stored[""] for op in results.operators(run)})

    if unknown := [op for op in chosen.keep if op not in known]:
        parser.error(f"argument --keep: expected one of {', '.join(known)}; got {unknown[0]!r}")

    if reason := options.unwritable(folder):
        parser.error(reason)

    for found in added.values():
        for kind, runs in found.items():
            for run in results.current(runs):
                results.save(run if kind else results.without(run, chosen.keep), folder, kind)

    report.write_folder(folder)
