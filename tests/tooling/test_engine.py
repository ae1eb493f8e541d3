"""The engine benchmark's verdicts, with stand-ins for the two engines."""

import importlib.util
import sys
import types

import pytest
import torch
import triton

from benchmarks import results
from benchmarks.engine import __main__ as engine
from benchmarks.engine import models, side
from benchmarks.harness import machine
from benchmarks.harness.worker import Worker


@pytest.fixture
def plugin(monkeypatch, tmp_path):
    """Return what the plugin's side answers, for a test to change."""
    ours = {"seconds": 1.0, "shift": 0.0, "kernels": models.MODELS["Qwen3-Next"].kernels}

    def call(worker, function, *arguments):
        if function is side.start:
            worker.answers = ours if arguments[1] else {"seconds": 2.0, "shift": 0.0, "kernels": ()}

        seconds, shift, kernels = worker.answers.values()
        answers = {
            side.seconds: seconds,
            side.profile: (seconds, dict.fromkeys([*kernels, "attention"], 0.1)),
            side.continuations: ([[1, 2, 3]], [[-5 + shift]]),
            side.score: [[-3 + shift, -5 + shift]],
        }

        return answers.get(function)

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(total_memory=85e9)
    )
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr(machine, "identify", lambda: {"gpu": "X", "versions": {"vllm": "0"}})
    monkeypatch.setattr(sys, "argv", ["engine", "--model=Qwen3-Next", f"--output={tmp_path}"])

    return ours


@pytest.mark.usefixtures("plugin")
def test_a_good_run_is_tabled_and_drawn(tmp_path):
    assert engine.main() == 0
    assert (tmp_path / "models.md").read_text().count("| 2.000x | 1.000x | 2.000x | 100% |") == 4
    assert (tmp_path / "figures/engine-x.png").exists()


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"shift": 0.1}, "log-probabilities disagree"), ({"kernels": ()}, "on our side alone")],
)
def test_a_wrong_or_idle_plugin_fails_the_run(change, reason, plugin, tmp_path):
    plugin.update(change)

    assert engine.main() == 1
    assert reason in results.load_all(tmp_path, "engine")[0]["failures"][0]["reason"]


@pytest.mark.parametrize(("gigabytes", "sizes"), [(10, [1, 1, 1, 1]), (80, [2, 2]), (500, [4])])
def test_models_start_together_as_far_as_they_fit(gigabytes, sizes):
    batches = engine._batches(models.MODELS, gigabytes)

    assert [len(batch) for batch in batches] == sizes
    assert [name for batch in batches for name in batch] == list(models.MODELS)


def test_an_engine_adopts_the_autotuners_choices(monkeypatch):
    @triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[])
    @triton.jit
    def tuned():
        pass

    monkeypatch.setattr("gc.freeze", lambda: None)
    tuned.cache[64,] = tuned.configs[1]
    chosen = side.choices()
    tuned.cache[64,] = tuned.configs[0]
    side.adopt(chosen)

    assert tuned.cache[64,].num_warps == 2


def test_layers_share_their_experts_and_nothing_else():
    def layer():
        return torch.nn.ParameterDict({name: torch.randn(8) for name in ("w2_weight", "router")})

    with models.share_experts():
        first, second = layer(), layer()

    assert first.w2_weight.data_ptr() == second.w2_weight.data_ptr() != layer().w2_weight.data_ptr()
    assert first.router.data_ptr() != second.router.data_ptr()


def test_weights_follow_from_their_names():
    first, second = (torch.nn.Linear(400, 300) for _ in range(2))
    models.fill(first)
    models.fill(second)

    assert torch.equal(first.weight, second.weight)
    assert first(torch.randn(50, 400)).std().item() == pytest.approx(1, abs=0.1)
