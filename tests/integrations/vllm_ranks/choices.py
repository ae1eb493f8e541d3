"""Which layers the plugin takes, and what its log says of them."""

import os

import pytest
import torch
import vllm
from vllm.model_executor import custom_op
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.model_loader import utils as loading

from ntops_quant import runtime
from ntops_quant.integrations import vllm as plugin
from ntops_quant.integrations.vllm import cast, layers, methods
from tests.integrations.vllm_ranks import host
from tests.integrations.vllm_ranks.checkpoints import compressed
from tests.integrations.vllm_ranks.fixtures import DEEPSEEK, GPT_OSS, finish
from tests.support import randn


def attention(config):
    return loading.initialize_model(config).model.layers[0].self_attn.mla_attn


def served(layer):
    return isinstance(layer.quant_method, methods.Method)


def experts(config):
    return loading.initialize_model(config).model.layers[0].mlp.experts.routed_experts


@pytest.mark.parametrize(
    ("switch", "hopper", "served"),
    [("all", True, True), ("all", False, False), ("all, FP8_linear", False, True)],
)
def test_off_hopper_only_a_named_operator_is_served(switch, hopper, served, monkeypatch, log):
    target = runtime.target_of(torch.device("cpu"))._replace(ptx=hopper)
    monkeypatch.setattr(runtime, "target_of", lambda _: target)
    monkeypatch.setattr(host.Host, "is_cuda", lambda _: True)
    monkeypatch.setenv(plugin.SWITCH, switch)

    assert layers.serves("layers", "fp8_linear", {}) is served
    assert ["name fp8_linear in NTOPS_QUANT_VLLM" in line for line in log] == [True] * (not served)


def test_off_hopper_all_leaves_a_model_to_vllm(tmp_path, monkeypatch):
    monkeypatch.setenv(plugin.SWITCH, "all")

    with host.configured(DEEPSEEK, tmp_path) as config:
        config.compilation_config.splitting_ops = ["vllm::unified_mla_kv_cache_update"]
        layer = attention(config)

        assert not layer._served and not RMSNormGated(8)._served
        assert not served(layer.o_proj)
        assert len(config.compilation_config.splitting_ops) == 1


@pytest.mark.parametrize("fnuz", [False, True])
def test_an_fnuz_cache_is_left(fnuz, tmp_path, monkeypatch, log):
    monkeypatch.setattr(host.Host, "is_fp8_fnuz", lambda _: fnuz)

    # vLLM's Triton attention takes an FP8 cache from 8.9 on.
    monkeypatch.setattr(host.Host, "has_device_capability", lambda *_: True)

    with host.configured(DEEPSEEK, tmp_path, kv_cache_dtype="fp8") as config:
        assert attention(config)._served is not fnuz

    assert any(line.endswith("its FP8 cache is fnuz") for line in log) is fnuz


def test_fnuz_codes_are_left(tmp_path, monkeypatch, log):
    monkeypatch.setattr(host.Host, "is_fp8_fnuz", lambda _: True)

    with host.configured(DEEPSEEK, tmp_path) as config:
        assert not served(attention(config).o_proj)

    assert cast._cast.__wrapped__() is fp8_utils.per_token_group_quant_fp8
    assert [line.partition(": ")[2] for line in log] == ["the codes are fnuz"] * 2


def test_a_batched_linear_gets_vllms_own_kernel(tmp_path, log):
    with host.configured(DEEPSEEK, tmp_path) as config:
        layer, x = attention(config).q_b_proj, randn(2, 128)
        layer.is_bmm = True
        layer.quant_method.process_weights_after_loading(layer)

        assert layer.processed_by_vllm
        assert torch.equal(layer(x)[0], x + 1)

    assert [line.endswith("the model reads their weights") for line in log] == [True]


@pytest.mark.parametrize(
    ("stock", "build"),
    [
        (RMSNormGated, lambda _: RMSNormGated(8)),
        (Mixer2RMSNormGated, lambda _: Mixer2RMSNormGated(8, 2)),
        (MultiHeadLatentAttentionWrapper, attention),
    ],
)
def test_another_plugin_keeps_its_layer(stock, build, tmp_path, monkeypatch, log):
    monkeypatch.setattr(custom_op, "op_registry_oot", registry := {**custom_op.op_registry_oot})
    monkeypatch.setattr(layers, "op_registry_oot", registry)
    vendor = stock.register_oot(type("Vendor", (stock,), {}))

    with host.configured(DEEPSEEK, tmp_path) as config:
        assert type(build(config)) is vendor

    assert log == [
        f"ntops_quant leaves {stock.__name__} to vLLM: another plugin has registered Vendor"
    ]


def test_another_plugin_keeps_its_experts(tmp_path, monkeypatch, log):
    stock, own = mxfp4.GptOssMxfp4MoEMethod, {"process_weights_after_loading": lambda *_: None}
    monkeypatch.setattr(
        mxfp4, stock.__name__, type(stock.__name__, (stock,), own | {"__module__": "vendor"})
    )

    with host.configured(GPT_OSS, tmp_path) as config:
        finish(layer := experts(config), config)

    assert not served(layer)
    assert [line.endswith(f"takes this form of {stock.__name__}") for line in log] == [True]


@pytest.mark.parametrize("moved", [False, True])
def test_layers_that_no_operator_takes_are_logged(moved, tmp_path, monkeypatch, log):
    model = DEEPSEEK

    if moved:
        monkeypatch.setattr(methods, "hooked", plugin.hooked - {"fp8_linear"})
    else:
        weights = {"num_bits": 8, "type": "int", "strategy": "channel"}
        inputs = weights | {"strategy": "token", "dynamic": True}
        model = model._replace(quantization=compressed("int-quantized", weights, inputs))

    with host.configured(model, tmp_path) as config:
        finish(loading.initialize_model(config).model.layers[0].mlp, config)

    method = "Fp8LinearMethod" if moved else "CompressedTensorsW8A8Int8"

    assert log == [
        f"ntops_quant leaves quantized {kind}ParallelLinear layers to vLLM: none of the chosen"
        f" operators takes this form of {method}"
        for kind in ("MergedColumn", "Row")
    ]


def test_a_norm_is_logged_only_once_it_runs(tmp_path, log):
    with host.configured(DEEPSEEK, tmp_path):
        norm = RMSNormGated(8)
        assert log == []

        torch.compile(norm, fullgraph=True, backend="aot_eager")(*randn(2, 3, 8))

    assert log == ["ntops_quant serves RMSNormGated with rms_norm_gated"]


def test_other_layers_are_left_with_a_reason(tmp_path, log):
    with host.configured(GPT_OSS, tmp_path, moe_backend="marlin") as config:
        assert not served(experts(config))

    with host.configured(DEEPSEEK, tmp_path, decode_context_parallel_size=2) as config:
        config.kernel_config.linear_backend = "triton"

        assert not (layer := attention(config))._served and not served(layer.o_proj)

    assert [line.partition(": ")[2] for line in log] == [
        "the backend marlin was asked for",
        "a `--linear-backend` was asked for",
        "context parallelism is on",
    ]


@pytest.mark.parametrize(
    ("asked", "left"),
    [
        ({"moe": {"activation": "fp8_per_tensor_dynamic"}}, True),
        ({"targets": {"re:.*experts": {"activation": "fp8_per_tensor_dynamic"}}}, True),
        ({"linear": {"activation": "fp8_per_tensor_dynamic"}}, False),
        ({"moe": {"activation": None}}, False),
    ],
)
def test_a_chosen_cast_that_we_lack_is_left(asked, left, tmp_path, log):
    with host.configured(GPT_OSS, tmp_path, quantization_config=asked) as config:
        assert served(experts(config)) is not left

    assert [line.endswith("`activation` that we lack for MXFP4") for line in log] == [True] * left


def test_hummings_own_setting_leaves_the_experts(tmp_path, monkeypatch, log):
    monkeypatch.setenv("VLLM_HUMMING_INPUT_QUANT_CONFIG", '{"dtype": "int8"}')

    with host.configured(GPT_OSS, tmp_path) as config:
        assert not served(experts(config))

    assert [line.endswith("Humming's own cast") for line in log] == [True]


def test_compiled_graphs_are_keyed_by_what_chooses_the_layers(monkeypatch):
    monkeypatch.setenv("NTOPS_QUANT_PORTABLE", "1")
    factors = vllm.envs.compile_factors()

    assert factors["NTOPS_QUANT_VLLM"] == ",".join(sorted(os.environ[plugin.SWITCH].split(",")))
    assert factors["NTOPS_QUANT_PORTABLE"] == "1"


@pytest.mark.parametrize("switch", ["all", "all,fp8_linear"])
def test_a_moved_hook_costs_its_operator_unless_that_is_named(switch, monkeypatch, log):
    installed = []
    monkeypatch.delattr("vllm.model_executor.layers.quantization.fp8.Fp8LinearMethod")
    monkeypatch.setenv(plugin.SWITCH, switch)
    monkeypatch.setattr(plugin, "hooked", set())
    monkeypatch.setattr(vllm.envs, "environment_variables", {**vllm.envs.environment_variables})

    for module in ("account", *(row[0] for row in plugin.OPERATORS.values())):
        monkeypatch.setattr(f"{plugin.__name__}.{module}.install", lambda: installed.append(1))

    if switch != "all":
        with pytest.raises(RuntimeError, match=f"fp8_linear into vLLM {vllm.__version__}.*Fp8Lin"):
            plugin.install.__wrapped__()

        assert not installed
    else:
        plugin.install.__wrapped__()

        assert {*plugin.OPERATORS} - plugin.hooked == {"fp8_linear"} and installed
        assert ["cannot hook fp8_linear" in line for line in log] == [True]
