"""NVFP4 checkpoints in both spellings, and `convert(quantize="nvfp4")`."""

import copy
import json

import pytest
import torch

from ntops_quant import nn, reference
from tests.integrations import models
from tests.integrations.models import distance, logits, names, small
from tests.support import DEVICE, F32

# isort: split
from ntops_quant.integrations.transformers import convert, from_pretrained

FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
GROUP = {"targets": ["Linear"], "weights": FP4, "input_activations": FP4 | {"dynamic": "local"}}
CONFIGS = {
    "modelopt": {"quant_algo": "NVFP4", "ignore": ["lm_head"], "producer": {"name": "modelopt"}},
    "compressed-tensors": {"format": "nvfp4-pack-quantized", "config_groups": {"group_0": GROUP}},
}


@pytest.fixture(autouse=True)
def references(monkeypatch):
    models.use_references(monkeypatch)


def tensors(key, weight, method, power):
    """Each matrix has a global scale of its own: a power of two, whose reciprocal is exact."""
    overall = torch.tensor(2.0**-power, device=DEVICE)
    codes, scales, _ = reference.nvfp4_quant(weight, overall)
    weight.copy_(reference.nvfp4_dequant(codes, scales, overall, out_dtype=F32))
    found, layer = {f"{key}_scale": scales}, key.removesuffix(".weight")

    if method == "modelopt":
        return found | {key: codes, f"{key}_scale_2": overall, f"{layer}.input_scale": overall * 3}

    found |= {f"{key}_packed": codes, f"{key}_global_scale": 1 / overall[None]}

    return found | {f"{layer}.input_global_scale": 3 / overall[None]}


@pytest.mark.parametrize(("family", "count"), [("Llama", 7), ("Qwen3Moe", 5)])
@pytest.mark.parametrize("method", CONFIGS)
def test_a_checkpoint_loads_and_is_saved_as_it_came(method, family, count, tmp_path):
    state, config = models.apart(model := small(family)), CONFIGS[method] | {"quant_method": method}

    for index, key in enumerate([key for key in state if key.endswith("proj.weight")]):
        state |= tensors(key, state.pop(key), method, 6 + index % 4)

    ours = from_pretrained(models.write_checkpoint(model, state, config, tmp_path)).to(DEVICE)
    ours.save_pretrained(again := tmp_path / "again")

    assert len(names(ours, (nn.Nvfp4Linear, nn.Nvfp4Experts))) == count
    assert distance(ours, model) < 0.02
    assert json.loads((again / "config.json").read_text())["quantization_config"] == config
    models.assert_same_state(models.safetensors.load_file(again / "model.safetensors"), state)
    models.assert_same_state(
        from_pretrained(again, dequantize=True).state_dict(), model.state_dict()
    )


def test_stacked_experts_beside_fp8_layers(tmp_path):
    state, name = models.fp8_state(model := small("Qwen3Moe")), "model.layers.0.mlp.experts"

    for key in (f"{name}.gate_up_proj", f"{name}.down_proj"):
        each = [tensors(key, matrix, "modelopt", 7 + e) for e, matrix in enumerate(state[key])]
        state |= {k: torch.stack([some[k] for some in each]) for k in each[0] if "input" not in k}

    recipes = {name: {"quant_algo": "NVFP4", "group_size": 16}, "x": {"quant_algo": "FP8_PB_WO"}}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": recipes}
    ours = from_pretrained(models.write_checkpoint(model, state, config, tmp_path)).to(DEVICE)
    ours.save_pretrained(tmp_path / "again")

    assert names(ours, nn.Nvfp4Experts) and len(names(ours)) == 5 and distance(ours, model) < 0.1
    assert torch.equal(logits(from_pretrained(tmp_path / "again").to(DEVICE)), logits(ours))


def test_converting_gives_fused_layers_one_global_scale(tmp_path, caplog):
    stock = small("Qwen3Moe")
    ours = convert(copy.deepcopy(stock), quantize="nvfp4")
    ours.save_pretrained(tmp_path)
    state, layer = ours.state_dict(), "model.layers.0"
    config = json.loads((tmp_path / "config.json").read_text())

    def count(*parts):
        return len({state[f"{layer}.{part}_proj.weight_scale_2"].item() for part in parts})

    assert count(*(f"self_attn.{part}" for part in "qkv")) == 1
    assert count("mlp.experts.1.gate", "mlp.experts.1.up") == 1
    assert config["quantization_config"]["quant_algo"] == "W4A16_NVFP4" and not caplog.text
    assert "transformers_weights" in config and 0 < distance(ours, stock) < 0.35
    assert torch.equal(logits(from_pretrained(tmp_path).to(DEVICE)), logits(ours))

    key = f"{layer}.self_attn.o_proj.weight"
    want = reference.nvfp4_quant(stock.get_parameter(key).data)

    for end, tensor in zip(("", "_scale", "_scale_2"), want, strict=True):
        models.assert_same_bits(state[key + end], tensor)
