"""A run on a GPU, with a pretended one: the method, failures, interruptions and the files."""

import itertools
import json
import os
import signal
from unittest import mock

import pytest
import torch

from benchmarks import evaluate, options, results
from benchmarks.harness import ablations, machine, timing
from ntops_quant.runtime import fallbacks
from tests.tooling import pretend


@pytest.fixture
def gpu(monkeypatch):
    with mock.patch.dict(os.environ):
        yield pretend.install(monkeypatch)


def run(folder, *arguments, report=False):
    quiet = [] if report else ["--no-report"]

    return evaluate.main(["--skip-tests", "--output", str(folder), *quiet, *arguments])


def rows(folder, suite=""):
    found = results.load(folder / "results" / suite / "toy-gpu.json")

    return {row["case"]: row for row in found["rows"] + found["sweep"]}


def raising(error):
    def fault():
        raise error

    return fault


def in_a_graph(fault):
    return lambda: fault() if pretend.gpu.graph else None


def test_every_side_is_spaced_and_the_plain_kernel_is_taken_off(gpu, tmp_path, capsys):
    assert run(tmp_path, report=True) == 0

    (found,) = results.load_all(tmp_path)
    row, printed = rows(tmp_path)["10"], capsys.readouterr().out

    assert found["method"] == "spaced"
    assert (row["us"], row["rivals"]) == (10, {"plain": 20, "built": 30, "tuned": 40})
    assert row["calls"]["tuned"] == "tuned(b)"
    assert row["missing"] == {"absent": "no_such_package is not installed"}
    assert row["ceiling_share"] == 1
    assert [row["case"] for row in found["sweep"]] == ["40"]
    assert "Toy GPU (spaced)" in (tmp_path / "results.md").read_text()
    assert printed.count(" took ") == 4
    assert gpu.starts <= 2
    assert not (tmp_path / "logs").exists()
    assert timing.Graph([lambda: gpu.spend(3)]).replay_us() == 3 + pretend.SPACER_US


def test_no_side_always_follows_the_same_one(gpu, monkeypatch):
    graphs = {str(us): timing.Graph([lambda us=us: gpu.spend(us)]) for us in (1, 2, 3)}
    turns, replay = [], timing.Graph.replay_us
    monkeypatch.setattr(timing.Graph, "replay_us", lambda g, n: turns.append(g) or replay(g, n))

    assert [time.median for time in timing.device_us(graphs).values()] == [1, 2, 3]
    assert set(itertools.pairwise(turns)) >= set(itertools.permutations(graphs.values(), 2))


def test_a_large_case_is_timed_at_the_clock_that_a_long_load_leaves(gpu, tmp_path, monkeypatch):
    def replay(graph):
        """This GPU falls to half its speed 50 ms into a turn."""
        gpu.now += graph.us * (gpu.now - turns[-1] > 50_000)
        at_full_speed(graph)

    turns, at_full_speed = [float("inf")], pretend.Graph.replay
    monkeypatch.setattr(pretend.Graph, "replay", replay)
    monkeypatch.setattr(timing, "_other_data", lambda: turns.append(gpu.now) or torch.zeros(1))
    monkeypatch.setattr(pretend.Toy, "flops", property(lambda case: case.size * 10**9))
    monkeypatch.setattr(evaluate, "cases", lambda *_: [pretend.Toy(100), pretend.Toy(2000)])

    assert run(tmp_path, report=True) == 0

    small, large = rows(tmp_path).values()

    assert (small["us"], small["sustained_ms"]) == (100, 0)
    assert (large["us"], large["rivals"]["plain"]) == pytest.approx((4000, 8000), abs=2)
    assert large["sustained_ms"] == 200
    assert results.load_all(tmp_path)[0]["method"] == "spaced"
    assert "| 2000 † |" in (tmp_path / "results.md").read_text()


def test_each_turn_first_reads_more_than_l2_holds(gpu, monkeypatch):
    graph, reads = timing.Graph([lambda: gpu.spend(3)]), []
    monkeypatch.setattr(torch.Tensor, "sum", lambda data: reads.append((data.nbytes, gpu.now)))
    start = gpu.now
    graph.replay_us()

    assert reads == [(2 * torch.cuda.get_device_properties(0).L2_cache_size, start)]


def test_a_kernel_that_took_a_slower_way_is_named(gpu, tmp_path, monkeypatch):
    from benchmarks.report import tables

    monkeypatch.setattr(fallbacks, "reported", ["`toy` runs with one stage."])
    run(tmp_path)

    assert tables.conditions(results.load_all(tmp_path)[0]).count("with one stage") == 1


def test_a_graph_that_replays_nothing_is_not_timed(gpu, tmp_path):
    gpu.captures = False

    assert run(tmp_path) == 1
    assert "a replay computes nothing" in results.load_all(tmp_path)[0]["failures"][0]["reason"]
    assert rows(tmp_path) == {}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (raising(ImportError("no\nlibrary")), "ImportError: no library"),
        (lambda: 3, "its relative error is 0.5"),
        (raising(pretend.Crash()), "Crash"),
        (in_a_graph(raising(pretend.Crash())), "Crash"),
        (in_a_graph(raising(pretend.Hang())), "Hang"),
    ],
)
def test_a_rival_that_fails_is_missing_and_costs_nothing_else(fault, reason, gpu, tmp_path):
    gpu.faults[10, "plain"] = fault

    assert run(tmp_path) == 0
    assert reason in rows(tmp_path)["10"]["missing"]["plain"]
    assert rows(tmp_path)["10"]["rivals"] == {"built": 30, "tuned": 40}
    assert rows(tmp_path)["20"]["rivals"]["plain"] == 40


def test_a_tuned_rival_needs_only_one_variant(gpu, tmp_path):
    gpu.faults[10, "tuned/b"] = raising(MemoryError())
    run(tmp_path)

    assert rows(tmp_path)["10"]["rivals"]["tuned"] == 50
    assert "tuned" not in rows(tmp_path)["10"]["missing"]


def test_a_long_build_that_fails_is_tried_once(gpu, tmp_path):
    gpu.faults[10, "built"] = raising(OSError("no nvcc"))
    run(tmp_path)

    assert [size for size, side in gpu.log if side == "built"] == [10]
    assert {row["missing"]["built"] for row in rows(tmp_path).values()} == {"OSError: no nvcc"}


def test_a_side_that_keeps_hanging_is_given_up(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "cases", lambda *_: [pretend.Toy(n) for n in range(1, 7)])
    gpu.faults = {(n, "plain"): raising(pretend.Hang()) for n in range(1, 7)}

    assert run(tmp_path, "--jobs=1") == 0
    assert sum(side == "plain" for _, side in gpu.log) == 3


def test_a_rival_that_keeps_crashing_in_the_timing_is_given_up(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "cases", lambda *_: [pretend.Toy(n) for n in range(1, 7)])
    gpu.faults = {(n, "plain"): in_a_graph(raising(pretend.Crash())) for n in range(1, 7)}

    assert run(tmp_path, "--jobs=1") == 0
    assert gpu.starts == 3
    assert "after it crashed or hung on 2" in rows(tmp_path)["6"]["missing"]["plain"]
    assert rows(tmp_path)["6"]["rivals"] == {"built": 18, "tuned": 24}


def test_a_rival_that_faults_only_in_a_replay_costs_its_own_column(gpu, tmp_path):
    gpu.faults[10, "plain"] = in_a_graph(
        lambda: setattr(gpu.graph, "replay", raising(pretend.Crash()))
    )

    assert run(tmp_path) == 0
    assert rows(tmp_path)["10"]["rivals"] == {"built": 30, "tuned": 40}


@pytest.mark.parametrize(("error", "times"), [("CUDA out of memory", 3), ("File exists", 1)])
def test_what_other_workers_caused_is_no_failure(error, times, gpu, tmp_path):
    errors = [RuntimeError(error)] * times
    gpu.faults[10, "ours"] = lambda: raising(errors.pop())() if errors else None

    assert run(tmp_path) == 0
    assert rows(tmp_path)["10"]["us"] == 10


@pytest.mark.parametrize("fault", [lambda: 3, in_a_graph(raising(pretend.Crash()))])
def test_a_failing_case_of_ours_fails_the_run_and_replaces_its_old_time(fault, gpu, tmp_path):
    run(tmp_path)
    gpu.faults[10, "ours"] = fault

    assert run(tmp_path, report=True) == 1
    assert list(rows(tmp_path)) == ["20", "40"]
    assert "### Failed cases\n\n| operator" in (tmp_path / "results.md").read_text()

    gpu.faults.clear()

    assert run(tmp_path, "--resume") == 0
    assert results.load_all(tmp_path)[0]["failures"] == []


def test_a_failing_ablation_fails_the_run_and_keeps_the_row(gpu, tmp_path, monkeypatch):
    def making(fault):
        return lambda: mock.patch.dict(gpu.faults, {(10, "ours"): fault})

    kinds = {"wrong": making(lambda: 3), "slower": making(lambda: gpu.spend(5))}
    monkeypatch.setitem(ablations.ABLATIONS, "toy", kinds)

    assert run(tmp_path) == 1
    assert rows(tmp_path)["10"]["ablations"] == {"slower": 1.5}
    assert "differ from the reference" in rows(tmp_path)["10"]["failed_ablations"]["wrong"]


def test_a_ceiling_that_fails_is_missing(gpu, tmp_path, monkeypatch):
    monkeypatch.setitem(machine.CEILINGS, "bytes_per_second", raising(RuntimeError("no amax")))
    without = [f"--without={name}" for name in ("plain", "built", "tuned")]

    assert run(tmp_path, *without, report=True) == 0
    assert rows(tmp_path)["10"]["ceiling_share"] is None
    assert "is missing: RuntimeError: no amax" in (tmp_path / "results.md").read_text()
    assert "no amax" in (tmp_path / "logs/errors.log").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_what_it_measured_and_what_was_there(number, gpu, tmp_path):
    run(tmp_path, "--commit=old")
    gpu.faults[20, "ours"] = in_a_graph(lambda: signal.raise_signal(number))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    try:
        assert run(tmp_path, "--commit=new") == 130
    finally:
        signal.signal(signal.SIGINT, handler)

    assert [row["commit"] for row in rows(tmp_path).values()] == ["new", "old", "old"]


def test_resuming_times_only_what_is_missing(gpu, tmp_path, monkeypatch):
    run(tmp_path, "--case=toy 1*")
    gpu.log.clear()
    run(tmp_path, "--resume")

    assert {size for size, _ in gpu.log} == {20, 40}
    assert list(rows(tmp_path)) == ["10", "20", "40"]

    monkeypatch.setattr("triton.__version__", "0.1")

    with pytest.raises(SystemExit, match="--resume needs the results' own triton"):
        run(tmp_path, "--resume")


def test_compiling_alone_calls_each_side_once_and_writes_nothing(gpu, tmp_path):
    assert run(tmp_path, "--compile-only", report=True) == 0
    assert len(gpu.log) == len(set(gpu.log)) == 3 * 5
    assert list(tmp_path.iterdir()) == []
    assert run(tmp_path, "--skip-compile") == 0
    assert len(rows(tmp_path)) == 3


def test_a_file_of_another_method_is_kept_whole_and_apart(gpu, tmp_path):
    old = results.load_all(options.REPORTS)[0] | {"gpu": "Toy GPU", "sweep": []}
    old["rows"] = results.rows_of(old, "int4_quant")
    old.pop("method", None)
    (tmp_path / "results").mkdir()

    for name in ("toy-gpu-back-to-back.json", "toy-gpu-back-to-back-2.json"):
        (tmp_path / "results/toy-gpu.json").write_text(text := json.dumps(old))

        assert run(tmp_path, "--resume", report=True) == 0
        assert (tmp_path / "results" / name).read_text() == text
        assert list(rows(tmp_path)) == ["10", "20", "40"]

    page = (tmp_path / "results.md").read_text()

    assert "## Toy GPU (spaced)" in page and "## Toy GPU (back-to-back)" in page
    assert (tmp_path / "figures/int4_quant-toy-gpu-back-to-back.png").exists()


def test_rows_against_another_vllm_are_kept_whole_and_apart(gpu, tmp_path, monkeypatch):
    for version, arguments in ("0.26.0", []), ("0.36.0", ["--resume", "--case=toy 10"]):
        monkeypatch.setattr(machine, "_version", lambda name, v=version: v * (name == "vllm"))

        assert run(tmp_path, *arguments) == 0

    new, old = runs = results.load_all(tmp_path)

    assert [row["case"] for row in new["rows"] + new["sweep"]] == ["10"]
    assert (len(old["rows"]), results.title(old)) == (2, "Toy GPU (spaced, vLLM 0.26.0)")
    assert results.current(runs) == [new]


@pytest.mark.gpu
def test_real_graphs_replay_every_call():
    one = torch.zeros(1, device="cuda")
    graphs = {str(n): timing.Graph([lambda n=n: [one.add_(1) for _ in range(n)]]) for n in (1, 50)}
    times = timing.device_us(graphs)

    assert times["1"].low < times["50"].low
    assert float(one) == sum(n * (1 + 12 * 23) for n in (1, 50))
