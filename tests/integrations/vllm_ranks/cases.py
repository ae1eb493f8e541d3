"""The plugin inside vLLM. `tests/integrations/test_vllm.py` runs this file on each of two ranks."""

from tests.integrations.vllm_ranks import host  # isort: skip

import importlib.metadata
import logging
import pkgutil
import types

import pytest
import torch
import vllm
from vllm.compilation.counter import compilation_counter
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.model_loader import utils as loading

import ntops_quant_vllm
from benchmarks.engine.models import MODELS, fill
from ntops_quant import dropin, reference
from ntops_quant.integrations import vllm as plugin
from tests.support import BF16, assert_close, assert_same_bits, checkpoint, randn, signature

ATTENTION = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
GPT_OSS = MODELS["gpt-oss-20b"]._replace(
    changes=ATTENTION | {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 6}
)
DEEPSEEK = MODELS["DeepSeek-V3"]
DEEPSEEK = DEEPSEEK._replace(
    changes=DEEPSEEK.changes
    | ATTENTION
    | {"hidden_size": 128, "intermediate_size": 256, "q_lora_rank": 128}
)


@pytest.fixture(scope="module", autouse=True)
def installed():
    # With the package installed, vLLM finds the plugin by itself.
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="ntops_quant"):
        ntops_quant_vllm.register()


@pytest.fixture(autouse=True)
def no_flash_attention(monkeypatch):
    monkeypatch.setattr(mla_attention, "get_mla_prefill_backend", lambda _: lambda **_: None)


@pytest.fixture
def log():
    """vLLM lets only the first rank write."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vllm.ntops_quant").addHandler(handler)

    yield lines

    logging.getLogger("vllm.ntops_quant").removeHandler(handler)


def finish(model, config):
    loading.process_weights_after_loading(model, config.model_config, torch.device("cpu"))


def distance(got, want):
    return (got.float() - want.float()).norm() / want.float().norm()


# Three blocks of the intermediate size do not divide between two ranks.
@pytest.mark.parametrize("expert_parallel", [False, True])
def test_sharded_experts_add_up(expert_parallel, tmp_path):
    gate_up, down = checkpoint(6, 192, 64, 122), checkpoint(6, 64, 96, 122)
    biases = {"gate_up_bias": randn(6, 192), "down_bias": randn(6, 64)}
    x, logits = randn(5, 64), randn(5, 6).float()
    weights, ids = logits.topk(4)
    want = reference.mxfp4_moe(x, ids, weights.softmax(1), gate_up, down, **biases)
    names = [
        f"{p}_proj_{part}" for p in ("gate_up", "down") for part in ("blocks", "scales", "bias")
    ]
    tensors = [*gate_up, biases["gate_up_bias"], *down, biases["down_bias"]]

    with host.configured(GPT_OSS, tmp_path, enable_expert_parallel=expert_parallel) as config:
        model = loading.initialize_model(config)
        model.load_weights(
            (f"model.layers.0.mlp.experts.{name}", tensor.clone())
            for name, tensor in zip(names, tensors, strict=True)
        )
        finish(model, config)
        layer = model.model.layers[0].mlp.experts

        # vLLM's top-k is a CUDA kernel.
        layer.router.select_experts = lambda **_: (weights.softmax(1), ids.int())

        with set_forward_context(None, config):
            got = layer(hidden_states=x, router_logits=logits)

    assert layer.routed_experts.down.shape == ((3, 64, 96) if expert_parallel else (6, 64, 64))
    assert not hasattr(layer.routed_experts, "w13_weight")
    assert distance(got, want) < 2**-7


def test_sharded_fp8_layers_add_up(tmp_path, log):
    shapes = {"gate_proj": (256, 128), "up_proj": (256, 128), "down_proj": (128, 256)}
    weights = {name: reference.fp8_quant_per_block(randn(*shape)) for name, shape in shapes.items()}
    x = randn(3, 128)
    gate, up = (reference.fp8_linear(x, *weights[name]) for name in ("gate_proj", "up_proj"))
    want = reference.fp8_linear(torch.nn.functional.silu(gate) * up, *weights["down_proj"])

    with host.configured(DEEPSEEK, tmp_path) as config:
        model = loading.initialize_model(config)
        fill(model)
        model.load_weights(
            (f"model.layers.0.mlp.{name}.{part}", tensor)
            for name, pair in weights.items()
            for part, tensor in zip(("weight", "weight_scale_inv"), pair, strict=True)
        )
        finish(model, config)
        mlp = model.model.layers[0].mlp

        assert mlp.down_proj.weight.shape == (128, 128)
        assert distance(mlp(x), want) < 2**-7

    assert host.RANK or "ntops_quant serves block-FP8 linear layers with fp8_linear" in log


@pytest.mark.parametrize("rows", [32, 33])
def test_deep_gemm_multiplies_only_many_rows(rows, monkeypatch):
    from ntops_quant.integrations.vllm import linear

    def deep_gemm(a, b, y, is_deep_gemm_e8m0_used):
        calls.append((a[1].stride(), is_deep_gemm_e8m0_used))
        y.copy_(reference.fp8_block_gemm(a[0], b[0], a[1], b[1]))

    monkeypatch.setattr(linear, "fp8_gemm_nt", deep_gemm)
    calls, x, bias = [], randn(rows, 256), randn(64)
    weight = reference.fp8_quant_per_block(randn(64, 256))
    got = torch.ops.vllm.ntops_quant_fp8_linear(x, *weight, bias, True)

    assert calls == ([((1, 36), True)] if rows > 32 else [])
    assert distance(got, reference.fp8_linear(x, *weight, bias=bias, pow2_scale=True)) < 2**-7


def test_fp8_experts_get_our_cast(log):
    x = randn(5, 256)
    got = moe_kernel_quantize_input(x, None, torch.float8_e4m3fn, False, [128, 128])

    for ours, want in zip(got, reference.fp8_quant_per_group(x), strict=True):
        assert_same_bits(ours, want)

    assert host.RANK or log == ["ntops_quant serves FP8 experts' casts with fp8_quant_per_group"]


@pytest.mark.parametrize(("cache_dtype", "traced"), [("auto", True), ("fp8", False)])
def test_mla_rotates_and_stores_as_vllm_does(cache_dtype, traced, tmp_path, monkeypatch):
    def attend(self, q, kv_c, k_pe, cache, metadata, output, **_):
        seen.append((q.clone(), kv_c.clone(), k_pe.clone()))
        output.copy_(q[..., -128:].flatten(1))

    monkeypatch.setattr(mla_attention.MLAAttention, "forward_impl", attend)
    seen, x, positions = [], randn(3, 128), torch.tensor([7, 0, 4000])

    with host.configured(DEEPSEEK, tmp_path) as config:
        config.compilation_config.splitting_ops = ["vllm::unified_mla_kv_cache_update"]
        model = loading.initialize_model(config)
        fill(model)
        finish(model, config)
        layer = model.model.layers[0].self_attn.mla_attn
        inner, dtype = layer.mla_attn, BF16 if cache_dtype == "auto" else torch.uint8
        inner.kv_cache, inner.kv_cache_dtype = torch.zeros(2, 4, 576, dtype=dtype), cache_dtype

        # Without slots, vLLM's own path skips its CUDA write.
        with set_forward_context(None, config):
            MultiHeadLatentAttentionWrapper.forward(layer, positions, x)

        with set_forward_context(
            None, config, slot_mapping={inner.layer_name: torch.tensor([5, -1, 2])}
        ):
            run = torch.compile(layer, fullgraph=True, backend="aot_eager") if traced else layer
            run(positions, x)

    assert "vllm::ntops_quant_mla_rope_cache" in config.compilation_config.splitting_ops

    for want, got in zip(*seen, strict=True):
        assert distance(got, want) < 2**-7

    entries = torch.cat((seen[1][1], seen[1][2][:, 0]), 1)
    entries = entries if cache_dtype == "auto" else entries.to(torch.float8_e4m3fn).view(dtype)
    want = torch.zeros(8, 576, dtype=dtype).index_put((torch.tensor([5, 2]),), entries[::2])
    assert_same_bits(inner.kv_cache.flatten(0, 1), want)


def test_vllm_compiles_a_whole_model_and_cuts_it_at_the_cache_write(tmp_path, monkeypatch):
    def attend(self, q, kv_c, k_pe, cache, metadata, output, **_):
        output.copy_((q[..., -128:] + cache[0, : len(q), None, -128:]).flatten(1))

    monkeypatch.setattr(mla_attention.MLAAttention, "forward_impl", attend)
    compilation = {"mode": "VLLM_COMPILE", "backend": "eager", "cudagraph_mode": "NONE"}
    compilation["compile_sizes"] = []
    compilation["pass_config"] = {"fuse_norm_quant": False, "fuse_act_quant": False}  # CUDA's.

    with host.configured(DEEPSEEK, tmp_path, compilation_config=compilation) as config:
        model = loading.initialize_model(config)
        fill(model)
        finish(model, config)
        inner = model.model.layers[0].self_attn.mla_attn.mla_attn

        for tokens in (3, 5):
            ids, results = torch.arange(tokens), []

            for skip in (False, True):
                inner.kv_cache = torch.zeros(1, 8, 576)
                slots = {inner.layer_name: ids}

                with set_forward_context(None, config, slot_mapping=slots, skip_compiled=skip):
                    results.append(model(ids, ids.clone()))

            assert distance(*results) < 2**-6

    assert compilation_counter.num_piecewise_graphs_seen == 3


def test_gated_norms(tmp_path, log):
    x, z = randn(2, 3, 256)

    with host.configured(DEEPSEEK, tmp_path):
        norms = {
            "Norm": RMSNormGated(256, norm_before_gate=True, activation="sigmoid"),
            "MambaNorm": Mixer2RMSNormGated(512, 4),
        }

        for name, norm in norms.items():
            norm.weight.copy_(randn(256))
            graphs = torch._dynamo.explain(norm)(x, z).graphs

            assert type(norm).__name__ == name
            assert "ntops_quant.rms_norm_gated" in graphs[0].code
            assert_close(norm(x, z), norm.forward_native(x, z), BF16, atol=2**-7)

        spanning = Mixer2RMSNormGated(512, 1)
        assert_same_bits(spanning(x, z), spanning.forward_native(x, z))

    assert host.RANK or log[-1].endswith("Mixer2RMSNormGated to vLLM: a group spans several ranks")


def test_other_layers_are_left_with_a_reason(tmp_path, log):
    from ntops_quant.integrations.vllm import experts

    with host.configured(GPT_OSS, tmp_path) as config:
        moe = loading.initialize_model(config).model.layers[0].mlp.experts.moe_config
        moe.is_lora_enabled = True
        layer = types.SimpleNamespace(moe_config=moe, apply_router_weight_on_input=False)

        assert not experts._serves(layer)

    with host.configured(DEEPSEEK, tmp_path, decode_context_parallel_size=2) as config:
        assert not loading.initialize_model(config).model.layers[0].self_attn.mla_attn._served

    assert host.RANK or "ntops_quant leaves MXFP4 experts to vLLM: LoRA is on" in log
    assert host.RANK or any(line.endswith("context parallelism is on") for line in log)


@pytest.mark.parametrize(
    "original",
    [
        "_custom_ops:concat_and_cache_mla_rope_fused",
        "_custom_ops:scaled_fp8_quant",
        "model_executor.layers.layernorm:RMSNormGated",
        "model_executor.layers.quantization.utils.fp8_utils:per_token_group_quant_fp8",
        "model_executor.layers.quantization.utils.fp8_utils:w8a8_triton_block_scaled_mm",
        "third_party.flash_linear_attention.ops.layernorm_guard:rmsnorm_fn",
    ],
)
def test_drop_ins_have_vllms_signatures(original):
    pair = getattr(dropin, original.partition(":")[2]), pkgutil.resolve_name(f"vllm.{original}")
    ours, theirs = (signature(f.__init__ if isinstance(f, type) else f) for f in pair)

    assert ours == theirs


def test_compiled_graphs_are_keyed_by_the_operators():
    assert vllm.envs.compile_factors()["NTOPS_QUANT_VLLM"] == ",".join(plugin.OPERATORS)


def test_a_missing_hook_is_refused(monkeypatch):
    monkeypatch.delattr("vllm.model_executor.kernels.linear._POSSIBLE_FP8_BLOCK_KERNELS")

    with pytest.raises(RuntimeError, match=f"vLLM {vllm.__version__}.*_POSSIBLE_FP8_BLOCK_KERNELS"):
        plugin.install.__wrapped__()
