"""Says whose sm_90 machine code differs from the record: `python -m benchmarks.machine_code`.

It compiles the headline cases without a GPU. A case that it does not list keeps its speed.
"""

import argparse
import hashlib
import json
import re
import sys

import torch

from benchmarks import evaluate, options
from benchmarks.harness.case import Case
from ntops_quant.runtime.compiler import offline

RECORD = options.REPORTS / "machine_code.json"


def fingerprints(case: Case) -> list[str]:
    """Return the name, the length and a hash of each kernel that the case launches."""
    run = case.ours(case.inputs(0, torch.device("meta")))

    with offline.compiling() as kernels:
        run.call()

    return [f"{kernel.name} {_digest(offline.machine_code(kernel))}" for kernel in kernels]


def _digest(code: dict[int, str]) -> str:
    # A parameter that comes or goes moves the others in the constant bank, and costs nothing.
    text = re.sub(r"c\[0x0\]\[\w+\]", "parameter", "\n".join(code.values()))

    return f"{len(code)} {hashlib.sha256(text.encode()).hexdigest()[:12]}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.machine_code", description=__doc__)
    parser.add_argument("tasks", nargs="*", type=options.task, help="default: all")
    parser.add_argument("--record", action="store_true", help="make today's code the record")
    chosen = parser.parse_args()

    record = json.loads(RECORD.read_text(encoding="utf-8")) if RECORD.exists() else {}
    cases = (case for case in evaluate.cases(chosen.tasks or options.TASKS) if case.headline)
    today = {f"{case.op} {case.name}": fingerprints(case) for case in cases}
    changed = [name for name in today if today[name] != record.get(name)]

    for name in changed:
        print(f"{name}: {record.get(name)} -> {today[name]}")

    print(f"{len(changed)} of {len(today)} cases differ from the record.")

    if chosen.record:
        RECORD.write_text(json.dumps(record | today, indent=1) + "\n", encoding="utf-8")

    return int(bool(changed) and not chosen.record)


if __name__ == "__main__":
    sys.exit(main())
