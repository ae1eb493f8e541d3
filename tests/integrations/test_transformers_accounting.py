"""Every weight, tensor and setting is used, harmless or refused, and survives a save."""

import copy
import json

import pytest
import torch

from ntops_quant import nn, reference
from tests.integrations import models
from tests.integrations.models import BLOCK_FP8, distance, logits, names, small, transformers
from tests.support import DEVICE, randn

# isort: split
from ntops_quant.integrations.transformers import convert, from_pretrained

LAYER = "model.layers.0"
ROWS = {"type": "float", "num_bits": 8, "strategy": "channel", "observer": "minmax"}
TOKENS = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}


@pytest.fixture(autouse=True)
def references(monkeypatch):
    models.use_references(monkeypatch)


@pytest.fixture
def load(tmp_path):
    def call(model, state, declared=BLOCK_FP8, **options):
        model.config.architectures = [type(model).__name__]
        folder = models.write_checkpoint(model, state, declared, tmp_path)

        return from_pretrained(folder, **options).to(DEVICE)

    return call


def compressed(**groups):
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": groups,
    }


def by_rows(model, block=(1, -1)):
    state = models.apart(model)

    for key in [key for key in state if key.endswith("proj.weight")]:
        codes, scale = models.fp8_tensors(key, state[key], block).values()
        state |= {key: codes, f"{key}_scale": scale.squeeze()}

    return state


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize(
    "lost", ["experts.0.up_proj", "self_attn.o_proj", "post_attention_layernorm", "lm_head"]
)
def test_a_missing_weight_is_refused(lost, dequantize, load):
    model = small("Qwen3Moe")
    state = {key: tensor for key, tensor in by_rows(model).items() if lost not in key}

    with pytest.raises(ValueError, match=f"{lost}.weight` is missing"):
        load(model, state, dequantize=dequantize)


def test_a_new_head_and_a_tied_one_need_no_tensor(load):
    model = small("Llama", tie_word_embeddings=True)
    state = {key: t for key, t in models.fp8_state(model).items() if "lm_head" not in key}

    assert distance(load(model, state), model) < 0.1
    assert names(load(model, state, model_class=transformers.AutoModelForTokenClassification))


@pytest.mark.parametrize(
    "key",
    ["mlp.up_proj.pre_quant_scale", "mlp.up_proj.bias", "self_attn.q_norm.weight", "mlp.R.weight"],
)
def test_a_tensor_that_a_layer_would_ignore_is_refused(key, load):
    model = small("Llama")

    with pytest.raises(
        ValueError, match=f"{key}` is in the checkpoint, but its layer would ignore"
    ):
        load(model, models.fp8_state(model) | {f"{LAYER}.{key}": torch.ones(128)})


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (BLOCK_FP8 | {"hadamard_block": 32}, "hadamard_block"),
        (BLOCK_FP8 | {"activation_scheme": "per_block"}, "activation_scheme"),
        (compressed(a={"weights": ROWS | {"pre_scale": True}}), "pre_scale"),
        (compressed(a={"weights": ROWS, "input_activations": TOKENS | {"clip": 6}}), "clip"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": "nan"}, "activation_scale_ub"),
        ({"quant_method": "awq", "adapter": {"rank": 8}}, "adapter"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"rotation": "x"}}}, "rotation"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo"),
        ({"quant_algo": "FP8", "pre_quant_scale": True}, "pre_quant_scale"),
    ],
)
def test_a_setting_that_may_change_the_arithmetic_is_refused(config, key, load):
    with pytest.raises(ValueError, match=f"`{key}` must"):
        load(model := small("Llama"), model.state_dict(), config)


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe"])
def test_what_others_use_survives_a_load_and_a_save(family, load, tmp_path):
    model, static = small(family), {"type": "float", "num_bits": 8, "strategy": "tensor"}
    state = by_rows(model, (-1, -1))
    scaled = [key for key in state if key.endswith("weight_scale")]
    state |= {
        k.replace("weight_scale", "input_scale"): torch.tensor(0.03125).half() for k in scaled
    }
    state |= {f"{LAYER}.self_attn.k_scale": torch.tensor(0.5), "mtp.fc.weight": randn(8, 8)}
    state |= {f"{LAYER}.self_attn.o_proj.bias": torch.zeros(128)}
    config = compressed(a={"weights": static, "input_activations": static})
    config |= {"kv_cache_scheme": static}
    ours = load(model, state, config)
    copy.deepcopy(ours).save_pretrained(tmp_path / "again")
    saved = json.loads((tmp_path / "again/config.json").read_text())

    assert len(names(ours)) == (7 if family == "Llama" else 5) and distance(ours, model) < 0.15
    assert saved["quantization_config"] == config
    models.assert_same_state(
        models.safetensors.load_file(tmp_path / "again/model.safetensors"), state
    )

    convert(ours, quantize="int4", skip=()).save_pretrained(tmp_path / "more")
    assert {"mtp.fc.weight", f"{LAYER}.self_attn.k_scale"} < {
        *models.safetensors.load_file(tmp_path / "more/model.safetensors")
    }
    assert torch.equal(logits(from_pretrained(tmp_path / "more").to(DEVICE)), logits(ours))


def test_each_layer_gets_the_inputs_of_its_own_group(load):
    model = small("Qwen3Moe")
    cast = {"targets": ["Linear"], "weights": ROWS, "input_activations": TOKENS}
    config = compressed(
        a=cast, b={"targets": [r"re:.*(experts\.\d+\..*|o_proj)$"], "weights": ROWS}
    )
    ours = load(model, by_rows(model), config).model.layers[0]
    x, plain = randn(3, 128), model.model.layers[0].self_attn.o_proj

    assert ours.self_attn.q_proj.spec.input_quant == "fp8_per_token"
    assert ours.mlp.experts.layer.spec.input_quant is None
    assert distance(ours.self_attn.o_proj(x).float(), plain(x).float()) < 0.006


def test_a_bound_on_the_inputs_scales(load):
    model = small("Llama")
    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": "2"}
    ours, plain = (
        m.get_submodule(f"{LAYER}.mlp.up_proj")
        for m in (load(model, by_rows(model), config), model)
    )
    x = randn(3, 128) * 4
    want = reference.fp8_dequant(*reference.fp8_quant_per_token(x.clamp(-2, 2)), block=(1, -1))

    assert distance(ours(x).float(), plain(want).float()) < 0.01


@pytest.mark.parametrize("place", ["hf_quant_config.json", "compression_config"])
def test_a_configuration_that_is_somewhere_else(place, tmp_path):
    model = small("Llama")

    if place.endswith(".json"):
        settings = {"producer": {"name": "x"}, "quantization": {"quant_algo": "W8A16_FP8"}}
        (tmp_path / place).write_text(json.dumps(settings), "utf-8-sig")
    else:
        setattr(model.config, place, compressed(a={"weights": ROWS}))

    ours = from_pretrained(models.write_checkpoint(model, by_rows(model), None, tmp_path))
    ours.save_pretrained(tmp_path / "again")

    for loaded in (ours, from_pretrained(tmp_path / "again")):
        assert len(names(loaded, nn.Fp8Linear)) == 7 and distance(loaded.to(DEVICE), model) < 0.02


def test_the_callers_configurations_are_left_alone(load, caplog):
    model, option = small("Llama"), transformers.FineGrainedFP8Config(dequantize=True)
    config = copy.deepcopy(model.config)
    config.quantization_config = dict(BLOCK_FP8)
    before = copy.deepcopy((config.to_dict(), vars(option)))
    load(model, models.fp8_state(model), config=config, quantization_config=option)

    assert (config.to_dict(), vars(option)) == before and not caplog.text

    with pytest.raises(ValueError, match="`quantization_config` must be None for a quantized"):
        load(model, models.fp8_state(model), quantization_config=transformers.Mxfp4Config())
