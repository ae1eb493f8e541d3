"""The remote evaluation, against a real `sshd` on loopback with throwaway keys."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
import types
import zipfile
from pathlib import Path

import pytest

from benchmarks import evaluate, options
from benchmarks.remote import agent, client

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")

# This takes the evaluation's place where a test is about the connection.
SLOW = """
    print("first case done", os.getpid(), sys.argv[2:])
    Path("out/results").mkdir(parents=True, exist_ok=True)
    Path("out/results/gpu.json").write_text("one case")
    time.sleep(120)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))

        return probe.getsockname()[1]


def eventually(condition):
    return any(condition() or time.sleep(0.1) for _ in range(300))


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Start a server, which the `ssh` on the path knows as "box"."""
    if SSHD is None:
        pytest.skip("needs openssh-server")

    for name in ("home", "tmp", "bin"):
        (tmp_path / name).mkdir()

    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / key], check=True)

    port, known = free_port(), (tmp_path / "host_key.pub").read_text()
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {known}")
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host_key\nPidFile none\nUsePAM no\n"
        f"AuthorizedKeysFile {tmp_path}/user_key.pub\nStrictModes no\nPasswordAuthentication no\n"
        f"SetEnv HOME={tmp_path}/home TMPDIR={tmp_path}/tmp XDG_CACHE_HOME={tmp_path}/home/cache"
        f" CUDA_VISIBLE_DEVICES=-1 PIP_NO_INDEX=1 PYTHONPATH={os.environ.get('PYTHONPATH', '')}\n"
    )
    (tmp_path / "ssh_config").write_text(
        f"Host box\nPort {port}\nHost closed\nPort {free_port()}\nHost *\nHostName 127.0.0.1\n"
        f"IdentityFile {tmp_path}/user_key\nIdentitiesOnly yes\nBatchMode yes\n"
        f"UserKnownHostsFile {tmp_path}/known\n"
    )

    # The greeting stands for a login script that prints.
    (tmp_path / "bin/ssh").write_text(
        f"#!/bin/sh\necho $$ >{tmp_path}/ssh.pid\nprintf Welcome\n"
        f'exec {shutil.which("ssh")} -F {tmp_path}/ssh_config "$@"\n'
    )
    (tmp_path / "bin/ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)

    with subprocess.Popen(
        [SSHD, "-De", "-f", tmp_path / "sshd_config"], stderr=subprocess.PIPE
    ) as server:
        assert b"listening" in server.stderr.readline()

        folder, output = tmp_path / "it's $(touch x) `here`; *", tmp_path / "out"
        arguments = ["--remote", "box", "--remote-dir", str(folder), "--output", str(output)]
        arguments += ["--remote-python", sys.executable]

        yield types.SimpleNamespace(
            root=tmp_path, folder=folder, output=output, arguments=arguments
        )

        server.kill()


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Send a copy of the project, which a test may change."""
    copy = tmp_path / "copy"
    copy.mkdir()

    for name in client._SENT:
        source = options.ROOT / name
        (shutil.copytree if source.is_dir() else shutil.copy)(source, copy / name)

    monkeypatch.setattr(client, "ROOT", copy)

    return copy


def stand_in(checkout, code):
    head = "import os, sys, time\nfrom pathlib import Path\n"
    (checkout / "scripts/bootstrap.py").write_text(head + textwrap.dedent(code))


def run(host, *arguments):
    return client.evaluate(options.parse([*host.arguments, *arguments]))


def test_the_script_evaluates_there_and_writes_only_in_its_folder(host):
    command = [options.ROOT / "scripts/evaluate.sh", *host.arguments, "--task=t3", "--skip-tests"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "rms_norm_gated 9x128: right" in done.stdout
    assert "rms_norm_gated 9x128: right" in (host.output / "logs/evaluate.log").read_text()
    assert evaluate.NOT_MEASURED_HERE in (host.output / "results.md").read_text()

    figures = list((host.folder / "checkout/out/figures").iterdir())

    assert figures and all(
        path.read_bytes() == (host.output / "figures" / path.name).read_bytes() for path in figures
    )
    assert [*(host.root / "home").iterdir(), *(host.root / "tmp").iterdir()] == []


def test_the_run_gets_what_the_login_shell_sets_up(host, checkout, capsys):
    profile = "export VENDOR=loaded; cd /; read line\n"
    stand_in(checkout, "print('vendor:', os.environ['VENDOR'])")

    for name in (".profile", ".zprofile"):
        (host.root / "home" / name).write_text(profile)

    assert run(host, "--remote-dir=relative") == 0
    assert "vendor: loaded" in capsys.readouterr().out
    assert (host.root / "home/relative/checkout").is_dir()


def test_a_failing_test_fails_the_run_and_the_rest_comes_back(host, checkout, capsys):
    (checkout / "tests/operators/test_rms_norm_gated.py").write_text(
        "def test_it():\n    assert 1 == 2\n"
    )

    assert run(host, "--task=t3") == 1

    printed = capsys.readouterr().out

    assert "FAILED: the tests" in printed and "FAILED with exit code 1 on box" in printed
    assert (host.output / "results.md").exists()


@pytest.mark.parametrize(
    ("fault", "message"), [(signal.SIGKILL, "connection dropped"), (signal.SIGSTOP, "was silent")]
)
def test_a_lost_connection_keeps_what_had_finished(
    fault, message, host, checkout, monkeypatch, capsys
):
    def store_and_break(*arguments):
        store(*arguments)
        time.sleep(0.3)  # The text follows the file.
        os.kill(int((host.root / "ssh.pid").read_text()), fault)

    store = client._store
    stand_in(checkout, SLOW)
    monkeypatch.setattr(client, "_store", store_and_break)
    monkeypatch.setattr(client, "_SILENCE", 3)

    assert run(host, "--task=t2", "--gpu=3", "--headline") == 1

    printed = capsys.readouterr().out
    process = Path("/proc", printed.split("first case done ")[1].split()[0], "cwd")

    assert message in printed
    assert all(f"'--{flag}'" in printed for flag in ("task=fp8_block_gemm", "gpu=3", "headline"))
    assert (host.output / "results/gpu.json").read_text() == "one case"
    assert eventually(lambda: not process.exists())


def test_missing_packages_are_brought_and_earlier_results_sent(host, checkout, monkeypatch):
    with zipfile.ZipFile(host.root / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr(
            "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0"
        )
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")

    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(host.root))
    (host.output / "results").mkdir(parents=True)
    (host.output / "results/old.json").write_text("earlier")
    code = """
        if sys.argv[1] == "missing":
            sys.exit(print("tiny"))

        import pytest, tiny

        Path("out/seen").write_text(tiny.__file__ + Path("out/results/old.json").read_text())
    """
    stand_in(checkout, code)

    assert run(host, "--bring-packages") == 0

    seen = (host.output / "seen").read_text()

    assert seen.startswith(str(host.folder)) and seen.endswith("earlier")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--remote", "closed"], "FAILED on closed: ssh could not connect"),
        (["--remote-python", "true; touch $HOME/x"], "--remote-python must be a Python there"),
    ],
)
def test_a_wrong_host_or_python_is_named(arguments, message, host, capsys):
    assert run(host, *arguments) == 1
    assert message in capsys.readouterr().out
    assert list((host.root / "home").iterdir()) == []


def test_a_folder_with_other_files_is_left_alone(host, capsys):
    (host.folder / "checkout").mkdir(parents=True)
    (host.folder / "checkout/thesis").write_text("precious")

    assert run(host) == 1
    assert "--remote-dir must be new, empty or from an earlier run" in capsys.readouterr().out
    assert [path.name for path in host.folder.rglob("*")] == ["checkout", "thesis"]


def test_a_folder_serves_one_run_at_a_time(tmp_path):
    agent._claim(tmp_path)

    with pytest.raises(OSError, match="another evaluation is running"):
        agent._claim(tmp_path)


def test_files_stay_in_the_output_folder(tmp_path):
    with pytest.raises(client.RemoteError, match="inside the output folder"):
        client._store(tmp_path / "out", "../escaped", b"")


@pytest.mark.parametrize("name", ["box", "me@10.0.0.1", "a.b@corp@gpu-1.lan", "ssh://me@[::1]:22"])
def test_host_names(name):
    assert options.parse(["--remote", name]).remote == name


@pytest.mark.parametrize(
    "argument",
    [
        *(
            f"--remote={name}"
            for name in ("-oProxyCommand=x", "me@-x", "a;b", "$(x)", "a b", "a\n", "")
        ),
        "--remote-python=-c",
        "--remote-dir=somewhere",
        "--gpu=-1",
    ],
)
def test_bad_options_are_refused(argument, capsys):
    with pytest.raises(SystemExit):
        options.parse([argument])

    assert argument.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]
