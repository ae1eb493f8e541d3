"""What is saved reloads the same, and says so if others cannot load it."""

import contextlib
import copy
import json
import logging
import pickle
import random
import weakref
from pathlib import Path

import pytest
import torch

import ntops_quant
from ntops_quant import nn
from ntops_quant.formats.registry import FORMATS
from tests.integrations import models
from tests.integrations.models import distance, logits, names, small, transformers
from tests.support import BF16, DEVICE, F16, randn

# isort: split
from ntops_quant.integrations.transformers import convert, from_pretrained

SKIPS = ("lm_head", "mlp", "*attn", "down_proj", "k_proj", "*.0", "experts", "in_proj", "dense*")

# These can be saved without a warning, and transformers alone must then load them too.
WHOLE_BLOCKS = ("Llama", "Phi3", "Qwen3Moe", "Mixtral")


@pytest.fixture(autouse=True)
def references(monkeypatch):
    models.use_references(monkeypatch)


def saved(model, folder, caplog, **options):
    """Save a model, and return the warnings."""
    caplog.clear()
    model.save_pretrained(folder, **options)
    records = (r for r in caplog.records if r.name == "ntops_quant")

    return " ".join(record.getMessage() for record in records if record.levelno >= logging.WARNING)


def method(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]


def stock(folder):
    kind = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}[
        method(folder)
    ]

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=kind(dequantize=True)
    ).to(DEVICE)


@pytest.mark.parametrize("family", models.CONFIGS)
def test_any_history_reloads_the_same(family, tmp_path, caplog):
    pytest.importorskip("accelerate")
    draw = random.Random(family)
    width = 128 if family == "Mamba2" else draw.choice([128, 128, 192, 80])
    options = {"hidden_size": width, "tie_word_embeddings": draw.random() < 0.5}
    options |= {"head_dim": 128, "vocab_size": 128} if family in WHOLE_BLOCKS else {}
    model = small(family, draw.choice([BF16, F16]), num_hidden_layers=2, **options)

    for step in range(3):
        skip = draw.sample(SKIPS, draw.randrange(4))
        convert(model, quantize=draw.choice(list(FORMATS)), skip=skip)
        folder, want = tmp_path / str(step), logits(model)
        options = {"max_shard_size": draw.choice(["200KB", "1GB"])}
        warning = saved(model, folder, caplog, save_original_format=draw.random() < 0.8, **options)
        again, info = from_pretrained(folder, output_loading_info=True)

        assert not any(info.values())
        assert want.isfinite().all() and torch.equal(logits(again.to(DEVICE)), want)
        assert names(again) == names(model)

        # transformers needs compressed-tensors for INT4, and that has a test of its own.
        if not warning and names(model, (nn.Fp8Linear, nn.Fp8Experts, nn.Mxfp4Experts)):
            with contextlib.suppress(ValueError, RuntimeError):  # It may refuse short blocks.
                assert distance(stock(folder), want) < 0.25  # Only we cast the activations.

        model = draw.choice([model, again, copy.deepcopy(again)])


@pytest.mark.parametrize(
    ("family", "changes", "quantize", "skip", "expected"),
    [
        ("Llama", {"head_dim": 128}, "fp8", ["lm_head", "down_proj"], ""),
        ("GptOss", {}, "mxfp4", ["self_attn", "lm_head"], ""),
        (
            "Llama",
            {"head_dim": 128},
            "fp8",
            ["lm_head", "k_proj"],
            "vLLM may refuse this checkpoint: it fuses",
        ),
        ("Llama", {}, "mxfp4", [], "no other method has its MXFP4 layers"),
        ("Qwen3Moe", {"head_dim": 128}, "fp8", ["lm_head"], ""),
        ("Mixtral", {"head_dim": 128, "intermediate_size": 128}, "fp8", ["lm_head"], ""),
        ("Qwen3Moe", {}, "mxfp4", ["self_attn", "lm_head"], "no other method has its MXFP4 layers"),
        ("Llama", {}, "int4", ["k_proj"], "vLLM may refuse this checkpoint: it fuses"),
        ("GPT2", {}, "int4", [], "c_attn` stands for a `Conv1D`"),
        ("GptOss", {}, "mxfp4", [], "are quantized in different ways"),
        ("GPT2", {}, "fp8", [], "c_attn` stands for a `Conv1D`"),
        ("Falcon", {}, "fp8", [], "stands for a `FalconLinear`"),
    ],
)
def test_saving_says_who_cannot_load_it(
    family, changes, quantize, skip, expected, tmp_path, caplog
):
    pytest.importorskip("accelerate")
    model = convert(small(family, **changes), quantize=quantize, skip=skip)
    warning = saved(model, tmp_path, caplog)

    if expected:
        assert expected in warning
    else:
        assert not warning and distance(stock(tmp_path), model) < 0.1


def test_loaded_and_converted_layers_share_one_description(tmp_path, caplog):
    convert(small("Llama", head_dim=128), quantize="fp8", skip=["mlp"]).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, quantize="fp8").to(DEVICE)

    assert len(names(model)) == 7 and not saved(model, tmp_path, caplog)
    assert distance(stock(tmp_path), model) < 0.1


def test_layers_put_in_by_hand_keep_their_settings(tmp_path):
    model = convert(small("Llama"), quantize="fp8", skip=["mlp", "lm_head"])
    mlp = model.model.layers[0].mlp
    mlp.gate_proj = nn.Mxfp4Linear.from_linear(mlp.gate_proj)
    tensors = models.fp8_tensors("w", mlp.up_proj.weight.data, (96, 64)).values()
    mlp.up_proj = nn.Fp8Linear(*tensors, block=(96, 64), pow2_scale=True)
    tensors = models.fp8_tensors("w", mlp.down_proj.weight.data, fmt="e5m2").values()
    mlp.down_proj = nn.Fp8Linear(*tensors, activation_scale=torch.tensor(0.1, device=DEVICE))
    model.save_pretrained(tmp_path)

    assert torch.equal(logits(from_pretrained(tmp_path).to(DEVICE)), logits(model))


@pytest.mark.parametrize("inputs", [False, True])
def test_power_of_two_scales_on_one_side_reload(inputs, tmp_path, caplog):
    model = convert(
        small("Llama"), quantize="fp8", skip=["*_attn", "gate_proj", "up_proj", "lm_head"]
    )
    codes, scale = models.fp8_tensors("w", randn(128, 256) / 12, pow2_scale=not inputs).values()
    tensors = codes, scale if inputs else (scale.log2().round() + 127).byte()
    model.model.layers[0].mlp.down_proj = nn.Fp8Linear(*tensors, pow2_scale=inputs)

    assert "no other method has its FP8 layers" in saved(model, tmp_path, caplog)
    assert torch.equal(logits(from_pretrained(tmp_path).to(DEVICE)), logits(model))


def test_a_converted_base_model_leaves_the_head_plain(tmp_path):
    pytest.importorskip("accelerate")
    model = small("Llama", head_dim=128)
    convert(model.model, quantize="fp8", skip=["down_proj"])
    model.save_pretrained(tmp_path)

    assert distance(stock(tmp_path), model) < 0.1
    assert torch.equal(logits(from_pretrained(tmp_path).to(DEVICE)), logits(model))


def test_short_blocks_that_transformers_would_misread_stop_it(tmp_path):
    model = convert(small("Llama", hidden_size=192, head_dim=128), quantize="fp8")
    model.save_pretrained(tmp_path)

    with pytest.raises(ValueError, match="load this checkpoint with ntops_quant"):
        stock(tmp_path)

    assert method(tmp_path) == "fp8"
    assert torch.equal(logits(from_pretrained(tmp_path).to(DEVICE)), logits(model))


def test_our_own_method_stops_transformers_where_it_is_unknown(tmp_path, monkeypatch):
    convert(small("GPT2"), quantize="fp8").save_pretrained(tmp_path)
    monkeypatch.delitem(
        transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "ntops_quant"
    )

    with pytest.raises(ValueError, match="load this checkpoint with ntops_quant"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("step", ["write", "rename"])
def test_a_failed_save_leaves_the_folder_as_it_was(step, tmp_path, monkeypatch):
    (model := small("Llama")).save_pretrained(tmp_path, max_shard_size="100KB")
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    owner, name = (models.safetensors, "save_file") if step == "write" else (Path, "rename")
    real = getattr(owner, name)

    def failing(first, target, *rest):
        if step == "write" or (target == tmp_path / "model.safetensors"):
            raise OSError("No space left on device")

        return real(first, target, *rest)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(owner, name, failing)
        convert(model, quantize="mxfp4").save_pretrained(tmp_path)

    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before

    model.save_pretrained(tmp_path)
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]


def test_saving_unpacks_one_shard_at_a_time(tmp_path, monkeypatch):
    model, alive, most = convert(small("Llama", num_hidden_layers=6), quantize="mxfp4"), [], []
    real = ntops_quant.Mxfp4Weight._unpacked

    def watched(weight):
        tensors = real(weight)
        alive.append(weakref.ref(tensors[0]))
        most.append(sum(tensor() is not None for tensor in alive))

        return tensors

    monkeypatch.setattr(ntops_quant.Mxfp4Weight, "_unpacked", watched)
    model.save_pretrained(tmp_path, max_shard_size="40KB", variant="small")

    assert len(alive) == 42 and max(most) <= 7
    assert torch.equal(logits(from_pretrained(tmp_path, variant="small").to(DEVICE)), logits(model))


def test_a_given_state_dict_is_what_is_saved(tmp_path):
    model, other = (convert(small("Llama"), quantize="mxfp4") for _ in range(2))
    model.save_pretrained(tmp_path, state_dict=other.state_dict())

    models.assert_same_state(from_pretrained(tmp_path).state_dict(), other.state_dict())


@pytest.mark.parametrize(("family", "quantize"), [("GptOss", "mxfp4"), ("GPT2", "fp8")])
def test_converting_a_part_of_the_model_that_is_saved(family, quantize, tmp_path):
    model = small(family)
    convert(torch.nn.ModuleList(model.base_model.children()), quantize=quantize)
    model.save_pretrained(tmp_path)

    assert names(model) and method(tmp_path) == "ntops_quant"
    assert torch.equal(logits(from_pretrained(tmp_path).to(DEVICE)), logits(model))


def test_other_model_classes_reload(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.BertConfig(num_attention_heads=2, **sizes)
    kind = transformers.AutoModelForSequenceClassification
    model = convert(kind.from_config(config, dtype=BF16).to(DEVICE).eval(), quantize="mxfp4")
    model.save_pretrained(tmp_path)

    # The second way works because the method is registered.
    for again in (from_pretrained(tmp_path, model_class=kind), kind.from_pretrained(tmp_path)):
        assert names(again) == names(model) != []
        assert torch.equal(logits(again.to(DEVICE)), logits(model))


def test_a_loaded_model_pickles(tmp_path):
    convert(small("Llama"), quantize="mxfp4").save_pretrained(tmp_path)
    model = from_pretrained(tmp_path).to(DEVICE)

    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
