"""The engine benchmark's verdicts, with stand-ins for the two engines."""

import importlib.util
import sys

import pytest
import torch

from benchmarks import machine, results
from benchmarks.engine import __main__ as engine
from benchmarks.engine import models, side
from benchmarks.worker import Worker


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
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr(machine, "identify", lambda: {"gpu": "X", "versions": {"vllm": "0"}})
    monkeypatch.setattr(sys, "argv", ["engine", "--model=Qwen3-Next", f"--output={tmp_path}"])

    return ours


@pytest.mark.usefixtures("plugin")
def test_a_good_run_is_tabled_and_drawn(tmp_path):
    assert engine.main() == 0
    assert (tmp_path / "models.md").read_text().count("| 2.00x | 2.00x | 100% |") == 4
    assert (tmp_path / "figures/engine-x.png").exists()


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"shift": 0.1}, "log-probabilities disagree"), ({"kernels": ()}, "on our side alone")],
)
def test_a_wrong_or_idle_plugin_fails_the_run(change, reason, plugin, tmp_path):
    plugin.update(change)

    assert engine.main() == 1
    assert reason in results.load_all(tmp_path, "engine")[0]["failures"][0]["reason"]


def test_weights_follow_from_their_names():
    first, second = (torch.nn.Linear(400, 300) for _ in range(2))
    models.fill(first)
    models.fill(second)

    assert torch.equal(first.weight, second.weight)
    assert first(torch.randn(50, 400)).std().item() == pytest.approx(1, abs=0.1)
