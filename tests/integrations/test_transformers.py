"""Whole models on the kernels. The other transformers tests run on the references."""

import copy

import pytest
import torch

from ntops_quant import nn
from tests.integrations.models import (
    BLOCK_FP8,
    EXPERTS,
    assert_same_state,
    distance,
    fp8_state,
    logits,
    mxfp4_state,
    names,
    safetensors,
    small,
    transformers,
    use_references,
    write_checkpoint,
)
from tests.support import DEVICE

# isort: split
from ntops_quant.integrations.transformers import convert, from_pretrained


@pytest.mark.parametrize("family", ["Qwen3Next", "Mamba2"])
def test_gated_norms(family):
    stock = small(family)
    ours = convert(copy.deepcopy(stock))

    assert len(names(ours, nn.RMSNormGated)) == 1
    assert distance(ours, stock) < 0.02
    assert_same_state(ours.state_dict(), stock.state_dict())


def test_an_fp8_checkpoint(tmp_path):
    model = small("Llama")
    state = fp8_state(model)
    ours = from_pretrained(write_checkpoint(model, state, BLOCK_FP8, tmp_path)).to(DEVICE)

    assert len(names(ours, nn.Fp8Linear)) == 7
    assert distance(ours, model) < 0.1  # Only we cast the activations.
    assert_same_state(ours.state_dict(), state)


def test_a_gpt_oss_checkpoint(tmp_path):
    model = small("GptOss", num_local_experts=4)
    state = mxfp4_state(model)
    write_checkpoint(model, state, {"quant_method": "mxfp4"}, tmp_path)
    ours = from_pretrained(tmp_path).to(DEVICE)
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    ).to(DEVICE)

    assert len(names(ours, nn.Mxfp4Experts)) == 1
    assert distance(ours, stock) < 0.02
    assert_same_state(ours.state_dict(), state)

    # Weights that were MXFP4 lose nothing by being quantized again.
    assert torch.equal(
        logits(convert(stock, quantize="mxfp4", skip=["*_proj", "lm_head"])), logits(ours)
    )


@pytest.mark.parametrize(
    ("quantize", "kind", "error"), [("fp8", nn.Fp8Linear, 0.15), ("mxfp4", nn.Mxfp4Linear, 0.5)]
)
def test_quantizing_on_the_spot_and_a_round_trip(quantize, kind, error, tmp_path):
    stock, other = (small("Llama", hidden_size=96, intermediate_size=160) for _ in range(2))
    ours = convert(copy.deepcopy(stock), quantize=quantize)
    want = logits(ours)

    assert len(names(ours, kind)) == 7 and type(ours.lm_head) is torch.nn.Linear
    assert 0 < distance(want, stock) < error

    ours.save_pretrained(tmp_path)
    state = safetensors.load_file(tmp_path / "model.safetensors")
    convert(other, quantize=quantize).load_state_dict(state)

    assert_same_state(other.state_dict(), ours.state_dict())
    assert torch.equal(logits(from_pretrained(tmp_path).to(DEVICE)), want)


def test_a_conv1d_is_quantized_as_its_transpose():
    layer = transformers.pytorch_utils.Conv1D(24, 160).to(DEVICE, torch.bfloat16)
    x = torch.randn(3, 160, device=DEVICE, dtype=torch.bfloat16)

    for quantize, error in (("fp8", 0.06), ("mxfp4", 0.2)):
        ours = convert(torch.nn.Sequential(layer), quantize=quantize)

        assert names(ours) == ["0"]
        assert distance(ours(x).float(), layer(x).float()) < error


@pytest.mark.parametrize(("quantize", "error"), [("fp8", 0.15), ("mxfp4", 0.4), ("int4", 0.4)])
def test_a_mixture_of_experts(quantize, error, tmp_path, monkeypatch):
    stock, skip = small("Qwen3Moe"), ["q_proj", "k_proj", "v_proj", "lm_head"]
    ours = convert(copy.deepcopy(stock), quantize=quantize, skip=skip)
    got = logits(ours)
    ours.save_pretrained(tmp_path)

    assert len(names(ours, EXPERTS)) == 1 and 0 < distance(got, stock) < error
    assert torch.equal(logits(from_pretrained(tmp_path).to(DEVICE)), got)

    use_references(monkeypatch)
    assert distance(got, ours) < (0.05 if quantize == "fp8" else 0.02)
