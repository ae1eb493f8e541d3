import copy
import json

import pytest
import torch

from ntops_quant import nn, reference
from tests.support import BF16, DEVICE, assert_same_bits

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

from ntops_quant.integrations.transformers import convert, from_pretrained  # noqa: E402

HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
CONFIGS = {
    "Llama": HEADS | {"intermediate_size": 256},
    "GptOss": HEADS | {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
    "Mamba2": {"num_heads": 8, "head_dim": 32, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "Qwen3Next": HEADS
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "intermediate_size": 64}
    | {"mlp_only_layers": [0, 1]},
}


def small(family, **changes):
    sizes = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 1}
    config = getattr(transformers, f"{family}Config")(**sizes | CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)

    # The default weights are so small that the logits would hardly feel a wrong layer.
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or "norm" in name:
            parameter.data += torch.randn_like(parameter) / 8

    return model.to(DEVICE).eval()


@torch.no_grad()
def logits(model):
    return model(torch.arange(10, device=DEVICE).view(2, 5)).logits.float()


def distance(model, other):
    return (logits(model) - logits(other)).norm() / logits(other).norm()


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def write_checkpoint(model, state, quantization, folder):
    config = model.config.to_dict() | {"dtype": "bfloat16", "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.save_file(state, folder / "model.safetensors", {"format": "pt"})


def assert_same_state(got, want):
    assert got.keys() == want.keys()

    for name in want:
        assert_same_bits(got[name].cpu(), want[name].cpu())


@pytest.mark.parametrize("family", ["Qwen3Next", "Mamba2"])
def test_gated_norms(family):
    stock = small(family)
    ours = convert(copy.deepcopy(stock))

    assert count(ours, nn.RMSNormGated) == 1
    assert distance(ours, stock) < 0.02
    assert_same_state(ours.state_dict(), stock.state_dict())


def test_an_fp8_checkpoint(tmp_path):
    model, state = small("Llama"), {}

    for name, tensor in model.state_dict().items():
        state[name] = tensor

        if name.endswith("proj.weight"):
            state[name], state[f"{name}_scale_inv"] = reference.fp8_quant_per_block(tensor)
            tensor.copy_(
                reference.fp8_dequant(state[name], state[f"{name}_scale_inv"], block=(128, 128))
            )

    write_checkpoint(
        model, state, {"quant_method": "fp8", "weight_block_size": [128, 128]}, tmp_path
    )
    ours = from_pretrained(tmp_path).to(DEVICE)

    assert count(ours, nn.Fp8Linear) == 7
    assert distance(ours, model) < 0.1  # Only we cast the activations.
    assert_same_state(ours.state_dict(), state)


def test_a_gpt_oss_checkpoint(tmp_path):
    model = small("GptOss")
    state = model.state_dict()

    for name in [name for name in state if name.endswith("_proj")]:
        blocks, state[f"{name}_scales"] = reference.mxfp4_quant(state.pop(name).mT.contiguous())
        state[f"{name}_blocks"] = blocks.unflatten(2, (-1, 16))

    write_checkpoint(model, state, {"quant_method": "mxfp4"}, tmp_path)
    ours = from_pretrained(tmp_path).to(DEVICE)
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    ).to(DEVICE)

    assert count(ours, nn.Mxfp4Experts) == 1
    assert distance(ours, stock) < 0.02
    assert_same_state(ours.state_dict(), state)

    ours.save_pretrained(tmp_path / "again")
    assert_same_state(from_pretrained(tmp_path / "again").state_dict(), state)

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

    assert count(ours, kind) == 7 and type(ours.lm_head) is torch.nn.Linear
    assert 0 < distance(ours, stock) < error

    safetensors.save_file(ours.state_dict(), tmp_path / "state")
    convert(other, quantize=quantize).load_state_dict(safetensors.load_file(tmp_path / "state"))

    assert torch.equal(logits(other), logits(ours))


def test_a_model_quantized_to_fp8_saves_as_an_fp8_checkpoint(tmp_path):
    ours = convert(small("Llama"), quantize="fp8", skip=["lm_head", "mlp.down_proj"])
    ours.save_pretrained(tmp_path)

    assert count(ours, nn.Fp8Linear) == 6
    assert_same_state(from_pretrained(tmp_path).state_dict(), ours.state_dict())


def test_what_cannot_be_converted(caplog):
    model = small("Llama", intermediate_size=48)
    model.model.layers[0].mlp.up_proj.float()

    with pytest.raises(ValueError, match="`quantize` must be None, 'fp8' or 'mxfp4'; got 'int4'"):
        convert(model, quantize="int4")

    with pytest.raises(TypeError, match=r"up_proj` must be in bf16 or fp16"):
        convert(model, quantize="mxfp4")

    assert count(model, nn.Mxfp4Linear) == 0
    assert count(convert(model.bfloat16(), quantize="mxfp4"), nn.Mxfp4Linear) == 6
    assert "down_proj: its width 48" in caplog.text
