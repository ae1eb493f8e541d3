"""INT4 checkpoints in their three layouts, and `convert(quantize="int4")`."""

import copy
import json

import pytest
import torch

from ntops_quant import nn, reference
from tests.integrations import models
from tests.integrations.models import distance, logits, names, small, transformers
from tests.support import BF16, DEVICE, F16

# isort: split
from ntops_quant.integrations.transformers import convert, explain, from_pretrained

UP = "model.layers.0.mlp.up_proj"
LAYOUTS = ("compressed-tensors", "gptq", "gptq_v2", "awq")


@pytest.fixture(autouse=True)
def references(monkeypatch):
    models.use_references(monkeypatch)


@pytest.fixture
def load(tmp_path):
    def call(model, state, config, **options):
        models.write_checkpoint(model, state, config, tmp_path)
        loaded, info = from_pretrained(tmp_path, output_loading_info=True, **options)

        assert not any(info.values())

        return loaded if "device_map" in options else loaded.to(DEVICE)

    return call


def words(nibbles, order=range(8)):
    """Pack the last axis, with element `order[j]` of each eight in nibble `j`."""
    eights = nibbles.long().unflatten(-1, (-1, 8))

    return sum((eights[..., i] & 15) << 4 * j for j, i in enumerate(order)).int()


def tensors(weight, layout, group, symmetric, scattered=False):
    """Draw a layer's tensors, and set `weight` to what they stand for."""
    n, k = weight.shape
    g_idx = torch.arange(k) // (k if group == -1 else group)
    g_idx = g_idx[torch.randperm(k)] if scattered else g_idx
    q, grid = torch.randint(16, (n, k)), (n, int(g_idx.max()) + 1)
    z = torch.full(grid, 8) if symmetric else torch.randint(16, grid)
    s = ((torch.rand(grid) + 0.5) / 64).to(BF16 if layout == "compressed-tensors" else F16)
    weight.copy_((q - z[:, g_idx]) * s.float()[:, g_idx])

    if layout == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)

        return {"qweight": words(q.T, order), "scales": s.T, "qzeros": words(z.T, order)}

    if layout != "compressed-tensors":
        zeros = words(z.T - int(layout == "gptq"))

        return {"qweight": words(q).T, "scales": s.T, "qzeros": zeros, "g_idx": g_idx.int()}

    found = {"weight_packed": words(q), "weight_scale": s, "weight_shape": torch.tensor([n, k])}
    found |= {} if symmetric else {"weight_zero_point": words(z.T).T}

    return found | ({"weight_g_idx": g_idx.int()} if scattered else {})


def checkpoint(model, layout, group=32, symmetric=True, scattered=False):
    state = models.apart(model)

    for key in [key for key in state if key.endswith("proj.weight")]:
        weight = state.pop(key)
        weight = weight.T if "c_proj" in key else weight
        drawn = tensors(weight, layout, group, symmetric, scattered)
        state |= {key.removesuffix("weight") + end: tensor for end, tensor in drawn.items()}

    if layout == "awq":
        return state, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}

    if layout != "compressed-tensors":
        config = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric}

        return state, config | {"desc_act": scattered, "checkpoint_format": layout}

    scheme = {"num_bits": 4, "type": "int", "symmetric": symmetric, "group_size": group}
    scheme |= {"actorder": "group" if scattered else None}
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme, "input_activations": None}}

    return state, {"quant_method": layout, "format": "pack-quantized", "config_groups": groups}


def packed_weights(model):
    return [w for name in names(model) for w in model.get_submodule(name).children()]


@pytest.mark.parametrize(
    ("family", "changes", "group", "symmetric", "count"),
    [
        ("Llama", {}, 128, True, 7),
        ("Llama", {}, -1, False, 7),
        ("Llama", {"hidden_size": 192}, 128, False, 7),  # Its last groups are short.
        ("Qwen3Moe", {"num_experts": 11, "num_experts_per_tok": 11}, 32, True, 5),
        ("Qwen3Moe", {}, 64, False, 5),
        ("GPT2", {}, 64, True, 2),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(layout, family, changes, group, symmetric, count, load, tmp_path):
    model = small(family, **changes)
    state, config = checkpoint(model, layout, group, symmetric)
    ours = load(model, state, config)
    ours.save_pretrained(tmp_path / "again")

    assert len(names(ours)) == count and distance(ours, model) < 0.02
    assert {weight.zeros is None for weight in packed_weights(ours)} == {symmetric}
    assert torch.equal(logits(from_pretrained(tmp_path / "again").to(DEVICE)), logits(ours))

    plain = load(model, state, config, dequantize=True)
    models.assert_same_state(plain.state_dict(), model.state_dict())

    if layout == "compressed-tensors" and "hidden_size" not in changes:
        saved = models.safetensors.load_file(tmp_path / "again/model.safetensors")
        models.assert_same_state(
            saved, {k: t for k, t in state.items() if k in saved or "proj" in k}
        )


@pytest.mark.parametrize(
    ("layout", "family"), [("compressed-tensors", "Llama"), ("gptq", "Qwen3Moe")]
)
def test_act_order_is_never_ignored(layout, family, load, caplog):
    model = small(family)
    state, config = checkpoint(model, layout, scattered=True)

    for declared in (config, checkpoint(small(family), layout)[1]):
        models.assert_same_state(load(model, state, declared).state_dict(), model.state_dict())

    assert "act-order (`desc_act`, or `actorder` by group) has scattered" in caplog.text

    with pytest.raises(ValueError, match="must have one tensor of g_idx"):
        load(model, {key: tensor for key, tensor in state.items() if "g_idx" not in key}, config)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("gptq", {"desc_act": True, "static_groups": True, "checkpoint_format": None}),
        ("gptq", {"quant_method": "GPTQ", "bits": "4", "group_size": 128, "sym": False}),
        ("gptq_v2", {"checkpoint_format": None, "format": "gptq_v2"}),
        ("awq", {"bits": None, "w_bit": 4, "group_size": None, "version": "GEMM"}),
    ],
)
def test_configurations_as_they_are_written(layout, changes, load):
    model = small("Llama")
    state, config = checkpoint(model, layout)

    assert distance(load(model, state, config | changes), model) < 0.02


@pytest.mark.parametrize(
    ("layout", "settings", "changes", "message"),
    [
        ("gptq_v2", {"checkpoint_format": "gptq"}, {}, "`checkpoint_format` must be 'gptq_v2'"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, {}, "`checkpoint_format` must be 'gptq'"),
        ("gptq", {"quant_method": None}, {}, "`quant_method` must be 'gptq' or 'awq'"),
        ("gptq", {"quant_method": "awq", "checkpoint_format": None}, {}, "must have shape"),
        ("gptq", {}, {"qzeros": None}, "such as `.*qzeros`"),
        ("awq", {}, {"scales": None}, "such as `.*scales`"),
        ("awq", {}, {"act.scales": torch.ones(8)}, "act.scales` is in the checkpoint, but"),
        ("compressed-tensors", {}, {"weight_scale": torch.ones(256, 3)}, "got 3 a row"),
        ("compressed-tensors", {}, {"weight_shape": torch.tensor([256, 64])}, "for 4-bit codes"),
    ],
)
def test_what_would_be_misread_is_refused(layout, settings, changes, message, load):
    model = small("Llama")
    state, config = checkpoint(model, layout)
    state |= {f"{UP}.{key}": value for key, value in changes.items()}

    with pytest.raises(ValueError, match=message):
        load(model, {k: v for k, v in state.items() if v is not None}, config | settings)


def test_experts_without_a_place_are_refused(load):
    """transformers has no rule for gpt-oss's experts stored apart, and would leave them random."""
    model = small("GptOss", intermediate_size=128)
    state = {key: t for key, t in model.state_dict().items() if not key.endswith("_proj")}
    drawn = tensors(torch.empty(128, 128), "awq", 32, True)
    state |= {f"model.layers.0.mlp.experts.0.up_proj.{end}": t for end, t in drawn.items()}

    with pytest.raises(ValueError, match="qweight` is in the checkpoint, but its layer"):
        load(model, state, {"quant_method": "awq"})


def test_groups_that_no_kernel_takes_are_dequantized(load, caplog):
    model = small("Llama")
    ours = load(model, *checkpoint(model, "gptq", 16))

    models.assert_same_state(ours.state_dict(), model.state_dict())
    assert "no kernel takes groups of 16" in caplog.text


def test_offloading(load, tmp_path):
    pytest.importorskip("accelerate")
    model = small("Qwen3Moe")
    given, places = checkpoint(model, "awq"), {"lm_head": "cpu", "model": "disk"}
    ours = load(model, *given, device_map=places, offload_folder=tmp_path / "disk")
    ours.save_pretrained(tmp_path / "again")

    assert all(tensor.is_meta for tensor in ours.model.parameters())
    assert distance(ours, model) < 0.02
    models.assert_same_state(
        from_pretrained(tmp_path / "again").state_dict(), load(model, *given).state_dict()
    )


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 8])
def test_single_layers_of_other_widths_are_decoded(layout, bits, load):
    model = small("Llama")
    state, config = checkpoint(model, layout, 64)
    q, z, s = (
        torch.randint(2**bits, (128, 256)),
        torch.randint(2**bits, (2, 256)),
        torch.rand(2, 256),
    )
    s = (s / 2**bits / 4).half()
    weight = (q - z.repeat_interleave(64, 0)) * s.float().repeat_interleave(64, 0)
    model.get_parameter(f"{UP}.weight").data.copy_(weight.T)

    def packed(fields):
        return (fields.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()

    zeros = packed((z - int(layout == "gptq")) % 2**bits)
    state |= {f"{UP}.qweight": packed(q.T).T, f"{UP}.qzeros": zeros, f"{UP}.scales": s}
    ours = load(model, state, config | {"dynamic": {"+:.*up_proj": {"bits": bits}, "-:x": {}}})

    assert len(names(ours)) == 6
    assert torch.equal(ours.get_parameter(f"{UP}.weight"), model.get_parameter(f"{UP}.weight"))


@pytest.mark.parametrize(
    ("layout", "packing"), [("awq", "auto_round:auto_awq"), ("gptq_v2", "auto_round")]
)
def test_auto_round(layout, packing, load):
    model = small("Llama")
    config = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "iters": 200}
    config |= {"extra_config": {"lm_head": {"bits": 16, "data_type": "float"}}, "act_bits": 16}
    ours = load(model, checkpoint(model, layout, symmetric=False)[0], config)

    assert len(names(ours)) == 7 and distance(ours, model) < 0.02


@pytest.mark.parametrize("zero_points", [False, True])
def test_chosen_scales_lose_less_than_the_plain_rule(zero_points):
    plain = torch.nn.Linear(128, 64, device=DEVICE, dtype=BF16)
    weight = plain.weight.data.normal_()
    weight[0], weight[1], weight[2] = 0, 3, weight[2].abs() * 1e-20
    ours = nn.Int4Linear.from_linear(plain, 64, zero_points).weight
    got = models.unpacked(ours, True).matrix(..., torch.float32)
    usual = reference.int4_dequant(
        *reference.int4_quant(weight, group_size=64), cols=128, group_size=64
    )

    assert (ours.zeros is not None) == zero_points and not got[0].any()
    assert max(distance(got[row], weight[row].double()) for row in (1, 2)) < 0.2
    assert distance(got, weight) < (0.89 if zero_points else 0.92) * distance(usual.float(), weight)


@pytest.mark.parametrize(
    ("width", "asked", "size"), [(256, None, 128), (192, None, 64), (256, 32, 32)]
)
def test_converting_picks_one_group_size(width, asked, size, tmp_path, caplog):
    stock = small("Llama", F16, intermediate_size=width)
    ours = convert(copy.deepcopy(stock), quantize="int4", group_size=asked)
    ours.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]

    assert {(w.group_size, w.scales_dtype) for w in packed_weights(ours)} == {(size, F16)}
    assert 0 < distance(ours, stock) < 0.4 and not caplog.text
    assert config["quant_method"] == "compressed-tensors" and "lm_head" in config["ignore"]
    assert config["config_groups"]["group_0"]["weights"]["group_size"] == size


def test_a_group_size_that_does_not_fit():
    model = small("Llama", intermediate_size=192)
    plan = explain(model, quantize="int4", group_size=128)

    assert plan["model.layers.0.mlp.down_proj"] == "its width 192 is no multiple of 128"

    for quantize, size in (("int4", 48), ("int4", "128"), ("int4", 64.0), ("fp8", 64)):
        with pytest.raises(ValueError, match="`group_size` must be None"):
            convert(model, quantize=quantize, group_size=size)

    assert names(model) == []


@pytest.mark.parametrize(
    ("family", "skip", "size"),
    [
        ("Llama", [], -1),
        ("Llama", ["lm_head", "mlp"], None),
        ("Qwen3Moe", ["lm_head"], 64),
        ("Mixtral", ["lm_head"], None),
    ],
)
def test_compressed_tensors_reads_what_is_saved(family, skip, size, tmp_path):
    pytest.importorskip("compressed_tensors", "0.20")
    ours = convert(small(family), quantize="int4", skip=skip, group_size=size)
    ours.save_pretrained(tmp_path)
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        quantization_config=transformers.CompressedTensorsConfig(dequantize=True),
        output_loading_info=True,
    )

    assert names(ours, nn.Int4Linear) and not any(info.values())
    assert distance(theirs.to(DEVICE), ours) < 0.02
