"""Checkpoints as they are published: the tensors decide, whatever the configuration says."""

import pytest
import torch

from ntops_quant import nn, reference
from tests.integrations import models
from tests.integrations.models import BLOCK_FP8, distance, logits, names, small, transformers
from tests.support import DEVICE, E4M3, F16, F32

# isort: split
from ntops_quant.integrations.transformers import convert, from_pretrained

UP = "model.layers.0.mlp.up_proj"
UE8M0 = BLOCK_FP8 | {"scale_fmt": "ue8m0"}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


@pytest.fixture(autouse=True)
def references(monkeypatch):
    models.use_references(monkeypatch)


@pytest.fixture
def load(tmp_path):
    def call(model, state, config=BLOCK_FP8, **options):
        models.write_checkpoint(model, state, config, tmp_path)
        loaded, info = from_pretrained(tmp_path, output_loading_info=True, **options)

        assert not any(info.values())

        return loaded if "device_map" in options else loaded.to(DEVICE)

    return call


def with_scales(state, name="weight_scale_inv", change=lambda scale: scale):
    return {
        key.replace("weight_scale_inv", name): change(tensor) if "scale_inv" in key else tensor
        for key, tensor in state.items()
    }


def assert_reloads(model, folder):
    model.save_pretrained(folder / "again")

    assert torch.equal(logits(from_pretrained(folder / "again").to(DEVICE)), logits(model))


def as_bytes(scale):
    return scale.to(torch.float8_e8m0fnu).view(torch.uint8)


@pytest.mark.parametrize(
    ("config", "block", "name", "change"),
    [
        (BLOCK_FP8, (128, 128), "weight_scale", torch.clone),
        (BLOCK_FP8, (128, 128), "weight_scale_inv", torch.Tensor.bfloat16),
        (BLOCK_FP8, (128, 128), "scale", as_bytes),
        (UE8M0, (128, 128), "scale", lambda scale: scale.to(torch.float8_e8m0fnu)),
        (UE8M0, (128, 128), "weight_scale_inv", torch.clone),
        (None, (128, 128), "weight_scale_inv", torch.clone),
        ({"quant_method": "fp8"}, (64, 64), "weight_scale_inv", torch.clone),
        (BLOCK_FP8 | {"weight_block_size": [96, 96]}, (96, 96), "weight_scale_inv", torch.clone),
        (BLOCK_FP8 | {"modules_to_not_convert": [UP]}, (128, 128), "weight_scale_inv", torch.clone),
        (BLOCK_FP8, (-1, -1), "weight_scale", torch.squeeze),
        (COMPRESSED, (1, -1), "weight_scale", torch.Tensor.bfloat16),
        ({"quant_method": "fbgemm_fp8"}, (1, -1), "weight_scale", torch.flatten),
        ({"quant_method": "mxfp8"}, (1, 32), "weight_scale_inv", as_bytes),
        ({"quant_algo": "FP8"}, (128, 128), "weight_scale", lambda scale: scale[:, None, :, None]),
    ],
)
def test_the_usual_scales(config, block, name, change, load, tmp_path):
    model = small("Llama")
    state = with_scales(models.fp8_state(model, block, pow2_scale=True), name, change)
    ours = load(model, state, config)

    assert len(names(ours, nn.Fp8Linear)) == 7 and distance(ours, model) < 0.1
    assert_reloads(ours, tmp_path)
    models.assert_same_state(
        load(model, state, config, dequantize=True).state_dict(), model.state_dict()
    )


def test_scales_are_never_rounded_to_a_declared_format(load):
    model = small("Llama")
    state = models.fp8_state(model)

    models.assert_same_state(load(model, state, UE8M0).state_dict(), state)


def test_a_plain_layer_that_the_configuration_does_not_list(load):
    model = small("Llama")
    state = models.fp8_state(model) | {f"{UP}.weight": model.get_parameter(f"{UP}.weight")}
    del state[f"{UP}.weight_scale_inv"]

    models.assert_same_state(load(model, state).state_dict(), state)
    assert names(load(model, model.state_dict())) == []


def test_a_scale_for_the_inputs(load, tmp_path):
    model = small("Llama")
    state = with_scales(models.fp8_state(model, (-1, -1)), "weight_scale", torch.squeeze)
    ours = load(
        model, state | {f"{UP}.input_scale": torch.tensor([0.03125]).bfloat16()}, COMPRESSED
    )

    assert ours.get_submodule(UP).activation_scale.tolist() == [0.03125]
    assert distance(ours, model) < 0.1
    assert_reloads(ours, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_inv": None}, "must have one tensor of scales.*got none"),
        ({"weight_scale": torch.ones(2, 1)}, "must have one tensor of scales"),
        ({"weight_scale_inv": torch.ones(1, 2)}, r"or each block of \(128, 128\); got"),
        ({"weight": torch.ones(256, 128)}, "scale_inv` is in the checkpoint, but its layer"),
        (
            {"weight": torch.ones(256, 128).char()},
            "must hold plain weights, or .*codes in torch.int8",
        ),
        ({"weight": torch.ones(200, 128).to(E4M3)}, r"a weight of \(256, 128\); got \(200, 128\)"),
    ],
)
def test_tensors_that_make_no_layer_are_refused(changes, message, load):
    model = small("Llama")
    state = models.fp8_state(model) | {f"{UP}.{key}": value for key, value in changes.items()}

    with pytest.raises(ValueError, match=message):
        load(model, {key: value for key, value in state.items() if value is not None})


def test_a_configuration_written_by_hand(load):
    model = small("Llama")
    state = models.fp8_state(model, (96, 96))
    ours = load(model, state, {"quant_method": "FP8", "weight_block_size": ["96", 96.0]})

    assert ours.get_submodule(UP).block == (96, 96)

    for block in (96, [96], [0, 96], [96.5, 96], "96x96"):
        with pytest.raises(
            ValueError, match=r"`weight_block_size` must (be two sizes|hold positive)"
        ):
            load(model, state, BLOCK_FP8 | {"weight_block_size": block})


def test_an_unknown_method_is_refused(load):
    with pytest.raises(ValueError, match=r"nor transformers can read .* 'w3a7'"):
        load(model := small("Llama"), model.state_dict(), {"quant_method": "w3a7"})


@pytest.mark.parametrize("family", ["Llama", "GptOss"])
def test_transformers_dequantize_option(family, load):
    model, fp8 = small(family, hidden_size=192), family == "Llama"
    state = models.fp8_state(model) if fp8 else models.mxfp4_state(model)
    option = (transformers.FineGrainedFP8Config if fp8 else transformers.Mxfp4Config)(
        dequantize=True
    )
    ours = load(model, state, option.to_dict() | {"dequantize": False}, quantization_config=option)

    assert not hasattr(ours.config, "quantization_config") and not hasattr(ours, "hf_quantizer")
    models.assert_same_state(ours.state_dict(), model.state_dict())


def test_transformers_other_options(load):
    model = small("Llama")
    state = {f"old.{key}": tensor for key, tensor in models.fp8_state(model).items()}
    options = {"key_mapping": {r"^old\.": ""}, "attn_implementation": "eager", "use_cache": False}
    ours = load(model, state, dtype=F16, local_files_only=True, **options)

    assert (ours.dtype, ours.config._attn_implementation, ours.config.use_cache) == (
        F16,
        "eager",
        False,
    )
    assert len(names(ours)) == 7 and distance(ours, model) < 0.1


def test_a_plain_checkpoint_is_quantized_on_request(load):
    model, option = (
        small("Llama"),
        transformers.FineGrainedFP8Config(modules_to_not_convert=["mlp"]),
    )
    ours = load(model, model.state_dict(), None, quantize="fp8", skip=["mlp", "lm_head"])
    other = load(model, model.state_dict(), None, quantization_config=option)

    assert len(names(ours)) == 4
    models.assert_same_state(other.state_dict(), ours.state_dict())


def test_what_no_layer_can_hold_is_dequantized(load, caplog):
    model = small("Mamba", tie_word_embeddings=False)
    state = models.fp8_state(model)
    state |= models.fp8_tensors(*next(iter(model.state_dict().items())))
    ours = load(model, state)

    assert "backbone.layers.0.mixer.in_proj" in names(ours) and distance(ours, model) < 0.1
    assert "dt_proj: `MambaMixer` reads its weight" in caplog.text
    assert "dequantizes backbone.embeddings: no layer of ours" in caplog.text

    assert distance(load(model, state, dtype=F32), model) < 0.02
    assert "the model runs in torch.float32" in caplog.text


def expert_state(model, parts, layers=(0, 1), module="mlp"):
    """Store each expert's projections apart, those of `layers` in FP8."""
    state = models.fp8_state(model)

    for layer in range(2):
        prefix = f"model.layers.{layer}.mlp.experts"
        gate_up, down = state.pop(f"{prefix}.gate_up_proj"), state.pop(f"{prefix}.down_proj")

        for expert in range(len(down)):
            for part, weight in zip(parts, (*gate_up[expert].chunk(2), down[expert]), strict=True):
                name = f"{prefix}.{expert}.{part}.weight"
                state |= models.fp8_tensors(name, weight) if layer in layers else {name: weight}

    return {key.replace(".mlp.", f".{module}."): tensor for key, tensor in state.items()}


@pytest.mark.parametrize("layers", [(0, 1), (1,)])
@pytest.mark.parametrize(
    ("family", "count", "parts", "module"),
    [
        ("Qwen3Moe", "num_experts", ("gate_proj", "up_proj", "down_proj"), "mlp"),
        ("Mixtral", "num_local_experts", ("w1", "w3", "w2"), "block_sparse_moe"),
    ],
)
def test_fp8_experts(family, count, parts, module, layers, load, tmp_path, caplog):
    model = small(family, num_hidden_layers=2, num_experts_per_tok=11, **{count: 11})
    state = expert_state(model, parts, layers, module)
    ours = load(model, state)

    # Mixtral's experts are 96 wide here, and no grouped kernel takes their short blocks.
    assert len(names(ours)) == 8 + (33 if family == "Mixtral" else 1) * len(layers)
    assert ("one at a time" in caplog.text) == (family == "Mixtral")
    assert distance(ours, model) < 0.15
    assert_reloads(ours, tmp_path)
    models.assert_same_state(
        models.safetensors.load_file(tmp_path / "again/model.safetensors"), state
    )

    plain = load(model, state, dequantize=True)
    models.assert_same_state(plain.state_dict(), model.state_dict())
    assert_reloads(plain, tmp_path)


@pytest.mark.parametrize("width", [128, 96])
def test_experts_take_their_own_routes(width, load):
    model = small("Qwen3Moe", num_hidden_layers=2, num_experts=4, moe_intermediate_size=width)
    ours = load(model, expert_state(model, ("gate_proj", "up_proj", "down_proj")))
    x, weights = torch.randn(3, 128).to(DEVICE, model.dtype), torch.rand(3, 2, device=DEVICE)
    routes = torch.tensor([[3, 0], [1, 3], [0, 1]], device=DEVICE)
    got, want = (
        m.model.layers[0].mlp.experts(x, routes, weights.to(x.dtype)) for m in (ours, model)
    )

    assert distance(got.float(), want.float()) < 0.08


def test_fp4_experts_and_stacked_fp8_experts(load, tmp_path):
    model = small("Qwen3Moe")
    state, prefix = model.state_dict(), "model.layers.0.mlp.experts"
    gate_up, down = (state.pop(f"{prefix}.{part}") for part in ("gate_up_proj", "down_proj"))
    apart, stacked = dict(state), dict(state)

    for expert in range(2):
        for part, weight in zip(
            ("gate", "up", "down"), (*gate_up[expert].chunk(2), down[expert]), strict=True
        ):
            codes, scales = reference.mxfp4_quant(weight)
            weight.copy_(reference.mxfp4_dequant(codes, scales))
            name = f"{prefix}.{expert}.{part}_proj"
            apart |= {f"{name}.weight": codes.view(torch.int8), f"{name}.scale": scales}

    ours = load(model, apart)

    assert len(names(ours, nn.Mxfp4Experts)) == 1
    assert distance(ours, model) < 0.02
    assert_reloads(ours, tmp_path)

    packed = {
        key.replace("_proj.scale", "_proj.weight_scale")
        + "_packed" * (tensor.dtype == torch.int8): tensor
        for key, tensor in apart.items()
    }
    config = COMPRESSED | {"format": "mxfp4-pack-quantized"}

    assert torch.equal(logits(load(model, packed, config)), logits(ours))
    models.assert_same_state(load(model, apart, dequantize=True).state_dict(), model.state_dict())

    for name, weight in ((f"{prefix}.gate_up_proj", gate_up), (f"{prefix}.down_proj", down)):
        each = [models.fp8_tensors(name, matrix) for matrix in weight]
        stacked |= {key: torch.stack([tensors[key] for tensors in each]) for key in each[0]}

    ours = load(model, stacked)

    assert len(names(ours, nn.Fp8Experts)) == 1
    assert distance(ours, model) < 0.1
    assert_reloads(ours, tmp_path)
    models.assert_same_state(load(model, stacked, dequantize=True).state_dict(), model.state_dict())


@pytest.mark.parametrize("dequantize", [False, True])
def test_offloading(dequantize, load, tmp_path):
    pytest.importorskip("accelerate")
    model = small("Llama", num_hidden_layers=2)
    state = with_scales(models.fp8_state(model, (1, -1)), "weight_scale", torch.flatten)
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], 0)
    places = dict.fromkeys([*places, "model.layers.0"], 0 if DEVICE.type == "cuda" else "cpu")
    options = {
        "device_map": places | {"model.layers.1": "disk"},
        "offload_folder": tmp_path / "disk",
    }
    ours = load(model, state, dequantize=dequantize, **options)

    assert next(ours.model.layers[1].parameters()).is_meta
    assert torch.equal(logits(ours), logits(load(model, state, dequantize=dequantize)))

    convert(ours, quantize="mxfp4")
    assert_reloads(ours, tmp_path)
