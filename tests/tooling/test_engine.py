"""The engine benchmark's verdicts, with stand-ins for the two engines."""

import importlib.util
import os
import signal
import sys
import threading
import types

import pytest
import torch
import triton

from benchmarks import results
from benchmarks.engine import __main__ as engine
from benchmarks.engine import crowd, models, side
from benchmarks.harness import machine
from benchmarks.harness.worker import Worker
from benchmarks.report import summaries
from ntops_quant import reference
from ntops_quant.integrations.vllm import BY_DEFAULT, words
from ntops_quant.reference.weights import Fp8, Nvfp4


@pytest.fixture
def plugin(monkeypatch, tmp_path):
    """Return what the plugin's side answers, for a test to change."""
    kernels = {kernel for model in models.MODELS.values() for kernel in model.kernels}
    ours = {"seconds": 1.0, "shift": 0.0, "kernels": kernels, "wrong": 0.5}

    def call(worker, function, *arguments):
        if function is os.getpid:
            return None

        if function is side.start:
            worker.answers = ours | (
                {} if arguments[1] else {"seconds": 2.0, "shift": 0.0, "kernels": ()}
            )

        if function is side.mix_up_experts:
            worker.answers["shift"] = ours["wrong"]

        seconds, shift, kernels, _ = worker.answers.values()
        answers = {
            side.mix_up_experts: True,
            side.seconds: seconds,
            side.profile: (seconds, dict.fromkeys([*kernels, "attention"], 0.1)),
            side.continuations: ([[1, 2, 3]], [[-5 + shift]]),
            side.score: [[-3 + shift, -5 + shift]],
        }

        return answers.get(function)

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(crowd, "_send", lambda *_: None)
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
    [
        ({"shift": 0.1}, "log-probabilities disagree"),
        ({"shift": float("nan")}, "log-probabilities disagree"),
        ({"kernels": ()}, "on our side alone"),
        ({"shift": 0.01, "wrong": 0.02}, "wrong experts agree"),
    ],
)
def test_a_wrong_or_idle_plugin_fails_the_run(change, reason, plugin, tmp_path):
    plugin.update(change)

    assert engine.main() == 1
    assert reason in results.load_all(tmp_path, "engine")[0]["failures"][0]["reason"]


@pytest.mark.usefixtures("plugin")
def test_a_later_run_keeps_the_other_models_with_their_commit(tmp_path, monkeypatch):
    for name, commit in (("Qwen3-30B-A3B-INT4", "first"), ("Qwen3-30B-A3B", "second")):
        arguments = [f"--model={name}", f"--commit={commit}", f"--output={tmp_path}"]
        monkeypatch.setattr(sys, "argv", ["engine", *arguments])

        assert engine.main() == 0

    text = (tmp_path / "models.md").read_text()

    assert "INT4, 8 layers | 0.000 | 0.000 | 0.000 | 0.500 | 1.414 | `first` |" in text
    assert "48 layers | 0.000 | 0.000 | 0.000 | 0.500 | 1.414 | `second` |" in text
    assert text.count("| 2.000x | 2.000x |") == 4


@pytest.mark.usefixtures("plugin")
def test_what_stock_lacked_stands_beside_the_figure(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "flashinfer")
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--model=gpt-oss-20b"])

    assert engine.main() == 0

    gpt_oss, qwen = summaries.engine(results.load_all(tmp_path, "engine")[0]).splitlines()[2:4]

    assert "FlashInfer, which vLLM picks for FP8 linear" in qwen and "FlashInfer" not in gpt_oss


def test_quantizing_the_blocks_again_to_powers_of_two_keeps_their_values():
    layer = torch.nn.Module()
    shapes = {"weight": ((512, 512), torch.float8_e4m3fn), "weight_scale_inv": ((4, 4), None)}

    for name, (shape, dtype) in shapes.items():
        setattr(layer, name, torch.nn.Parameter(torch.empty(shape, dtype=dtype), False))

    def values(codes, scales):
        return reference.fp8_dequant(codes, scales, block=(128, 128), out_dtype=torch.float32)

    models.fill(layer)
    seeded = values(layer.weight, layer.weight_scale_inv)

    assert torch.equal(values(*reference.fp8_quant_per_block(seeded, pow2_scale=True)), seeded)
    assert len(layer.weight_scale_inv.unique()) > 1


def test_the_int4_model_has_its_experts_served():
    named = words(engine._sides("Qwen3-30B-A3B-INT4")["ours"])

    assert "int4_moe" in named or ("all" in named and BY_DEFAULT["INT4 experts"])


def test_a_model_is_handed_over_while_a_slower_one_is_stopped(tmp_path, monkeypatch):
    def call(worker, function, *arguments):
        if arguments[:1] == ("slow",):
            begun.set()
            assert resumed.wait(30)
        elif arguments:
            assert begun.wait(30)

        return 7

    def kill(process, number):
        events.append((process, number))

        if number == signal.SIGCONT:
            resumed.set()

    events, begun, resumed = [], threading.Event(), threading.Event()
    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(os, "kill", kill)

    for name, starts in crowd.started({"slow": {"ours": ""}, "fast": {"ours": ""}}, tmp_path, 1):
        assert isinstance(starts["ours"].result(), Worker)
        events.append(name)

    assert events == [(7, signal.SIGSTOP), "fast", (7, signal.SIGCONT), "slow"]


@pytest.mark.parametrize(("gigabytes", "sizes"), [(10, [1] * 10), (80, [4, 3, 2, 1]), (500, [10])])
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


def test_shared_experts_are_taken_in_turn_and_mixed_up_once():
    def layer():
        return torch.nn.ParameterDict({"w2_weight": torch.randn(3, 8)})

    with models.share_experts(2):
        model = torch.nn.ModuleList(layer() for _ in range(3))

    before = [module.w2_weight.clone() for module in model]

    assert torch.equal(before[0], before[2]) and not torch.equal(before[0], before[1])
    assert models.mix_up_experts(model) and not models.mix_up_experts(torch.nn.Linear(2, 2))
    assert all(torch.equal(m.w2_weight, w.roll(1, 0)) for m, w in zip(model, before, strict=True))


def test_layers_take_turns_with_the_modules_that_are_packed():
    def runner():
        return torch.nn.ModuleDict({"routed_experts": torch.nn.Linear(2, 2)})

    model = torch.nn.ModuleList(runner() for _ in range(3))
    models.share_packed_experts(model, 2)

    assert model[0].routed_experts is model[2].routed_experts is not model[1].routed_experts


def test_what_a_deep_model_adds_to_the_residual_is_small():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(400, 300) for name in ("q_proj", "o_proj")})
    models.fill(model, layers=50)
    sizes = [layer(torch.randn(50, 400)).std().item() for layer in model.values()]

    assert sizes == pytest.approx([1, 0.1], rel=0.1)


@pytest.mark.parametrize("scales", ["nvfp4", "channel"])
def test_scaled_weights_keep_the_size_of_their_input(scales):
    fp8, layer = torch.float8_e4m3fn, torch.nn.Module()
    tensors = {
        "nvfp4": {
            "weight": torch.empty(64, 256, dtype=torch.uint8),
            "weight_scale": torch.empty(64, 32, dtype=fp8),
            "weight_scale_2": torch.empty(1),
        },
        "channel": {"weight": torch.empty(64, 512, dtype=fp8), "weight_scale": torch.empty(64, 1)},
    }[scales]

    for name, tensor in tensors.items():
        setattr(layer, name, torch.nn.Parameter(tensor, False))

    models.fill(layer)
    weight = Nvfp4(*tensors.values()) if scales == "nvfp4" else Fp8(*tensors.values(), (1, -1))

    assert reference.linear(torch.randn(50, 512), weight).std().item() == pytest.approx(1, abs=0.15)


def test_weights_follow_from_their_names():
    first, second = (torch.nn.Linear(400, 300) for _ in range(2))
    models.fill(first)
    models.fill(second)

    assert torch.equal(first.weight, second.weight)
    assert first(torch.randn(50, 400)).std().item() == pytest.approx(1, abs=0.1)
