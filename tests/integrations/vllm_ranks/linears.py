"""Linear layers of every format, loaded by vLLM's own models and held to the references."""

import types

import pytest
import torch
from vllm import _custom_ops
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.quantization import auto_awq
from vllm.model_executor.model_loader import utils as loading
from vllm.platforms.interface import DeviceCapability

from ntops_quant import reference
from ntops_quant.integrations import vllm as plugin
from ntops_quant.integrations.vllm import methods, sources
from tests.integrations.vllm_ranks import host
from tests.integrations.vllm_ranks.checkpoints import (
    HIDDEN,
    ChannelFp8,
    Checkpoint,
    CompressedFp8,
    Int4,
    ModelOptFp8,
    Nvfp4,
    Plain,
    assert_reloads_and_save,
    dense,
    loaded,
    mlp,
    restored,
    scaled_fp8_quant,
)
from tests.integrations.vllm_ranks.fixtures import distance
from tests.support import assert_same_bits, randn

FORMS = {
    "compressed int4": Int4("compressed-tensors", 32),
    "compressed int4 by row": Int4("compressed-tensors", -1),
    "compressed int4, zeros": Int4("compressed-tensors", 32, zeros=True),
    "compressed int4, fp8 inputs": Int4("compressed-tensors", 128, cast=True),
    "gptq": Int4("gptq", 32),
    "awq": Int4("awq", 32, zeros=True),
    "modelopt nvfp4": Nvfp4("modelopt"),
    "compressed nvfp4": Nvfp4("compressed"),
    "compressed fp8": CompressedFp8(),
    "modelopt fp8": ModelOptFp8(),
    "fp8 by channel": ChannelFp8("compressed", "channel"),
    "fp8 by tensor": ChannelFp8("fp8", "tensor"),
    "fp8 weights only": ChannelFp8("compressed", "channel", cast=False),
    "modelopt fp8 by channel": ChannelFp8("modelopt", "channel"),
    "modelopt fp8 by tensor": ChannelFp8("modelopt", "tensor"),
}


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    """compressed-tensors keeps a checkpoint's FP8 inputs only on a GPU with FP8 products."""
    monkeypatch.setattr(host.Host, "get_device_capability", lambda *_, **__: DeviceCapability(9, 0))


def error(model, weights):
    """Return the larger error, of this rank's fused projection or of the summed last one."""
    form, rank = weights.form, get_tensor_model_parallel_rank()
    gate, up, down = (form.weight(*matrix) for matrix in weights.experts[""])
    x, inside, cast = randn(3, HIDDEN), randn(3, 256), {"input_quant": form.cast}
    parts = [reference.linear(x, weight, **cast).chunk(2, 1)[rank] for weight in (gate, up)]

    # Each rank casts its own columns.
    masks = torch.arange(256) // 128 == torch.arange(2)[:, None]
    summed = sum(reference.linear(inside * mask, down, **cast).float() for mask in masks)

    return max(
        distance(mlp(model).gate_up_proj(x)[0], torch.cat(parts, 1)),
        distance(mlp(model).down_proj(inside.chunk(2, 1)[rank].contiguous())[0], summed),
    )


@pytest.mark.parametrize("name", FORMS)
def test_sharded_linears_reload_and_are_saved(name, tmp_path, monkeypatch, log):
    form = FORMS[name]
    first, second = (Checkpoint(form, 256, [""]) for _ in range(2))

    if name == "awq":
        form.config["modules_to_not_convert"] = ["self_attn"]

        # That is vLLM's choice on CUDA.
        monkeypatch.setattr(auto_awq, "AutoAWQLinearMethod", auto_awq.AutoAWQMarlinLinearMethod)

    with loaded(first, dense(form), tmp_path) as (model, config):
        assert_reloads_and_save(model, config, second, tmp_path)
        reloaded = mlp(model).state_dict()

    with restored(dense(form), tmp_path) as (model, _):
        assert error(model, second) < 2**-7

    for key, tensor in mlp(model).state_dict().items():
        assert_same_bits(reloaded[key], tensor)

    assert [line.startswith("ntops_quant serves") for line in log] == [True]


def test_int4_linears_cast_their_inputs_on_request(tmp_path):
    weights = Checkpoint(form := Int4("gptq", 128), 256, [""])
    asked = {"linear": {"activation": "fp8_per_token"}}

    with loaded(weights, dense(form), tmp_path, quantization_config=asked) as (model, _):
        uncast, form.cast = error(model, weights), "fp8_per_token"

        assert error(model, weights) < 2**-7 < uncast / 2


@pytest.mark.parametrize("method", ["fp8_per_block", "fp8_per_channel", "fp8_per_tensor"])
def test_linears_are_quantized_online(method, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", scaled_fp8_quant)
    weights = Checkpoint(Plain(), 256, [""])

    with loaded(weights, dense(Plain()), tmp_path, quantization=method) as (model, _):
        assert isinstance(mlp(model).down_proj.quant_method, methods.Method)
        assert error(model, weights) < 2**-4


def test_the_compiler_sees_vllms_own_cast_if_asked(tmp_path, monkeypatch):
    def backend(graph, _):
        graphs.append(graph.code)

        return graph

    monkeypatch.setenv(plugin.SWITCH, "fp8_linear,fused_cast")
    weights, graphs, x = Checkpoint(form := CompressedFp8(), 256, [""]), [], randn(3, HIDDEN)

    with loaded(weights, dense(form), tmp_path) as (model, _):
        layer = mlp(model).gate_up_proj
        got = torch.compile(layer, fullgraph=True, backend=backend)(x)[0]

        with torch.compiler.set_stance("force_eager"):
            assert error(model, weights) < 2**-6
            assert_same_bits(got, layer(x)[0])

    assert "fp8_block_gemm" in graphs[0] and "float8_e4m3fn" in graphs[0]


@pytest.mark.parametrize("name", ["fp8 by tensor", "modelopt nvfp4"])
def test_a_strict_scheme_keeps_the_checkpoints_cast(name, tmp_path, monkeypatch, log):
    monkeypatch.setattr(sources, "envs", types.SimpleNamespace(VLLM_STRICT_QUANT_SCHEME=True))

    with host.configured(dense(FORMS[name]), tmp_path) as config:
        loading.initialize_model(config)

    assert [line.endswith("VLLM_STRICT_QUANT_SCHEME is on") for line in log] == [True]
