"""A judge's first run, with stand-ins for the vendors' chips and for their releases of vLLM."""

import importlib.util
import sys
import types
from unittest import mock

import pytest
import torch

from benchmarks import contest, results
from benchmarks.harness import float64, machine, measure, tuner
from benchmarks.harness.case import Protocol
from ntops_quant import reference, runtime, tuning
from ntops_quant.runtime import fallbacks
from ntops_quant.tuning import stored
from tests import support
from tests.tooling import pretend
from tests.tooling.test_session import gpu, rows, run  # noqa: F401

CPU = torch.device("cpu")
SMALL = {
    "t1": contest.T1((1, 0, 2), 16, 32, "fp16"),
    "t2": contest.T2(3, 128, 128, fmt="e5m2"),
    "t3": contest.T3(2, 128),
    "t4": contest.T4(2, 4, page=16, pages=2, context=50),
}


class OnChip(torch.Tensor):
    """A tensor on a device whose float64 values come out as zeros, as Iluvatar's do."""

    @classmethod
    def __torch_function__(cls, function, kinds, arguments=(), options=None):
        result = super().__torch_function__(function, kinds, arguments, options)

        if not isinstance(result, torch.Tensor):
            return result

        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.Tensor.cpu or (
                function is torch.Tensor.to and CPU in arguments[1:]
            ):
                return result.as_subclass(torch.Tensor)

            return result.zero_() if result.dtype == torch.float64 else result


def right(case, rival):
    """Say whether a baseline runs on the CPU and gives the reference's result."""
    expected = case.expected(measure._inputs(case, 0, CPU))

    try:
        return measure._error(measure._result(rival.prepare, case, CPU), expected) < 0.01
    except (ImportError, RuntimeError):
        return False


@pytest.mark.parametrize("task", SMALL)
def test_our_side_is_right_on_the_portable_path(task, monkeypatch):
    monkeypatch.setenv("NTOPS_QUANT_PORTABLE", "1")

    assert measure.check(SMALL[task], support.DEVICE)[0] < 0.01


@pytest.mark.parametrize("side", ["ours", "predecoded"])
def test_both_sides_of_t1_write_into_one_output(side):
    case = SMALL["t1"]
    prepare = case.ours if side == "ours" else case.rivals()[side].prepare
    call = prepare(case.inputs(0, support.DEVICE)).call

    assert call() is call() and call().dtype == torch.float16
    assert right(case, case.rivals()["predecoded"])


@pytest.mark.parametrize("task", ["t1", "t2"])
def test_without_float64_the_reference_runs_on_the_cpu(task, monkeypatch):
    def on_chip(value):
        if hasattr(value, "checkpoint"):
            vars(value).update({name: on_chip(item) for name, item in vars(value).items()})

            return value

        return value.as_subclass(OnChip)

    case = SMALL[task]
    inputs = case.inputs(0, CPU)
    (want,) = case.expected(inputs)
    inputs = {name: on_chip(value) for name, value in inputs.items()}

    assert float64.works(want) and not float64.works(on_chip(want))
    assert want.any() and not case.expected(inputs)[0].any()

    monkeypatch.setattr(float64, "works", lambda _: False)
    monkeypatch.setattr(measure, "_inputs", lambda *_: inputs)
    monkeypatch.setattr(measure, "_hold", lambda *_: 0)

    assert torch.equal(measure.check(case, CPU)[1][0], want)


def test_without_float64_the_tests_still_tell_right_from_wrong(monkeypatch):
    inputs = {name: value.as_subclass(OnChip) for name, value in SMALL["t2"].inputs(0, CPU).items()}
    monkeypatch.setattr(support, "DEVICE", CPU)
    support.move_references_to_the_cpu(monkeypatch.setattr)
    want = reference.fp8_block_gemm(**inputs).as_subclass(OnChip)
    support.assert_close(want, want, want.dtype)

    with pytest.raises(AssertionError, match="not close"):
        support.assert_close(want * 2, want, want.dtype)


def vendor_vllm(monkeypatch, hygon):
    """Install what the baselines use of Hygon's vLLM 0.9.2, or else of Iluvatar's 0.11.2."""
    platforms = {"rocm": None, "cuda": None} if hygon else {"cuda": None}

    def launch():
        if len(platforms) > 1:
            raise RuntimeError("Only one platform plugin can be activated")

    def rms_norm_gated(x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True):
        launch()

        return reference.rms_norm_gated(x, weight, z, eps=eps, norm_before_gate=norm_before_gate)

    class Mixer2RMSNormGated:
        def forward_cuda(self, x, gate):
            assert self.use_rms_norm and self.tp_size == self.n_groups == 1

            return rms_norm_gated(
                x, self.weight.data, None, gate, self.variance_epsilon, None, False
            )

    class RotaryEmbedding:
        def __init__(self, head_size, rotary_dim, max_position_embeddings, base, neox, dtype):
            launch()

        def forward_cuda(self, positions, query, key=None):
            cos, sin = self.cos_sin_cache[positions, None].float().chunk(2, -1)

            for x in (query, key):
                even, odd = x[..., ::2].float(), x[..., 1::2].float()
                x[..., ::2], x[..., 1::2] = even * cos - odd * sin, odd * cos + even * sin

    def concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale):
        if k_pe.ndim != (2 if hygon else 3):
            raise RuntimeError("wrong shape")

        kv_cache.flatten(0, 1)[slot_mapping] = torch.cat((kv_c, k_pe.flatten(1)), 1)

    layers = "vllm.model_executor.layers"
    modules = {
        "vllm": {},
        "vllm.platforms": {"builtin_platform_plugins": platforms},
        "vllm.config": {"VllmConfig": dict, "set_current_vllm_config": mock.MagicMock()},
        "vllm._custom_ops": {"concat_and_cache_mla": concat_and_cache_mla},
        f"{layers}.rotary_embedding": {"RotaryEmbedding": RotaryEmbedding},
        f"{layers}.mamba.mamba_mixer2": {"Mixer2RMSNormGated": Mixer2RMSNormGated},
        f"{layers}.mamba.ops.layernorm_gated": {} if hygon else {"rms_norm_gated": rms_norm_gated},
    }

    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        vars(module).update(contents)

    monkeypatch.setattr(torch.version, "hip", "6.3" if hygon else None)


@pytest.mark.parametrize(
    ("hygon", "task", "forms"),
    [
        (True, "t3", ["vllm/layer"]),
        (True, "t4", ["vllm/flat key"]),
        (False, "t3", ["vllm/function", "vllm/layer"]),
        (False, "t4", ["vllm/key with heads"]),
    ],
)
def test_each_image_has_a_baseline(hygon, task, forms, monkeypatch):
    vendor_vllm(monkeypatch, hygon)
    case = SMALL[task]

    assert [name for name, rival in case.rivals().items() if right(case, rival)] == forms


@pytest.fixture
def toys(gpu, monkeypatch):  # noqa: F811
    for kind in (pretend.ContestToy, pretend.PortableToy):
        monkeypatch.setattr(kind, "op", "fp8_block_gemm")

    monkeypatch.setattr(pretend.ContestToy, "protocol", Protocol(20, 100, 3))
    monkeypatch.setattr(contest, "CASES", (pretend.ContestToy(5), pretend.PortableToy(7)))

    return gpu


def test_the_contest_has_its_protocol_and_its_own_files(toys, tmp_path, capsys):
    pytest.importorskip("matplotlib")

    assert run(tmp_path, "--contest", "--tune=0", report=True) == 0

    methods = [results.load_all(tmp_path, suite)[0]["method"] for suite in ("contest", "portable")]
    page = (tmp_path / "contest.md").read_text()

    assert (results.load_all(tmp_path), methods) == ([], ["eager", "spaced"])
    assert rows(tmp_path, "contest")["5"]["rivals"]["add_"] == pretend.SPACER_US
    assert rows(tmp_path, "portable")["7"]["rivals"]["tuned"] == 28

    # Compiling, loading and checking make one call each.
    assert toys.log.count((5, "plain")) == 3 + 20 + 3 * 100
    assert "| `tuned` | 4.00x (4.00x), 1 cases |" in page and "3 rounds of 100 calls" in page
    assert "floor of a call" in page and "0.25x" not in page + capsys.readouterr().out
    assert len(list(tmp_path.glob("figures/*.png"))) == 2


def test_empty_graphs_cost_only_the_cases_that_need_graphs(toys, tmp_path):
    toys.captures = False

    assert run(tmp_path, "--contest", "--tune=0") == 0
    assert (list(rows(tmp_path, "contest")), rows(tmp_path, "portable")) == (["5"], {})


@pytest.fixture
def tunable(toys, tmp_path, monkeypatch):
    """Wider tiles are faster. From 256 on they are wrong, though only in the second case."""
    target = runtime.target_of(CPU).portable()._replace(name="Toy GPU")
    start = tuning.Fp8Tiles(16, 64, 1, 1)

    def ours(case, inputs):
        def call():
            width = tuning.fp8_block_gemm().block_n
            toys.spend(640 / width)

            return inputs["x"] * (2 + (width >= 256 and case.size == 6))

        return pretend.Run(call)

    def rule():
        return stored.winner(tuning.Fp8Tiles, target, 1) or start

    monkeypatch.setenv("NTOPS_QUANT_TUNED", str(tmp_path / "tuned"))
    monkeypatch.setattr(tuning, "fp8_block_gemm", rule)
    monkeypatch.setattr(pretend.ContestToy, "ours", ours)
    monkeypatch.setattr(contest, "CASES", (pretend.ContestToy(5), pretend.ContestToy(6)))

    return toys


def test_an_unknown_chip_is_tuned_first_to_tiles_that_are_right(tunable, tmp_path):
    assert run(tmp_path, "--contest") == 0
    assert [row["us"] for row in rows(tmp_path, "contest").values()] == [5, 5]

    suites = results.load_or_exit(tmp_path)
    winners = suites["contest"][0]["tuning"]["winners"]

    assert [tiles["block_n"] for tiles in winners.values()] == [128, 128]

    if importlib.util.find_spec("matplotlib"):
        from benchmarks.report.contest import scores

        assert "tuned first: 2 / 2 cases" in scores(suites)


def test_tiles_that_the_compiler_refuses_do_not_win(tunable, tmp_path, monkeypatch):
    def refuse():
        if tuning.fp8_block_gemm().block_n > 64:
            fallbacks.report_fallback("It runs with one stage.")

    spend = tunable.spend
    monkeypatch.setattr(fallbacks, "reported", [])
    monkeypatch.setattr(tunable, "spend", lambda us: refuse() or spend(us))

    assert run(tmp_path, "--contest") == 0
    assert results.load_all(tmp_path, "contest")[0]["tuning"]["winners"] == {}


def test_tuning_ends_with_its_time(tunable, tmp_path, monkeypatch):
    # A second passes for each simulated microsecond, so the first check uses the time up.
    monkeypatch.setattr(tuner, "time", types.SimpleNamespace(monotonic=lambda: tunable.now))

    assert run(tmp_path, "--contest", "--tune=25", "--jobs=1") == 0
    assert rows(tmp_path, "contest")["5"]["us"] == 10
    assert results.load_all(tmp_path, "contest")[0]["tuning"]["winners"] == {}


def test_hopper_is_not_tuned(tunable, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "is_hopper", lambda: True)

    assert run(tmp_path, "--contest") == 0
    assert rows(tmp_path, "contest")["5"]["us"] == 10
    assert "tuning" not in results.load_all(tmp_path, "contest")[0]
