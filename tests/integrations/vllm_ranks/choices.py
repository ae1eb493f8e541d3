"""Which layers the plugin takes, and what its log says of them."""

import dataclasses
import types

import pytest
import torch
import vllm
from vllm.model_executor import custom_op
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.model_loader import utils as loading

from benchmarks.engine.models import fill
from ntops_quant import runtime
from ntops_quant.integrations import vllm as plugin
from ntops_quant.integrations.vllm import cast, experts, layers, linear
from tests.integrations.vllm_ranks import host
from tests.integrations.vllm_ranks.fixtures import DEEPSEEK, GPT_OSS
from tests.support import randn


def attention(config):
    return loading.initialize_model(config).model.layers[0].self_attn.mla_attn


@pytest.fixture
def stock_kernel(monkeypatch):
    """Stands for vLLM's own block-FP8 kernel, of which a CPU has none."""

    class Stock(linear._BASE):
        is_supported = classmethod(lambda *_: (True, None))
        apply_block_scaled_mm = None

        def process_weights_after_loading(self, layer):
            layer.weight.data = layer.weight.data.unflatten(0, (2, -1))

        def apply_weights(self, layer, x, bias):
            return x + 1

    choices = [linear.NtopsQuantFp8Kernel, Stock]
    monkeypatch.setitem(kernels._POSSIBLE_FP8_BLOCK_KERNELS, host.Host._enum, choices)

    return Stock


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


def test_off_hopper_all_leaves_a_model_to_vllm(stock_kernel, tmp_path, monkeypatch):
    monkeypatch.setenv(plugin.SWITCH, "all")

    with host.configured(DEEPSEEK, tmp_path) as config:
        config.compilation_config.splitting_ops = ["vllm::unified_mla_kv_cache_update"]
        layer = attention(config)

        assert not layer._served and not RMSNormGated(8)._served
        assert type(layer.o_proj.quant_method.fp8_linear) is stock_kernel
        assert len(config.compilation_config.splitting_ops) == 1


@pytest.mark.parametrize("fnuz", [False, True])
def test_an_fnuz_cache_is_left(fnuz, tmp_path, monkeypatch, log):
    monkeypatch.setattr(host.Host, "is_fp8_fnuz", lambda _: fnuz)

    # vLLM's Triton attention takes an FP8 cache from 8.9 on.
    monkeypatch.setattr(host.Host, "has_device_capability", lambda *_: True)

    with host.configured(DEEPSEEK, tmp_path, kv_cache_dtype="fp8") as config:
        assert attention(config)._served is not fnuz

    assert [line.endswith("its FP8 cache is fnuz") for line in log] == [True] * fnuz


def test_fnuz_codes_are_left(stock_kernel, tmp_path, monkeypatch, log):
    with host.configured(DEEPSEEK, tmp_path) as config:
        asked = attention(config).o_proj.quant_method.fp8_linear.config

    key = dataclasses.replace(asked.weight_quant_key, dtype=torch.float8_e4m3fnuz)
    monkeypatch.setattr(host.Host, "is_fp8_fnuz", lambda _: True)

    assert linear.NtopsQuantFp8Kernel.can_implement(asked)[0]
    assert not linear.NtopsQuantFp8Kernel.can_implement(
        dataclasses.replace(asked, weight_quant_key=key)
    )[0]
    assert cast._cast.__wrapped__() is fp8_utils.per_token_group_quant_fp8
    assert [line.partition(": ")[2] for line in log] == [
        "the codes are torch.float8_e4m3fnuz",
        "the codes are fnuz",
    ]


def test_a_batched_linear_gets_vllms_own_kernel(stock_kernel, tmp_path, log):
    with host.configured(DEEPSEEK, tmp_path) as config:
        layer, x = attention(config).q_b_proj, randn(2, 128)
        fill(layer)
        layer.is_bmm = True
        layer.quant_method.process_weights_after_loading(layer)

        assert layer.weight.shape == (2, 192, 128)
        assert torch.equal(layer(x)[0], x + 1)

    assert kernels._POSSIBLE_FP8_BLOCK_KERNELS[host.Host._enum][0] is linear.NtopsQuantFp8Kernel
    assert [line.split(" to ")[0] for line in log] == [
        "ntops_quant leaves batched FP8 linear layers"
    ]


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


def test_another_plugin_keeps_its_experts(monkeypatch, log):
    vendor = type("Vendor", (experts.GptOssMxfp4Config,), {})
    monkeypatch.setitem(quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG, "gpt_oss_mxfp4", vendor)
    experts.install()

    assert quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG["gpt_oss_mxfp4"] is vendor
    assert log == ["ntops_quant leaves MXFP4 experts to vLLM: another plugin has registered Vendor"]


def test_a_norm_is_logged_only_once_it_runs(tmp_path, log):
    with host.configured(DEEPSEEK, tmp_path):
        norm = RMSNormGated(8)
        assert log == []

        torch.compile(norm, fullgraph=True, backend="aot_eager")(*randn(2, 3, 8))

    assert log == ["ntops_quant serves RMSNormGated with rms_norm_gated"]


def test_other_layers_are_left_with_a_reason(tmp_path, log):
    with host.configured(GPT_OSS, tmp_path) as config:
        moe = loading.initialize_model(config).model.layers[0].mlp.experts.moe_config
        moe.is_lora_enabled = True
        layer = types.SimpleNamespace(moe_config=moe, apply_router_weight_on_input=False)

        assert not experts._serves(layer)

    with host.configured(DEEPSEEK, tmp_path, decode_context_parallel_size=2) as config:
        assert not attention(config)._served

    assert "ntops_quant leaves MXFP4 experts to vLLM: LoRA is on" in log
    assert any(line.endswith("context parallelism is on") for line in log)


def test_compiled_graphs_are_keyed_by_what_chooses_the_layers(monkeypatch):
    monkeypatch.setenv("NTOPS_QUANT_PORTABLE", "1")
    factors = vllm.envs.compile_factors()

    assert factors["NTOPS_QUANT_VLLM"] == ",".join(sorted(plugin.OPERATORS))
    assert factors["NTOPS_QUANT_PORTABLE"] == "1"


def test_a_missing_hook_is_refused(monkeypatch):
    monkeypatch.delattr("vllm.model_executor.kernels.linear._POSSIBLE_FP8_BLOCK_KERNELS")

    with pytest.raises(RuntimeError, match=f"vLLM {vllm.__version__}.*_POSSIBLE_FP8_BLOCK_KERNELS"):
        plugin.install.__wrapped__()
