"""The SmolLM2 example, on a small model with its ragged blocks."""

import pytest
import torch

import ntops_quant
from tests.support import DEVICE

transformers = pytest.importorskip("transformers")

from benchmarks import perplexity  # noqa: E402
from examples import smollm2  # noqa: E402


@pytest.fixture
def folder(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 160, "vocab_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=3, initializer_range=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    return str(tmp_path)


def measure(folder, weights, cache):
    return smollm2.measure(smollm2.load(weights, DEVICE, folder), cache, torch.arange(8)[None])


@pytest.mark.parametrize(
    ("weights", "cache", "token_bytes"),
    [
        ("fp8", "e5m6", 6 * 52),
        ("mxfp4", "fp8", 6 * 36),
        ("int4", "bf16", 6 * 64),
        ("nvfp4", "bf16", 6 * 64),
    ],
)
def test_the_kernels_give_the_references_figures(weights, cache, token_bytes, folder):
    got, plain = measure(folder, weights, cache), measure(folder, "bf16", "bf16")

    with perplexity.references() as errors:
        want = measure(folder, weights, cache)

    assert got == pytest.approx(want, rel=0.02)
    assert got["weight_bytes"] < 0.6 * plain["weight_bytes"]
    assert got["cache_bytes_per_token"] == token_bytes
    assert len(errors) == (1 if cache == "bf16" else 3)


@torch.no_grad()
def test_a_quantized_cache_grows_token_by_token(folder):
    model, ids = smollm2.load("bf16", DEVICE, folder), torch.arange(4, device=DEVICE)[None]
    cache = smollm2.new_cache(model, "e5m6")
    model(ids[:, :3], past_key_values=cache)
    got, want = model(ids[:, 3:], past_key_values=cache).logits[0, 0], model(ids).logits[0, 3]

    assert (got - want).norm() < 0.03 * want.norm()


def test_a_wrong_kernel_stops_the_table(folder, monkeypatch):
    right = ntops_quant.linear
    monkeypatch.setattr(ntops_quant, "linear", lambda *a, **k: right(*a, **k) * 1.01)

    with perplexity.references(), pytest.raises(RuntimeError, match="`linear` differs"):
        measure(folder, "int4", "bf16")
