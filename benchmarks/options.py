"""The command lines of the evaluation and the tests. They load before anything is installed."""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REPORTS = ROOT / "reports"

# A task has a `benchmarks/cases/<task>.py` and a `tests/operators/test_<task>.py`.
LABELS = {
    "t1": "mxfp4_grouped_gemm",
    "t2": "fp8_block_gemm",
    "t3": "rms_norm_gated",
    "t4": "mla_rope_cache",
}
_FOUND = sorted(path.stem for path in ROOT.glob("benchmarks/cases/[a-z]*.py"))
TASKS = list(dict.fromkeys([*LABELS.values(), *_FOUND]))


def task(name: str) -> str:
    if (found := LABELS.get(name.lower(), name)) not in TASKS:
        raise argparse.ArgumentTypeError(f"expected {', '.join([*LABELS, *TASKS])}; got {name!r}")

    return found


def host(text: str) -> str:
    """`ssh` may hand a host's name to a shell, through a `ProxyCommand`."""
    if not re.fullmatch(r"(ssh://)?(\w[\w.+@-]*@)?[\w\[:][\w.:%\[\]-]*", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"expected [user@]host or an ssh alias; got {text!r}")

    return text


def path(text: str) -> str:
    if not text or text.startswith("-"):
        raise argparse.ArgumentTypeError(f"expected a path; got {text!r}")

    return text


def index(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected an index from 0 on; got {text!r}")

    return int(text)


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/evaluate.sh",
        description="Test the operators, time them beside vLLM, and write tables and plots.",
    )
    parser.add_argument(
        "--task",
        type=task,
        action="append",
        dest="tasks",
        metavar="TASK",
        help=f"run only this task, and any others so named: {', '.join([*LABELS, *TASKS])}",
    )
    add_common(parser, timeout=600)
    parser.add_argument("--headline", action="store_true", help="leave out the sweeps")
    parser.add_argument("--skip-tests", action="store_true", help="timed cases are still checked")
    parser.add_argument("--no-vllm", action="store_true", help="leave vLLM out of a new .venv")
    parser.add_argument("--gpu", type=index, help="the GPU's index, as in nvidia-smi")
    remote = parser.add_argument_group("on another host")
    remote.add_argument("--remote", type=host, metavar="USER@HOST", help="evaluate there, by ssh")
    remote.add_argument(
        "--remote-dir", type=path, metavar="DIR", help="default: ~/ntops_quant-eval"
    )
    remote.add_argument("--remote-python", type=path, metavar="PYTHON", help="default: python3")
    remote.add_argument(
        "--bring-packages", action="store_true", help="download here what an offline host lacks"
    )

    options = checked(parser, parser.parse_args(arguments))

    if not options.remote and (
        options.remote_dir or options.remote_python or options.bring_packages
    ):
        parser.error("--remote-dir, --remote-python and --bring-packages need --remote")

    options.remote_dir = options.remote_dir or "~/ntops_quant-eval"
    options.remote_python = options.remote_python or "python3"
    options.tasks = list(dict.fromkeys(options.tasks or TASKS))

    return options


def add_common(parser: argparse.ArgumentParser, timeout: float | None = None) -> None:
    """Add the options of every command that measures. Pass its result through `checked`."""
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--output", type=Path, default=ROOT / "out", help="default: out/")
    where.add_argument("--update-reports", action="store_true", help="write to reports/ instead")
    parser.add_argument("--commit", help="the commit to record, for a copy that has no .git")

    if timeout:
        parser.add_argument(
            "--timeout", type=float, default=timeout, help=f"seconds for one case ({timeout:g})"
        )


def checked(parser: argparse.ArgumentParser, options: argparse.Namespace) -> argparse.Namespace:
    options.output = REPORTS if options.update_reports else options.output.resolve()

    if options.output.exists() and not options.output.is_dir():
        parser.error(f"argument --output: expected a folder; got the file {options.output}")

    if not getattr(options, "timeout", 1) > 0:
        parser.error(f"argument --timeout: expected a positive number; got {options.timeout:g}")

    return options


def commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]

    try:
        return subprocess.check_output(
            command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def run_tests(arguments: Sequence[str]) -> int:
    """Run pytest, on several cores where it can: each kernel compiles or interprets on one."""
    workers = ["-n", str(min(os.cpu_count() or 1, 8))] if importlib.util.find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *workers, *arguments]

    return subprocess.run(command, cwd=ROOT, env={"OMP_NUM_THREADS": "1"} | os.environ).returncode
