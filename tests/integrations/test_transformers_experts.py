"""Experts on the grouped kernels: their activations, their keys, and what has to loop."""

import copy
import types

import pytest
import torch

from ntops_quant import nn
from tests.integrations import models
from tests.integrations.models import EXPERTS, distance, logits, names, small, transformers
from tests.support import DEVICE

# isort: split
from ntops_quant.integrations.transformers import convert, explain, from_pretrained

NAME = "model.layers.0.mlp.experts"
FORMATS = ("fp8", "mxfp4", "int4", "nvfp4")
silu = torch.nn.functional.silu


@pytest.fixture(autouse=True)
def references(monkeypatch):
    models.use_references(monkeypatch)


def fp8_state(model, block=(128, 128), **options):
    state = models.apart(model)

    for key in [key for key in state if ".experts." in key]:
        state |= models.fp8_tensors(key, state[key], block, **options)

    return state


GATES = {
    "clamped_silu": lambda g, u: silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5),
    "situ": lambda g, u: 0.5 * (g / 0.5).tanh() * g.sigmoid() * 0.75 * (u / 0.75).tanh(),
    "swigluoai_halves": lambda g, u: (
        (c := g.clamp(max=0.5)) * (0.75 * c).sigmoid() * (u.clamp(-0.5, 0.5) + 1)
    ),
    "clamped afterwards": lambda g, u: silu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5),
    "a limit that no attribute has": lambda g, u: silu(g.clamp(max=300)) * u.clamp(-300, 300),
}


@pytest.mark.parametrize("gate", GATES)
def test_an_activation_is_known_by_its_values(gate):
    model, quantize = small("Qwen3Moe"), "fp8"
    experts, function = model.get_submodule(NAME), GATES[gate]
    experts.limit, experts.cap = 0.5, 0.75
    experts._apply_gate = types.MethodType(lambda _, h: function(*h.chunk(2, -1)), experts)
    model.set_experts_implementation("batched_mm")
    want, plan = logits(model), explain(model, quantize=quantize)
    convert(model, quantize=quantize, skip=["self_attn", "lm_head"])

    if gate in ("clamped_silu", "situ", "swigluoai_halves"):
        assert model.get_submodule(NAME).layer.activation == gate and distance(model, want) < 0.15
    else:
        assert plan[NAME] == "no grouped kernel has its activation" and not names(model)


@pytest.mark.parametrize(
    ("changes", "block", "reason"),
    [
        ({}, (64, 64), None),
        ({}, (1, -1), None),
        (
            {"moe_intermediate_size": 96},
            (128, 128),
            "`gate_up` must have blocks with rows that divide",
        ),
        ({"hidden_act": "gelu"}, (128, 128), "no grouped kernel has its activation"),
    ],
)
def test_experts_that_no_kernel_takes_loop(changes, block, reason, tmp_path, caplog):
    model = small("Qwen3Moe", **changes)
    state = fp8_state(model, block, pow2_scale=True)
    state |= {k: (t.log2().round() + 127).byte() for k, t in state.items() if "scale_inv" in k}
    ours = from_pretrained(models.write_checkpoint(model, state, None, tmp_path)).to(DEVICE)
    ours.save_pretrained(tmp_path / "again")

    assert len(names(ours, nn.Fp8Linear if reason else nn.Fp8Experts)) == (6 if reason else 1)
    assert f"one at a time, slowly: {reason}" in caplog.text or not reason
    assert distance(ours, model) < 0.1
    assert torch.equal(logits(from_pretrained(tmp_path / "again").to(DEVICE)), logits(ours))
    models.assert_same_state(ours.state_dict(), state)


@pytest.mark.parametrize("quantize", FORMATS)
def test_state_dicts_and_pickles(quantize, tmp_path):
    ours, other = (convert(small("Qwen3Moe"), quantize=quantize) for _ in range(2))
    state = ours.state_dict()
    other.load_state_dict(state)
    torch.save(ours, tmp_path / "model.pt")

    assert torch.equal(logits(other), logits(ours))
    assert torch.equal(logits(torch.load(tmp_path / "model.pt", weights_only=False)), logits(ours))

    with pytest.raises(RuntimeError, match=r"Missing key.*experts\.layer\.down_proj"):
        other.load_state_dict({key: t for key, t in state.items() if ".1.down_proj" not in key})


def test_experts_without_a_gate(tmp_path):
    sizes = {
        "vocab_size": 64,
        "hidden_size": 64,
        "moe_intermediate_size": 32,
        "initializer_range": 0.1,
    }
    sizes |= {"n_routed_experts": 2, "moe_shared_expert_intermediate_size": 32}
    config = transformers.NemotronHConfig(layers_block_type=["moe"], use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE)
    want = logits(model.eval())
    convert(model, quantize="int4").save_pretrained(tmp_path)
    (name,) = names(model, EXPERTS)

    assert model.get_submodule(name).activation == "relu2" and 0 < distance(model, want) < 0.3
    assert torch.equal(logits(from_pretrained(tmp_path).to(DEVICE)), logits(model))


def test_transformers_own_fp8_experts_are_taken_over(tmp_path):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    stock = small("Qwen3Moe")
    model, state = copy.deepcopy(stock), models.fp8_state(stock)

    for key in (f"{NAME}.gate_up_proj", f"{NAME}.down_proj"):
        each = [models.fp8_tensors(key, matrix) for matrix in state[key]]
        state |= {name: torch.stack([tensors[name] for tensors in each]) for name in each[0]}

    replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config(), True)
    model.load_state_dict(state, assign=True)
    convert(model).save_pretrained(tmp_path)

    assert len(names(model, EXPERTS)) == 1 and distance(model, stock) < 0.15
    assert torch.equal(logits(from_pretrained(tmp_path).to(DEVICE)), logits(model))


def test_offloaded_fp8_experts(tmp_path):
    pytest.importorskip("accelerate")
    model = small("Qwen3Moe", num_hidden_layers=2)
    models.write_checkpoint(model, fp8_state(model), models.BLOCK_FP8, tmp_path)
    near = ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0"]
    places = dict.fromkeys(near, 0 if DEVICE.type == "cuda" else "cpu") | {"model.layers.1": "disk"}
    ours = from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk")
    ours.save_pretrained(tmp_path / "again")

    assert names(ours, EXPERTS) == [f"{NAME}.layer"]
    assert distance(ours, model) < 0.15
    assert torch.equal(logits(from_pretrained(tmp_path / "again").to(DEVICE)), logits(ours))
