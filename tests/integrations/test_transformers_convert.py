"""`convert` leaves a model working, and says what it did."""

import copy
import importlib
import inspect
import logging
import re
from pathlib import Path

import pytest
import torch

from ntops_quant import nn
from tests.integrations import models
from tests.integrations.models import distance, logits, names, small, transformers
from tests.support import BF16, DEVICE, F32, randn

# isort: split
from ntops_quant.integrations.transformers import convert, explain, from_pretrained

LIKE = {"device": DEVICE, "dtype": BF16}
NORMS = [
    (f"transformers.models.{path.parent.name}.{path.stem}", name)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in re.findall(r"\nclass (\w+RMSNormGated)\(", path.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def references(monkeypatch):
    models.use_references(monkeypatch)


def linear(k=32, n=32):
    return torch.nn.Linear(k, n, **LIKE)


def reasons(model, **options):
    """Return why layers are left, by the last parts of their names."""
    found = explain(model, **{"quantize": "fp8"} | options)

    return {name.split(".")[-1]: why for name, why in found.items() if why != "converted"}


@pytest.mark.parametrize("family", models.CONFIGS)
def test_each_family_keeps_its_logits(family):
    stock = small(family)
    plan = explain(stock, quantize="fp8", skip=())
    ours = convert(copy.deepcopy(stock), quantize="fp8", skip=())
    new = [
        name.removesuffix(".layer") for name in names(ours, (*models.QUANTIZED, nn.RMSNormGated))
    ]

    assert names(ours) and new == [name for name, why in plan.items() if why == "converted"]
    assert 0 < distance(ours, stock) < 0.2


def test_routers_gates_ties_and_odd_experts_are_left(caplog):
    model = small("Qwen3Next", tie_word_embeddings=True, moe_intermediate_size=96)

    assert reasons(model, skip=()) == {
        "in_proj_ba": "it is a router or a gate",
        "shared_expert_gate": "it is a router or a gate",
        "experts": "its width 96 is no multiple of 128",
        "lm_head": "its weight is tied to another",
    }

    with caplog.at_level(logging.INFO, "ntops_quant"):
        convert(model, quantize="fp8", skip=())

    said = {
        level: " ".join(t for _, n, t in caplog.record_tuples if n == level) for level in (20, 30)
    }

    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "q_proj" in said[logging.INFO] and "shared_expert_gate" in said[logging.INFO]
    assert "experts: its width" in said[logging.WARNING] and "lm_head" in said[logging.WARNING]


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.direct, self.aliased, self.trained, self.called = (linear() for _ in range(4))
        self.looped = torch.nn.ModuleList([linear()])
        self.deep = torch.nn.Sequential(linear())

    def forward(self, x):
        layer = self.aliased

        if self.training and x.ndim:
            return x @ self.trained.weight

        for part in self.looped:
            x = x @ part.weight

        x = self.called(x.to(self.called.weight.device)) @ self.deep[0].weight

        return self.trained(x.to(self.direct.weight.dtype) @ layer.weight)


def test_layers_whose_weight_a_parent_reads_are_left():
    attention = torch.nn.MultiheadAttention(32, 2, **LIKE)
    model = convert(torch.nn.ModuleList([Reader(), attention]), quantize="fp8")

    assert names(model) == ["0.trained", "0.called"]
    assert reasons(small("Mamba"))["dt_proj"] == "`MambaMixer` reads its weight"


def test_what_the_model_class_keeps_precise_is_left():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_ff=32, num_layers=1, num_heads=1)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float16)
    model.encoder.block[0].layer[1].DenseReluDense.wo.float()

    assert reasons(model)["wo"] == "the model class keeps it precise"


def test_subclasses_of_linear():
    class Renamed(torch.nn.Linear):
        pass

    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patched, normed = linear(), torch.nn.utils.parametrizations.weight_norm(linear())
    patched.forward = torch.relu
    model = torch.nn.Sequential(Renamed(32, 32, **LIKE), Doubled(32, 32, **LIKE), patched, normed)

    assert names(convert(model, quantize="fp8")) == ["0"]
    assert reasons(model)["1"] == "`Doubled` has a `forward` of its own"


def test_hooks_and_shared_modules_stay():
    layer, x = linear(), randn(2, 32)
    model = torch.nn.Sequential(layer, layer)
    layer.register_forward_pre_hook(lambda module, inputs: -inputs[0])
    handle = layer.register_forward_hook(lambda m, args, kwargs, y: 2 * y, with_kwargs=True)
    hooked = model(x).detach()
    convert(model, quantize="fp8")

    assert isinstance(model[1], nn.Fp8Linear) and model[0] is model[1]
    assert distance(model(x), hooked) < 0.1

    handle.remove()
    assert torch.equal(model[0](x), model[0].forward(-x))


def test_a_device_map_stays(tmp_path, caplog):
    accelerate = pytest.importorskip("accelerate")
    model = torch.nn.Sequential(linear(), linear())
    want = model(x := randn(2, 32)).detach()
    places = {"0": 0 if DEVICE.type == "cuda" else "cpu", "1": "disk"}
    hook = accelerate.dispatch_model(model, places, offload_dir=tmp_path)[0]._hf_hook
    convert(model, quantize="fp8")

    assert names(model) == ["0"] and model[0]._hf_hook is hook
    assert distance(model(x.cpu()).to(DEVICE), want) < 0.1
    assert "leaves 1: its weights are offloaded" in caplog.text


def tuned(**options):
    peft = pytest.importorskip("peft")
    plain = small("Llama")
    config = peft.LoraConfig(r=32, lora_alpha=32, target_modules=["v_proj", "down_proj"], **options)
    model = peft.get_peft_model(copy.deepcopy(plain), config).eval()

    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data = torch.randn_like(parameter) / 4

    assert distance(plain, model) > 0.5

    return peft, plain, model


@pytest.mark.parametrize("quantize", ["fp8", "mxfp4", "int4"])
def test_lora_before_or_after(quantize, tmp_path):
    peft, plain, model = tuned()
    want = logits(model)
    convert(model, quantize=quantize).save_pretrained(tmp_path / "adapter")
    convert(plain, quantize=quantize).save_pretrained(tmp_path / "base")
    later = peft.PeftModel.from_pretrained(plain, tmp_path / "adapter")

    assert len(names(model)) == 7 and distance(model, want) < (0.15 if quantize == "fp8" else 0.45)
    assert torch.equal(logits(later), logits(model))

    later.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    later.save_pretrained(tmp_path / "adapter")
    assert distance(from_pretrained(tmp_path / "adapter").to(DEVICE), model) < 0.1


def test_adapters_that_need_the_weight_keep_it():
    _, _, model = tuned(use_dora=True)
    want = logits(model)

    assert reasons(model)["base_layer"] == "its adapter needs the weight"
    assert len(names(convert(model, quantize="fp8"))) == 5 and distance(model, want) < 0.15


@pytest.mark.parametrize("quantize", ["fp8", "mxfp4", "int4"])
def test_an_adapter_is_never_merged_into_codes(quantize):
    _, _, model = tuned()
    want = logits(convert(model, quantize=quantize))

    # These are Torch's errors: PEFT adds to the weight itself.
    with pytest.raises(AttributeError):
        model.merge_adapter()

    assert torch.equal(logits(model), want)


@pytest.mark.parametrize(("module", "name"), NORMS)
def test_every_gated_norm_of_transformers(module, name):
    kind = getattr(importlib.import_module(module), name)
    offered = {"eps": 0.01, "group_size": 8, "n_groups": 4, "activation": "sigmoid"}
    norm = kind(32, **{k: v for k, v in offered.items() if k in inspect.signature(kind).parameters})
    norm.weight.data = randn(32, dtype=F32)
    model, (x, z) = torch.nn.ModuleList([norm]), randn(2, 2, 1, 32, dtype=F32)
    want = norm(x, z)

    # Falcon-H1's norm drops an axis in transformers 5.17, and the model counts on that.
    assert isinstance(convert(model)[0], nn.RMSNormGated) == (want.shape == x.shape)
    torch.testing.assert_close(model[0](x, z), want)


def test_a_norm_with_another_formula_is_left():
    class CenteredRMSNormGated(nn.RMSNormGated):
        def forward(self, x, z):
            return torch.nn.functional.rms_norm(x, (32,), 1 + self.weight, self.eps) * z.sigmoid()

    model = torch.nn.ModuleList([CenteredRMSNormGated(32)])

    assert explain(model) == {"0": "it computes another formula"}


def test_skip(caplog):
    model = convert(small("GPTNeoX"), quantize="fp8", skip=["lm_head", "mlp", "dense", "atention"])

    assert names(model) == ["gpt_neox.layers.0.attention.query_key_value"]
    assert "`skip` matches no module with 'atention'" in caplog.text


@pytest.mark.parametrize(
    ("skip", "head"), [(["q_proj"], False), ("mlp", False), ((), True), (["mlp", "!lm_head"], True)]
)
def test_the_head_is_quantized_only_on_request(skip, head):
    assert ("lm_head" in names(convert(small("Llama"), quantize="mxfp4", skip=skip))) == head


@pytest.mark.parametrize(
    "options", [{"skip": ["mlp"]}, {"group_size": 64}, {"quantize": "fp8", "zero_points": True}]
)
def test_an_argument_that_would_be_ignored_is_refused(options):
    with pytest.raises(ValueError, match=f"`{[*options][-1]}` must be (left out|None)"):
        convert(torch.nn.Sequential(linear()), **options)


@pytest.mark.parametrize(("quantize", "value"), [("fp8", -torch.inf), ("int4", torch.nan)])
def test_an_expert_that_is_not_finite_stops_the_conversion(quantize, value):
    model = small("Qwen3Moe")
    model.model.layers[0].mlp.experts.down_proj.data[1, 2, 3] = value

    with pytest.raises(ValueError, match=r"experts\.down_proj` must be finite .* got 1 NaN or Inf"):
        convert(model, quantize=quantize)

    assert names(model) == []


def test_a_model_that_shares_the_configuration_is_left_alone():
    other = small("Llama")
    ours = transformers.AutoModelForCausalLM.from_config(other.config, dtype=BF16)
    convert(ours, quantize="int4")

    assert not hasattr(other.config, "quantization_config")
    assert ours.config.quantization_config.quant_method == "compressed-tensors"
    assert ours.model.layers[0].self_attn.config is ours.config


def test_converting_nothing_warns(caplog):
    convert(model := small("Llama"))
    assert "converted nothing" in caplog.text

    caplog.clear()
    model.config.quantization_config = config = {"quant_method": "compressed-tensors"}

    assert (
        names(convert(model, quantize="fp8")) == [] and model.config.quantization_config is config
    )
    assert "the model is quantized with compressed-tensors" in caplog.text
    assert "converted nothing" in caplog.text


def test_transformers_own_fp8_layers_are_taken_over(tmp_path):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    stock = small("Llama")
    state, model = models.fp8_state(stock), copy.deepcopy(stock)
    replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config(), True)
    model.load_state_dict(state, assign=True)
    convert(model).save_pretrained(tmp_path)

    assert len(names(model)) == 7 and distance(model, stock) < 0.1
    assert torch.equal(logits(from_pretrained(tmp_path).to(DEVICE)), logits(model))


def test_what_cannot_be_converted(caplog):
    model = small("Llama", intermediate_size=48)
    model.model.layers[0].mlp.up_proj.float()

    with pytest.raises(ValueError, match=r"`quantize` must be one of None, 'fp8', .* got 'int8'"):
        convert(model, quantize="int8")

    with pytest.raises(TypeError, match=r"up_proj` must be in bf16 or fp16"):
        convert(model, quantize="mxfp4")

    assert names(model) == []
    assert len(names(convert(model.bfloat16(), quantize="mxfp4"))) == 6
    assert "down_proj: its width 48 is no multiple of 32" in caplog.text
