"""The served layers give what vLLM's own, or the reference, give."""

import pkgutil

import pytest
import torch
from vllm.compilation.counter import compilation_counter
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.model_loader import utils as loading

from benchmarks.engine.models import fill
from ntops_quant import dropin, reference
from ntops_quant.integrations.vllm import layers, linear, sources
from tests.integrations.vllm_ranks import host
from tests.integrations.vllm_ranks.fixtures import DEEPSEEK, distance, finish
from tests.support import BF16, assert_close, assert_same_bits, randn, signature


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

        assert not hasattr(mlp.down_proj, "_input_quant_key")

    assert log == ["ntops_quant serves block-FP8 linear layers with fp8_linear"]


@pytest.mark.parametrize("pow2", [False, True])
def test_only_the_inputs_get_deep_gemms_powers_of_two(pow2, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "is_deep_gemm_e8m0_used", lambda: pow2)
    x = randn(33, 128)

    with host.configured(DEEPSEEK, tmp_path) as config:
        fill(layer := loading.initialize_model(config).model.layers[0].mlp.gate_up_proj)
        stored = layer.weight.data.clone(), layer.weight_scale_inv.data.clone()
        layer.quant_method.process_weights_after_loading(layer)
        got = layer(x)[0]

    assert_same_bits(layer.weight.data, stored[0])
    assert_same_bits(layer.weight_scale_inv.data, stored[1])
    assert distance(got, reference.fp8_linear(x, *stored, pow2_scale=pow2)) < 2**-8


@pytest.mark.parametrize(("asked", "rows"), [("", set(range(1, 17))), ("Skip ", set())])
def test_a_layer_is_warmed_up_for_every_row_count(asked, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("NTOPS_QUANT_VLLM_WARM_UP", asked)
    monkeypatch.setattr(layers, "_WARM", set())
    monkeypatch.setattr(linear.Linear, "apply", lambda *a: seen.add(len(a[2])))
    seen = set()

    with host.configured(DEEPSEEK, tmp_path) as config:
        layer = loading.initialize_model(config).model.layers[0].mlp.down_proj
        layer.quant_method.process_weights_after_loading(layer)

    assert seen == rows


def test_a_bad_warm_up_setting_is_refused(monkeypatch):
    monkeypatch.setenv("NTOPS_QUANT_VLLM_WARM_UP", "0")

    with pytest.raises(ValueError, match=r"`NTOPS_QUANT_VLLM_WARM_UP` must be 'skip' .* got '0'"):
        layers.warm_up("key", print, 1)


def test_fp8_experts_get_our_cast(log):
    x = randn(5, 256)
    got = moe_kernel_quantize_input(x, None, torch.float8_e4m3fn, False, [128, 128])

    for ours, want in zip(got, reference.fp8_quant_per_group(x), strict=True):
        assert_same_bits(ours, want)

    assert log == ["ntops_quant serves FP8 experts' casts with fp8_quant_per_group"]


@pytest.mark.parametrize(("cache_dtype", "traced"), [("auto", True), ("fp8", False)])
def test_mla_rotates_and_stores_as_vllm_does(cache_dtype, traced, tmp_path, monkeypatch, log):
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
    assert log[-1] == "ntops_quant serves MLA's RoPE and cache write with mla_rope_cache"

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

        for tokens in (3, 2):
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
            assert "ntops_quant_rms_norm_gated" in graphs[0].code
            assert_close(norm(x, z), norm.forward_native(x, z), BF16, atol=2**-7)

        spanning = Mixer2RMSNormGated(512, 1)
        assert_same_bits(spanning(x, z), spanning.forward_native(x, z))

    assert log[-1].endswith("Mixer2RMSNormGated to vLLM: a group spans several ranks")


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
