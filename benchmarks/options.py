"""The command lines of the evaluation and the tests. They load before anything is installed."""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
REPORTS = ROOT / "reports"

# A task has a `benchmarks/cases/<task>.py` and tests; see `tests_of`.
LABELS = {
    "t1": "mxfp4_grouped_gemm",
    "t2": "fp8_block_gemm",
    "t3": "rms_norm_gated",
    "t4": "mla_rope_cache",
}
_FOUND = sorted(path.stem for path in ROOT.glob("benchmarks/cases/[a-z]*.py"))
TASKS = list(dict.fromkeys([*LABELS.values(), *_FOUND]))
_SHARED_TESTS = {
    **dict.fromkeys(("fp8_grouped_gemm", "fp8_moe"), "fp8_experts"),
    **dict.fromkeys(("int4_linear", "int4_moe"), "int4_gemm"),
    **dict.fromkeys(("fp8_channel", "w4a8"), "generic"),
}


def tests_of(task: str) -> str:
    return f"tests/operators/test_{_SHARED_TESTS.get(task, task)}.py"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Say it in one line, without the usage."""
        self.exit(2, f"{self.prog}: error: {message}\n")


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
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 on; got {text!r}")

    return int(text)


def count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a count from 1 on; got {text!r}")

    return int(text)


def folder(text: str) -> Path:
    """A shell leaves the `~` of `--output=~/x` as it is."""
    return Path(os.path.realpath(os.path.expanduser(path(text))))


def unwritable(output: Path) -> str | None:
    """Say why results and figures cannot go into this folder. Nothing is created."""
    for wanted in (output, output / "results", output / "figures", output / "logs"):
        nearest = next(place for place in (wanted, *wanted.parents) if os.path.lexists(place))

        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            return f"expected a folder that can be written; got {nearest} ({error.strerror})"

    return None


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(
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
    parser.add_argument(
        "--contest", action="store_true", help="run the contest's cases, baselines and protocol"
    )
    parser.add_argument(
        "--tune",
        type=index,
        metavar="SECONDS",
        help="with --contest, the limit for tuning T1 and T2 first; default: 300, and 0 on Hopper",
    )
    add_common(parser, timeout=600)
    parser.add_argument("--headline", action="store_true", help="leave out the sweeps")
    parser.add_argument("--skip-tests", action="store_true", help="timed cases are still checked")
    parser.add_argument("--no-vllm", action="store_true", help="leave vLLM out of a new .venv")
    parser.add_argument("--gpu", type=index, help="the GPU's index, as in nvidia-smi")
    _add_economies(parser)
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

    if options.tune is not None and not options.contest:
        parser.error("--tune needs --contest")

    options.remote_dir = options.remote_dir or "~/ntops_quant-eval"
    options.remote_python = options.remote_python or "python3"
    offered = list(LABELS.values()) if options.contest else TASKS
    options.tasks = list(dict.fromkeys(options.tasks or offered))

    if others := [name for name in options.tasks if name not in offered]:
        parser.error(f"argument --task: expected t1 to t4 with --contest; got {others[0]!r}")

    return options


def _add_economies(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("where the GPU's time is short")
    group.add_argument("--resume", action="store_true", help="time only what the output lacks")
    group.add_argument(
        "--case",
        action="append",
        default=[],
        dest="patterns",
        metavar="PATTERN",
        help="only the cases whose 'OPERATOR NAME' matches, such as 'fp8_linear 16x*'; repeatable",
    )
    group.add_argument(
        "--without", action="append", default=[], metavar="RIVAL", help="leave out; repeatable"
    )
    group.add_argument("--jobs", type=count, help="processes that compile; default: up to 16")
    phases = group.add_mutually_exclusive_group()
    phases.add_argument("--compile-only", action="store_true", help="fill the caches, and stop")
    phases.add_argument("--skip-compile", action="store_true", help="after --compile-only")
    group.add_argument("--no-report", action="store_true", help="write no tables or plots")


def add_common(parser: argparse.ArgumentParser, timeout: float | None = None) -> None:
    """Add the options of every command that measures. Pass its result through `checked`."""
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--output", type=folder, default=ROOT / "out", help="default: out/")
    where.add_argument("--update-reports", action="store_true", help="write to reports/ instead")
    parser.add_argument("--commit", help="the commit to record, for a copy that has no .git")

    if timeout:
        parser.add_argument(
            "--timeout", type=float, default=timeout, help=f"seconds for one step ({timeout:g})"
        )


def checked(parser: argparse.ArgumentParser, options: argparse.Namespace) -> argparse.Namespace:
    options.output = REPORTS if options.update_reports else options.output

    if reason := unwritable(options.output):
        parser.error(f"argument --output: {reason}")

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
