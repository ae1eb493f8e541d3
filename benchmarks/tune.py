"""Searches for better tiles: `python -m benchmarks.tune TASK`.

From each case's tiles, it times those with one field halved or doubled, and goes on from the best.
On a device without rules of its own it stores the winners of T1 and T2, and the package then uses
them. Elsewhere it only prints the times, from which to improve a rule in `ntops_quant/tuning/`.
"""

import argparse
import fnmatch

import torch

from benchmarks import contest, evaluate, options
from benchmarks.harness import tuner

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("task", type=options.task)
    parser.add_argument("--contest", action="store_true", help="take the contest's cases")
    parser.add_argument("--case", default="*", metavar="PATTERN", help="only the cases so named")
    parser.add_argument("--rounds", type=int, default=3, help="the most moves for a case (3)")
    given = parser.parse_args()

    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU, and Torch finds none")

    every = contest.CASES if given.contest else evaluate.cases([given.task])
    named = [c for c in every if fnmatch.fnmatch(c.name, given.case)]
    cases = [case for case in named if case.op == given.task or not given.contest]

    if not cases:
        parser.error(f"no case of {given.task} matches {given.case!r}")

    tuner.tune(cases, given.rounds)
