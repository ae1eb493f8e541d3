"""The local end. Like `options`, it needs the standard library alone."""

import argparse
import base64
import contextlib
import io
import json
import os
import queue
import shlex
import subprocess
import sys
import tarfile
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

from benchmarks import options as command_line
from benchmarks.options import REPORTS, ROOT
from benchmarks.remote import agent

_SENT = ("ntops_quant", "benchmarks", "scripts", "tests", "reports", "README.md", "pyproject.toml")
_FLAGS = (
    *("contest", "headline", "skip-tests", "no-vllm"),
    *("resume", "compile-only", "skip-compile", "no-report"),
)
_SILENCE = 120  # Seconds without a message, after which a running evaluation's connection is dead.

# The only Python that the remote shell sees. The agent and all else follow on stdin.
_LOADER = "import json, sys; exec(json.loads(sys.stdin.buffer.readline()))"

# A vendor's libraries are often set up by the login shell, whose scripts must not read our stdin.
# csh takes no command as a login shell, and has read its settings already.
_LOGIN = """case ${SHELL:=/bin/sh} in *csh) SHELL=/bin/sh; esac; \
exec "$SHELL" -l -c "cd && $0 <&3" 3<&0 </dev/null"""


class RemoteError(Exception):
    pass


def evaluate(options: argparse.Namespace) -> int:
    """Evaluate on `options.remote`, and write each file under `options.output` as it is made."""
    log = options.output / "logs" / "evaluate.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    print(f"== Sending the checkout to {options.remote}", flush=True)

    try:
        with log.open("w", encoding="utf-8") as file:
            code = _converse(options, file)
    except RemoteError as error:
        outcome, code = f"FAILED on {options.remote}: {error}.", 1
    except KeyboardInterrupt:
        outcome, code = f"Stopped the evaluation on {options.remote}.", 130
    else:
        outcome = f"{f'FAILED with exit code {code}' if code else 'Passed'} on {options.remote}."

    print(f"\n{outcome}\nWhat had finished is in {options.output}, and the log in {log}.")

    return code if code >= 0 else 1


def _converse(options: argparse.Namespace, log: IO[str]) -> int:
    # The shell starts in the home folder, so a quoted `~/` can be `./`.
    python = (
        "." + options.remote_python[1:]
        if options.remote_python[:2] == "~/"
        else options.remote_python
    )
    start = shlex.join(["exec", python, "-Bc", _LOADER])
    command = ["ssh", "-T", "--", options.remote, shlex.join(["exec", "sh", "-c", _LOGIN, start])]

    try:
        ssh = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    except FileNotFoundError:
        raise RemoteError("this machine has no `ssh`") from None

    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(ssh, lines), daemon=True).start()

    try:
        _say(ssh, Path(agent.__file__).read_text(encoding="utf-8"))
        _say(ssh, _request(options))
        running = False

        while line := _next(lines, _SILENCE if running else None):
            if not (line.startswith(agent.MARK) and line.endswith(b"\n")):
                continue

            message = json.loads(line[len(agent.MARK) :])

            if "text" in message:
                running = True

                for stream in (sys.stdout, log):
                    print(message["text"], end="", file=stream, flush=True)
            elif "file" in message:
                _store(options.output, message["file"], base64.b64decode(message["data"]))
            elif "missing" in message:
                _say(ssh, {"wheels": _wheels(**message)})
            elif "error" in message:
                raise RemoteError(message["error"])
            else:
                return message["code"]

        raise RemoteError(_ending(ssh.wait(), running, options.remote_python))
    finally:
        ssh.kill()
        ssh.wait()


def _listen(ssh: subprocess.Popen[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    for line in ssh.stdout or ():
        lines.put(line)

    lines.put(b"")


def _next(lines: queue.SimpleQueue[bytes], patience: float | None) -> bytes:
    try:
        return lines.get(timeout=patience)
    except queue.Empty:
        raise RemoteError(f"the connection was silent for {patience} s") from None


def _say(ssh: subprocess.Popen[bytes], message: Any) -> None:
    # If `ssh` has ended, its exit code says why.
    with contextlib.suppress(BrokenPipeError):
        assert ssh.stdin is not None
        ssh.stdin.write(json.dumps(message).encode() + b"\n")
        ssh.stdin.flush()


def _ending(code: int, running: bool, python: str) -> str:
    if running:
        return (
            "the connection dropped. `python -m benchmarks.report FOLDER` draws what had finished"
        )

    if code == 255:
        return "ssh could not connect, or lost the connection; it says why above"

    return f"--remote-python must be a Python there; got {python!r}, which ended with code {code}"


def _request(options: argparse.Namespace) -> dict[str, Any]:
    updating = options.output == REPORTS
    arguments = ["--update-reports" if updating else "--output=out", f"--timeout={options.timeout}"]
    arguments += [f"--task={task}" for task in options.tasks]
    arguments += [f"--commit={options.commit or command_line.commit()}"]
    arguments += [] if options.gpu is None else [f"--gpu={options.gpu}"]
    arguments += [] if options.jobs is None else [f"--jobs={options.jobs}"]
    arguments += [] if options.tune is None else [f"--tune={options.tune}"]
    arguments += [f"--case={pattern}" for pattern in options.patterns]
    arguments += [f"--without={rival}" for rival in options.without]
    arguments += [f"--{flag}" for flag in _FLAGS if getattr(options, flag.replace("-", "_"))]

    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz", dereference=True) as files:
        for name in _SENT:
            files.add(ROOT / name, name, filter=_wanted)

        # The evaluation merges into these, as it would here.
        if not updating and (options.output / "results").is_dir():
            files.add(options.output / "results", "out/results")

    return {
        "folder": options.remote_dir,
        "checkout": base64.b64encode(archive.getvalue()).decode(),
        "bring": options.bring_packages,
        "arguments": arguments,
        "output": REPORTS.name if updating else "out",
    }


def _wanted(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if Path(entry.name).name in ("__pycache__", "figures", "logs") else entry


def _store(folder: Path, name: str, data: bytes) -> None:
    if not (path := (folder / name).resolve()).is_relative_to(folder):
        raise RemoteError(f"a file must lie inside the output folder; got {name!r}")

    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".part").write_bytes(data)
    os.replace(path.with_suffix(".part"), path)


def _wheels(missing: list[str], python: str, machine: str) -> dict[str, str]:
    """Download what the host lacks, built for its Python."""
    if large := [name for name in missing if name.startswith(("torch", "triton"))]:
        raise RemoteError(f"--bring-packages needs {' and '.join(large)} to be there already")

    # NineToothed's needs are Torch's too.
    alone = [name for name in missing if name.startswith("ninetoothed")]
    others = [name for name in missing if name not in alone]
    tags = [f"--platform=manylinux{tag}_{machine}" for tag in ("_2_28", "_2_27", "_2_24", "2014")]

    with tempfile.TemporaryDirectory() as folder:
        for names in filter(None, (alone, others)):
            print(f"== Bringing {' '.join(names)}", flush=True)
            download = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:"]
            download += [f"--python-version={python}", f"--dest={folder}", *tags]
            download += ["--no-deps"] * (names is alone)

            if subprocess.run([*download, "--", *names]).returncode:
                raise RemoteError(f"this machine could not download {' '.join(names)}")

        return {p.name: base64.b64encode(p.read_bytes()).decode() for p in Path(folder).iterdir()}
