"""The remote end. It is sent as text, so it stands alone, on the standard library.

Messages are lines of JSON. Ours start with `MARK`, since a login script may write to stdout too.
"""

from __future__ import annotations

import base64
import fcntl
import io
import json
import os
import platform
import re
import shutil
import signal
import site
import subprocess
import sys
import tarfile
import threading
import time
import venv
import zipfile
from pathlib import Path
from typing import Any

MARK = b"ntops_quant: "
OWNER = ".ntops_quant-remote"

# With a `HOME` of our own, only these could still lead a cache out of the folder.
_CACHES = re.compile(
    "XDG_|(TRITON|TORCHINDUCTOR|VLLM|DG_JIT|CUDA|PIP)_CACHE"
    "|TRITON_HOME|VLLM_CONFIG_ROOT|PIP_TARGET|PIP_PREFIX|MPLCONFIGDIR"
)


def main() -> None:
    try:
        if sys.version_info < (3, 10):  # noqa: UP036
            raise OSError(f"Python 3.10 or newer is needed; got {platform.python_version()}")

        code = _serve(_receive())
    except (OSError, subprocess.CalledProcessError) as error:
        _send(error=str(error))
    else:
        _send(code=code)


def _send(**message: Any) -> None:
    sys.stdout.buffer.write(b"\n" + MARK + json.dumps(message).encode() + b"\n")
    sys.stdout.buffer.flush()


def _receive() -> dict[str, Any]:
    return json.loads(sys.stdin.buffer.readline())


def _serve(request: dict[str, Any]) -> int:
    folder = _claim(Path(request["folder"]).expanduser().absolute())
    checkout, environment = folder / "checkout", _confined(folder)
    _unpack(base64.b64decode(request["checkout"]), checkout)
    command = [str(_layer(folder / "python")), str(checkout / "scripts" / "bootstrap.py")]

    if request["bring"]:
        missing = subprocess.check_output([*command, "missing"], env=environment, text=True).split()
        version = "{}.{}".format(*sys.version_info)
        _send(missing=missing, python=version, machine=platform.machine())
        _install(_receive()["wheels"], missing, folder / "python")
        environment["PIP_NO_INDEX"] = "1"

    return _run(
        [*command, "evaluate", *request["arguments"]], environment, checkout, request["output"]
    )


def _claim(folder: Path) -> Path:
    """Take a folder that is new, empty, or ours from an earlier run, for as long as we live."""
    folder.mkdir(parents=True, exist_ok=True)

    if not (folder / OWNER).exists() and any(folder.iterdir()):
        raise OSError(f"--remote-dir must be new, empty or from an earlier run; got {folder}")

    try:
        fcntl.flock(os.open(folder / OWNER, os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OSError(f"another evaluation is running in {folder}") from None

    return folder


def _confined(folder: Path) -> dict[str, str]:
    """Return an environment that reads the user's packages and pip settings, and writes here."""
    environment = {k: v for k, v in os.environ.items() if not _CACHES.match(k)}

    for path in (Path.home() / ".config/pip/pip.conf", Path.home() / ".pip/pip.conf"):
        if path.exists():
            environment.setdefault("PIP_CONFIG_FILE", str(path))

    for name, path in (("HOME", folder / "home"), ("TMPDIR", folder / "tmp")):
        path.mkdir(exist_ok=True)
        environment[name] = str(path)

    return environment | {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1", "PIP_USER": "0"}


def _unpack(archive: bytes, checkout: Path) -> None:
    checkout.mkdir(exist_ok=True)

    for path in checkout.iterdir():
        if path.name != ".venv":
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(checkout)


def _layer(folder: Path) -> Path:
    """Make a Python that sees this one's packages, and takes new ones into `folder`."""
    record, parent = folder / "parent", f"{sys.executable} {sys.version}"
    venv.create(folder, clear=not record.exists() or record.read_text() != parent, symlinks=True)
    record.write_text(parent)
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    lines = [f"import site; site.addsitedir({path!r})\n" for path in users + site.getsitepackages()]
    (_packages(folder) / "parent.pth").write_text("".join(lines))

    return folder / "bin" / "python"


def _packages(layer: Path) -> Path:
    return next(layer.glob("lib/python*/site-packages"))


def _install(wheels: dict[str, str], missing: list[str], layer: Path) -> None:
    """Unzip the wheels that were asked for, and those of their needs that this Python lacks."""
    from importlib import metadata

    for filename, data in wheels.items():
        name = filename.partition("-")[0]
        present = metadata.distributions(name=name, path=[str(_packages(layer)), *sys.path])

        if any(need.partition("=")[0] == name for need in missing) or not any(
            True for _ in present
        ):
            zipfile.ZipFile(io.BytesIO(base64.b64decode(data))).extractall(_packages(layer))


def _run(command: list[str], environment: dict[str, str], checkout: Path, output: str) -> int:
    """Pass on what the command prints, and each file of its output whenever that changes."""
    sent, log = _versions(checkout / output), checkout.parent / "evaluate.log"

    with log.open("wb") as sink, log.open(encoding="utf-8", errors="replace") as source:
        process = subprocess.Popen(
            command,
            cwd=checkout,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            start_new_session=True,
        )

        def stop() -> None:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)

        def stop_at_hang_up() -> None:
            os.read(0, 1)
            stop()

        threading.Thread(target=stop_at_hang_up, daemon=True).start()

        try:
            while True:
                time.sleep(0.5)
                code, text, versions = process.poll(), source.read(), _versions(checkout / output)

                for path, _ in versions.items() - sent.items():
                    data = base64.b64encode(path.read_bytes()).decode()
                    _send(file=str(path.relative_to(checkout / output)), data=data)

                # Even without text, this shows that the connection lives.
                _send(text=text)
                sent = versions

                if code is not None:
                    return code
        finally:
            stop()


def _versions(folder: Path) -> dict[Path, tuple[int, int]]:
    paths = [path for path in folder.rglob("*") if path.suffix != ".part" and path.is_file()]

    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in paths}


if __name__ == "__main__":
    main()
