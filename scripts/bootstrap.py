"""Installs what is `missing`, then runs `evaluate` or `test`. It needs the standard library alone.

A Python that has Torch is used as it is, and keeps its Torch, Triton and vLLM. Any other makes
`.venv`.
"""

from __future__ import annotations

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import dependencies

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"

NINETOOTHED = f"ninetoothed=={dependencies.NINETOOTHED}"
VLLM = "vllm==0.36.0"
TOOLS = ("numpy", "sympy", "pytest", "hypothesis", "ml_dtypes", "matplotlib")

# `python -m` would put the current folder first, which may have a `benchmarks/` of its own.
EVALUATE = f"""
import sys
sys.path[0] = {str(ROOT)!r}
from benchmarks.evaluate import main
sys.exit(main())
"""


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"Python 3.10 or newer is needed; got {sys.version.split()[0]}. Set PYTHON.")

    sys.path.insert(0, str(ROOT))

    from benchmarks import options

    command, *arguments = sys.argv[1:]

    if command == "missing":
        return print(*_missing())

    if command == "test":
        _set_up(with_vllm=True)
        sys.exit(options.run_tests(arguments))

    if (chosen := options.parse(arguments)).remote:
        from benchmarks.remote import client

        sys.exit(client.evaluate(chosen))

    _set_up(with_vllm=not chosen.no_vllm)
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.execv(sys.executable, [sys.executable, "-c", EVALUATE, *arguments])


def _set_up(with_vllm: bool) -> None:
    ours = Path(sys.prefix).resolve() == VENV.resolve()

    if not dependencies.has("torch"):
        if not ours:
            _enter_venv()

        # vLLM brings its own Torch, so it goes only into an environment that has none yet.
        if with_vllm and shutil.which("nvidia-smi") and not _install([VLLM]):
            print("vLLM could not be installed; going on without it.")

    if not (missing := _missing()):
        return

    # NineToothed comes without its requirements: pip would install PyPI's Triton over a vendor's.
    others = [name for name in missing if name != NINETOOTHED]
    done = not others or _install([*others, dependencies.numpy(), *["pytest-xdist"] * ours])

    if not (done and (NINETOOTHED not in missing or _install(["--no-deps", NINETOOTHED]))):
        sys.exit(f"Could not install {' '.join(missing)}. Install that, and run this again.")


def _enter_venv() -> None:
    python = VENV / "bin" / "python"

    if not (VENV / "bin" / "pip").exists():
        print(f"== {sys.executable} has no Torch, so this project gets {VENV}", flush=True)

        if subprocess.run([sys.executable, "-m", "venv", VENV]).returncode:
            sys.exit("Could not make a virtual environment. On Debian, install python3-venv.")

    os.execv(python, [str(python), __file__, *sys.argv[1:]])


def _missing() -> list[str]:
    tools = [name for name in TOOLS if dependencies.version(name) is None]
    current = dependencies.version("ninetoothed") == dependencies.NINETOOTHED

    return tools + dependencies.frameworks() + [NINETOOTHED] * (not current)


def _install(requirements: list[str]) -> bool:
    print(f"== Installing {' '.join(requirements)}", flush=True)
    done = subprocess.run([sys.executable, "-m", "pip", "install", *requirements]).returncode == 0
    importlib.invalidate_caches()

    return done


if __name__ == "__main__":
    main()
