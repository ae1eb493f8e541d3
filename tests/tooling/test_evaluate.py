import contextlib
import os
import site
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch

import ntops_quant
from benchmarks import contest, evaluate, options, report, results
from benchmarks.harness import ablations, measure
from benchmarks.harness.worker import Worker, WorkerError
from ntops_quant.runtime.compiler import offline
from tests.support import DEVICE

COMMITTED = results.load_all(options.REPORTS)


def script(*arguments, cwd=None, **variables):
    # Without an index, any attempt to install something fails.
    environment = {"PYTHON": sys.executable, "PIP_NO_INDEX": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [options.ROOT / "scripts/evaluate.sh", *arguments]

    environment = os.environ | environment | variables

    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("task", options.TASKS)
def test_each_task_has_tests_and_right_small_cases(task):
    assert (options.ROOT / options.tests_of(task)).exists()

    for case in evaluate.cases([task], "SMALL"):
        assert measure.check(case, DEVICE)[0] < 0.04


@pytest.mark.parametrize("op", ablations.ABLATIONS)
def test_ablations_stay_right(op):
    case = next(case for case in evaluate.cases(options.TASKS, "SMALL") if case.op == op)

    for ablation in ablations.ABLATIONS[op].values():
        with ablation():
            assert measure.check(case, DEVICE)[0] < 0.04


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("op", "name"), [(op, name) for op, names in ablations.ABLATIONS.items() for name in names]
)
def test_an_ablation_changes_what_a_headline_case_launches(op, name, monkeypatch):
    def launches(case):
        def record(function, grid, arguments, settings):
            numbers = [value for value in arguments if isinstance(value, int | float)]
            seen.append((function.src, grid, numbers, settings))

        seen, run = [], case.ours(case.inputs(0, torch.device("meta")))
        monkeypatch.setattr(offline, "compile_if_asked", record)
        run.call()

        return seen

    def changes(case):
        whole = launches(case)

        assert whole and launches(case) == whole

        with ablations.ABLATIONS[op][name]():
            return launches(case) != whole

    assert any(changes(c) for c in evaluate.cases(options.TASKS) if c.op == op and c.headline)


def test_without_a_gpu_it_checks_offline_and_labels_the_committed_results(tmp_path):
    """It starts in a folder with a `benchmarks/` of its own, and writes under a `~`."""
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/__init__.py").touch()
    home = {"HOME": str(tmp_path / "home"), "PYTHONUSERBASE": site.getuserbase()}
    done = script("--task", "T3", "--skip-tests", "--output=~/x", cwd=tmp_path, **home)

    assert done.returncode == 0, done.stderr
    assert not (tmp_path / "~").exists()

    text = ((tmp_path := tmp_path / "home/x") / "results.md").read_text()

    assert "No speed is measured" in done.stdout
    assert evaluate.NOT_MEASURED_HERE in text
    assert "mla_rope_cache" not in text
    assert len(list(tmp_path.glob("figures/rms_norm_gated-*.png"))) == len(COMMITTED)
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "t9"], "expected t1, t2"),
        (["--output", "/proc/nothing/here"], "expected a folder that can be written"),
        (["--output", __file__], "Not a directory"),
        (["--timeout", "nan"], "expected a positive number"),
        (["--jobs", "0"], "expected a count from 1 on"),
        (["--contest", "--task", "int4"], "expected t1 to t4 with --contest"),
        (["--tune", "5"], "--tune needs --contest"),
    ],
)
def test_bad_command_lines(arguments, message):
    done = script(*arguments)

    assert done.returncode != 0
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--update-reports"], "Only a run on a GPU"),
        (["--gpu", "99"], "--gpu must be the index of a GPU"),
        (["--contest"], "--contest needs a GPU"),
        (["--case", "fp8_linear 7x*"], "--case must match a chosen case"),
        (["--without", "humm"], "--without must name one of the rivals"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    with mock.patch.dict(os.environ), pytest.raises(SystemExit, match=message) as stop:
        evaluate.main(arguments)

    assert (capsys.readouterr().out, str(stop.value).count("\n")) == ("", 0)


def test_a_wrong_result_fails_the_run(monkeypatch, tmp_path, capsys):
    right = ntops_quant.fp8_block_gemm
    monkeypatch.setattr(ntops_quant, "fp8_block_gemm", lambda **inputs: right(**inputs) * 1.03)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    assert evaluate.main(["--task", "t2", "--skip-tests", "--output", str(tmp_path)]) == 1
    assert "differ from the reference" in capsys.readouterr().out


def test_without_rivals_the_report_gives_times_and_reasons(tmp_path):
    alone = {"rivals": {}, "missing": {"marlin": "vLLM is not installed"}}
    rows = [row | alone for row in results.rows_of(COMMITTED[0], "mxfp4_grouped_gemm")]
    report.write([COMMITTED[0] | {"rows": rows, "sweep": []}], tmp_path)
    text = (tmp_path / "results.md").read_text()

    assert "no speed-ups" in text
    assert "vLLM is not installed" in text
    assert f"| {rows[0]['us']:.1f} |" in text
    assert len(list(tmp_path.glob("figures/*.png"))) == 1


def test_the_worker_outlives_an_error_a_crash_and_a_hang():
    worker = Worker(timeout=3)

    for job, reason in [
        ((int, "x"), "ValueError: invalid literal"),
        ((os._exit, 7), "exit code 7"),
        ((time.sleep, 60), "no result after 3 s"),
    ]:
        with pytest.raises(WorkerError, match=reason):
            worker.call(*job)

    assert worker.call(abs, -2) == 2
    worker.close()


@pytest.mark.parametrize("timeout", ["inf", "9999999"])
def test_a_huge_time_limit_is_none(timeout):
    with contextlib.closing(Worker(options.parse(["--timeout", timeout]).timeout)) as worker:
        assert worker.call(abs, -2) == 2


def test_case_names_are_unique():
    names = [(c.suite, c.op, c.name) for c in (*evaluate.cases(options.TASKS), *contest.CASES)]

    assert len(set(names)) == len(names)
