"""Experts of every format, loaded by vLLM's own models and held to the references."""

import copy
import types
from functools import partialmethod

import pytest
import torch
from vllm import _custom_ops
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a8_fp8 as w4a8,
)
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.model_loader.reload import inplace

import ntops_quant
from benchmarks.engine.models import fill
from ntops_quant.integrations import vllm as plugin
from ntops_quant.integrations.vllm import layers, methods, sources
from tests.integrations.vllm_ranks import checkpoints, host
from tests.integrations.vllm_ranks.checkpoints import (
    EXPERTS,
    HIDDEN,
    ChannelFp8,
    Checkpoint,
    CompressedFp8,
    CompressedMxfp4,
    Fp8,
    Int4,
    Mxfp4,
    Nvfp4,
    Plain,
    assert_reloads_and_save,
    loaded,
    mlp,
    qwen,
    restored,
    scaled_fp8_quant,
    served,
    with_options,
)
from tests.integrations.vllm_ranks.fixtures import DEEPSEEK, distance, finish
from tests.support import randn

CASES = {
    "fp8": (Fp8(), 256, "fp8_moe"),
    "compressed fp8": (CompressedFp8(), 256, "fp8_moe"),
    "mxfp4": (Mxfp4(), 64, "mxfp4_moe"),
    "compressed mxfp4": (CompressedMxfp4(), 64, "mxfp4_moe"),
    "compressed int4": (Int4("compressed-tensors", 32), 64, "int4_moe"),
    "compressed int4, zeros": (Int4("compressed-tensors", 32, zeros=True), 64, "int4_moe"),
    "gptq": (Int4("gptq", 64), 128, "int4_moe"),
    "awq": (Int4("awq", 32, zeros=True), 64, "int4_moe"),
    "modelopt nvfp4": (Nvfp4("modelopt"), 64, "nvfp4_moe"),
    "compressed nvfp4": (Nvfp4("compressed"), 64, "nvfp4_moe"),
}

# A rank casts over its own columns, so only whole experts agree closely with the reference.
BY_TOKEN = {
    "fp8 by channel": (ChannelFp8("compressed", "channel"), 128, "fp8_moe"),
    "compressed fp8 by tensor": (ChannelFp8("compressed", "tensor"), 128, "fp8_moe"),
    "fp8 by tensor": (ChannelFp8("fp8", "tensor"), 128, "fp8_moe"),
    "modelopt fp8": (ChannelFp8("modelopt", "tensor"), 128, "fp8_moe"),
}

# Tensor parallelism cuts through their groups, so vLLM halves those, and holds them as bytes.
CUT = {
    "gptq, cut": (Int4("gptq", 64), 64, "int4_moe"),
    "awq, cut": (Int4("awq", 64, zeros=True), 64, "int4_moe"),
}


@pytest.mark.parametrize(
    ("case", "expert_parallel"),
    [*((c, False) for c in CASES | CUT), *((c, True) for c in ("fp8", "mxfp4", *BY_TOKEN))],
)
def test_sharded_experts_add_up(case, expert_parallel, tmp_path, log):
    form, inner, operator = (CASES | CUT | BY_TOKEN)[case]
    weights, options = Checkpoint(form, inner), {"enable_expert_parallel": expert_parallel}

    with loaded(weights, qwen(form, inner), tmp_path, **options) as (model, config):
        weights.assert_served(model, config)

    assert any(line.endswith(f" with {operator}") for line in log)


@pytest.mark.parametrize("case", ["fp8", "awq, cut", "fp8 by tensor"])
def test_the_kernels_read_the_layers_parameters(case, tmp_path, expert_kernels):
    weights = Checkpoint(*(sizes := (CASES | CUT | BY_TOKEN)[case][:2]))
    options = {"enable_expert_parallel": case in BY_TOKEN}

    with loaded(weights, qwen(*sizes), tmp_path, **options) as (model, config):
        weights.assert_served(model, config)


def test_int4_experts_cast_their_inputs_if_the_checkpoint_asks(tmp_path, monkeypatch):
    monkeypatch.setattr(w4a8, "select_w4a8_moe_backend", lambda **_: (None, None))
    monkeypatch.setattr(checkpoints, "HIDDEN", 256)
    weights = Checkpoint(form := Int4("compressed-tensors", 128, cast=True), 256)

    with loaded(weights, qwen(form, 256), tmp_path, enable_expert_parallel=True) as (model, config):
        assert distance(*weights.results(model, config)[1:]) < 2**-6


def nearest_cast(weights, model, config):
    """Return the `input_quant` whose reference is by far the nearest to the layer's result."""
    errors = {}

    for cast in (None, "fp8_per_group", "fp8_per_token"):
        weights.form.cast = cast
        errors[cast] = distance(*weights.results(model, config)[1:])

    best, second, _ = sorted(errors, key=errors.get)

    assert errors[best] < errors[second] / 2

    return best


@pytest.mark.parametrize(
    ("case", "asked", "cast"),
    [
        ("mxfp4", {"moe": {"activation": "fp8_per_block_dynamic"}}, "fp8_per_group"),
        ("mxfp4", {"targets": {"re:.*experts": {"activation": "fp8_per_token"}}}, "fp8_per_token"),
        ("mxfp4", {"targets": {"re:.*o_proj": {"activation": "fp8_per_token"}}}, None),
        ("gptq", {"moe": {"activation": "fp8_per_token"}}, "fp8_per_token"),
    ],
)
def test_experts_cast_their_inputs_on_request(case, asked, cast, tmp_path, monkeypatch, log):
    monkeypatch.setattr(checkpoints, "HIDDEN", 256)
    weights = Checkpoint(form := copy.copy(CASES[case][0]), 256)
    options = {"enable_expert_parallel": True, "quantization_config": asked}

    with loaded(weights, qwen(form, 256), tmp_path, **options) as (model, config):
        assert nearest_cast(weights, model, config) == cast

    assert any("experts with FP8 inputs with" in line for line in log) is bool(cast)


@pytest.mark.parametrize(
    ("backend", "asked", "cast"),
    [
        ("HUMMING", None, "fp8_per_group"),
        ("HUMMING", {"moe": {"activation": None}}, None),
        ("MARLIN", None, None),
    ],
)
def test_mxfp4_experts_cast_where_vllm_would(backend, asked, cast, tmp_path, monkeypatch):
    # DeepSeek-V4's configuration builds its method with this key.
    key, method = sources.keys.kMxfp8Dynamic, mxfp4.Mxfp4MoEMethod
    chosen = mxfp4.Mxfp4MoeBackend[backend], None
    monkeypatch.setattr(method, "__init__", partialmethod(method.__init__, activation_key=key))
    monkeypatch.setattr(mxfp4, "select_deepseek_v4_mxfp4_moe_backend", lambda _: chosen)
    monkeypatch.setattr(checkpoints, "HIDDEN", 256)
    weights = Checkpoint(form := Mxfp4(), 256)
    options = {"enable_expert_parallel": True, "quantization_config": asked}

    with loaded(weights, qwen(form, 256), tmp_path, **options) as (model, config):
        assert nearest_cast(weights, model, config) == cast


@pytest.mark.parametrize("method", ["fp8_per_block", "fp8_per_tensor"])
def test_experts_are_quantized_online(method, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", scaled_fp8_quant)
    weights, options = Checkpoint(Plain(), 256), {"quantization": method}

    with loaded(weights, qwen(Plain(), 256), tmp_path, **options) as (model, config):
        assert served(model)
        assert distance(*weights.results(model, config)[1:]) < 2**-3


@pytest.mark.parametrize(("inner", "ranks", "block"), [(128, 2, 64), (128, 4, 32)])
def test_fp8_blocks_shrink_with_a_ranks_share(inner, ranks, block, tmp_path, monkeypatch):
    weights = Checkpoint(form := Fp8(), inner)
    with_options(monkeypatch, tp_size=ranks)

    # Of four ranks, our two stand for the first half.
    for matrices in weights.experts.values():
        matrices[2][0].view(torch.uint8)[:, 2 * block :] = 0

    with loaded(weights, qwen(form, inner), tmp_path) as (model, config):
        assert mlp(model).experts.routed_experts.w2_weight_scale_inv.shape[1] == HIDDEN // block
        weights.assert_served(model, config, block=block)


def test_fp8_experts_cast_to_powers_of_two_if_vllm_would(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "is_deep_gemm_e8m0_used", lambda: True)
    weights = Checkpoint(form := Fp8(), 256)

    with loaded(weights, qwen(form, 256), tmp_path) as (model, config):
        right, wrong = (
            distance(*weights.results(model, config, pow2_scale=p)[1:]) for p in (True, False)
        )

    assert right < wrong / 2


HALVES = {"activation": "swigluoai_uninterleave", "swiglu_limit": 0.5, "swiglu_alpha": 3.0}
SITU = {"activation": "situ", "activation_situ_beta": 0.5}


@pytest.mark.parametrize(
    ("case", "theirs", "ours"),
    [
        ("fp8", {"swiglu_limit": 0.5}, {"activation": "clamped_silu", "limit": 0.5}),
        ("mxfp4", SITU, {"activation": "situ", "gate_cap": 0.5, "up_cap": None}),
        (
            "gptq",
            HALVES | {"swiglu_beta": 1.0},
            {"activation": "swigluoai_halves", "limit": 0.5, "alpha": 3.0},
        ),
        (
            "mxfp4",
            SITU | {"activation_situ_linear_beta": 1.0},
            {"activation": "situ", "gate_cap": 0.5, "up_cap": 1.0},
        ),
    ],
)
def test_the_models_activation_is_used(case, theirs, ours, tmp_path, monkeypatch):
    with_options(monkeypatch, **theirs)
    weights = Checkpoint(*(sizes := CASES[case][:2]))

    with loaded(weights, qwen(*sizes), tmp_path) as (model, config):
        weights.assert_served(model, config, **ours)


def test_experts_without_gates(tmp_path, monkeypatch):
    # vLLM builds them only on the platforms that it knows.
    platform = types.SimpleNamespace(is_cuda_alike=lambda: True, is_rocm=lambda: False)
    monkeypatch.setattr("vllm.model_executor.layers.fused_moe.config.current_platform", platform)
    with_options(monkeypatch, activation="relu2_no_mul", ckpt_names=("up_proj", "down_proj", None))
    weights = Checkpoint(*(sizes := CASES["modelopt nvfp4"][:2]))

    for matrices in weights.experts.values():
        del matrices[0]

    with loaded(weights, qwen(*sizes), tmp_path) as (model, config):
        weights.assert_served(model, config, activation="relu2")


def test_shared_experts_and_the_routed_scaling_count_once(tmp_path):
    sizes = {"n_routed_experts": EXPERTS, "moe_intermediate_size": 256, "num_experts_per_tok": 2}
    sizes |= {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
    weights = Checkpoint(Fp8(), 256)

    with host.configured(DEEPSEEK._replace(changes=DEEPSEEK.changes | sizes), tmp_path) as config:
        fill(model := loading.initialize_model(config))
        weights.load(model)
        Checkpoint(Fp8(), 256, ["shared_experts."]).load(model)
        finish(model, config)
        x, got, want = weights.results(model, config)
        shared = tensor_model_parallel_all_reduce(mlp(model).shared_experts(x))

        assert served(model)
        assert distance(got, 2.5 * want + shared) < 2**-5 < distance(got, 2.5 * want) / 2


@pytest.mark.parametrize(
    "case", ["fp8", "compressed int4, zeros", "gptq", "awq, cut", "compressed nvfp4"]
)
def test_experts_are_reloaded_in_place_and_saved(case, tmp_path):
    form, inner, _ = (CASES | CUT)[case]
    new = Checkpoint(form, inner)

    with loaded(Checkpoint(form, inner), qwen(form, inner), tmp_path) as (model, config):
        assert_reloads_and_save(model, config, new, tmp_path)

    with restored(qwen(form, inner), tmp_path) as (model, config):
        new.assert_served(model, config)


@pytest.mark.parametrize("layout", ["gptq", "compressed-tensors"])
def test_vllm_itself_refuses_act_order(layout, tmp_path):
    form = Int4(layout, 32)

    if layout == "gptq":
        form.config["desc_act"] = True
    else:
        form.config["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    with (
        pytest.raises(ValueError, match=r"desc_act|actorder"),
        host.configured(qwen(form, 128), tmp_path),
    ):
        pass


@pytest.mark.parametrize(("case", "declared"), [("fp8", True), ("mxfp4", True), ("gptq", False)])
def test_experts_of_any_format_add_their_biases(case, declared, tmp_path, monkeypatch):
    with_options(monkeypatch, has_bias=declared)
    weights = Checkpoint(*(sizes := CASES[case][:2]))
    gate_up, down = randn(EXPERTS, 2 * sizes[1]), randn(EXPERTS, HIDDEN)

    with host.configured(qwen(*sizes), tmp_path, enable_expert_parallel=True) as config:
        weights.load(model := loading.initialize_model(config))
        layer = mlp(model).experts.routed_experts
        layer.w13_bias.copy_(gate_up[layer._expert_map >= 0])
        layer.w2_bias.copy_(down[layer._expert_map >= 0])
        finish(model, config)
        weights.assert_served(model, config, gate_up_bias=gate_up, down_bias=down)


def test_a_reload_may_not_bring_biases_that_graphs_would_leave_out(tmp_path):
    weights = Checkpoint(*(sizes := CASES["gptq"][:2]))

    with loaded(weights, qwen(*sizes), tmp_path) as (model, config):
        mlp(model).experts.routed_experts.w2_bias.fill_(1)

        with pytest.raises(RuntimeError, match="must have no biases"):
            finish(model, config)

        with pytest.raises(RuntimeError, match="must have no biases"):
            inplace.reload_weights_from_iterator(config, model, [], is_checkpoint_format=False)


def test_batch_invariance_reaches_the_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(methods, "envs", types.SimpleNamespace(VLLM_BATCH_INVARIANT=True))
    weights, moe, asked = Checkpoint(form := Fp8(), 256), ntops_quant.moe, []
    monkeypatch.setattr(ntops_quant, "moe", lambda *a, **k: asked.append(k) or moe(*a, **k))

    with loaded(weights, qwen(form, 256), tmp_path) as (model, config):
        weights.assert_served(model, config)

    assert [options["batch_invariant"] for options in asked] == [True]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "gelu"}, "the activation gelu"),
        ({"swiglu_alpha": 1.702}, "the activation silu"),
        (HALVES | {"swiglu_beta": 0.5}, "the activation swigluoai_uninterleave"),
    ],
)
def test_other_experts_are_left_with_a_reason(options, reason, tmp_path, monkeypatch, log):
    with_options(monkeypatch, **options)

    with host.configured(qwen(Fp8(), 256), tmp_path) as config:
        assert not served(loading.initialize_model(config))

    assert [line.endswith(reason) for line in log] == [True]


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("fp8", "block-FP8 experts"),
        ("gptq", "INT4 experts"),
        ("mxfp4", "MXFP4 experts beyond gpt-oss"),
        ("modelopt nvfp4", "NVFP4 experts"),
    ],
)
@pytest.mark.parametrize("ahead", [False, True])
def test_all_serves_what_the_table_says(case, kind, ahead, tmp_path, monkeypatch, log):
    assert {kind, "INT4 linear layers"} <= set(plugin.BY_DEFAULT)

    monkeypatch.setitem(plugin.BY_DEFAULT, kind, ahead)
    monkeypatch.setattr(layers, "_on_hopper", lambda: True)
    monkeypatch.setenv(plugin.SWITCH, "all")

    with host.configured(qwen(*CASES[case][:2]), tmp_path) as config:
        assert served(loading.initialize_model(config)) is ahead

    assert [f"name {CASES[case][2]} in" in line for line in log] == [True] * (not ahead)
