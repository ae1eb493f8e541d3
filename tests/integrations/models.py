"""Tiny transformers models, and checkpoints as others write them."""

import json

import pytest
import torch

import ntops_quant
from ntops_quant import nn, reference
from tests.support import BF16, DEVICE, assert_same_bits

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
EXPERTS = nn.QuantizedExperts
QUANTIZED = nn.QuantizedLinear, EXPERTS

HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}

# Every token goes to every expert, so that rounding cannot change a route.
ROUTES = {"moe_intermediate_size": 128, "num_experts": 2, "num_experts_per_tok": 2}
CONFIGS = {
    "Llama": HEADS | {"intermediate_size": 256},
    "Phi3": HEADS | TOKENS | {"intermediate_size": 128},
    "GPT2": TOKENS | {"num_attention_heads": 2},
    "GPTNeoX": {"num_attention_heads": 2, "intermediate_size": 128},
    "Falcon": {"num_attention_heads": 2},
    "Bloom": {"num_attention_heads": 2},
    "GptOss": HEADS | {"intermediate_size": 64, "num_local_experts": 2, "num_experts_per_tok": 2},
    "Qwen3Moe": HEADS | ROUTES,
    "Mixtral": HEADS | {"intermediate_size": 96, "num_local_experts": 2, "num_experts_per_tok": 2},
    "Mamba": {"state_size": 8, "time_step_rank": 32},
    "Mamba2": {"num_heads": 8, "head_dim": 32, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "Qwen3Next": HEADS
    | ROUTES
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "intermediate_size": 64}
    | {"mlp_only_layers": [0], "shared_expert_intermediate_size": 64},
}


def small(family, dtype=BF16, **changes):
    sizes = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 1}
    config = getattr(transformers, f"{family}Config")(**sizes | CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)

    # The default weights are so small that the logits would hardly feel a wrong layer.
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or "norm" in name:
            parameter.data += torch.randn_like(parameter) / 12

    return model.to(DEVICE).eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(3, 13, device=DEVICE).view(2, 5)).logits.float()


def distance(got, want):
    got, want = (side if torch.is_tensor(side) else logits(side) for side in (got, want))

    return (got - want).norm() / want.norm()


def names(model, kind=QUANTIZED):
    return [name for name, module in model.named_modules() if isinstance(module, kind)]


def fp8_state(model, block=(128, 128), **options):
    """Return a checkpoint with FP8 projections, and round `model` to the weights they stand for."""
    state = model.state_dict()

    for name in [name for name in state if name.endswith("proj.weight")]:
        state |= fp8_tensors(name, state[name], block, **options)

    return state


def fp8_tensors(name, weight, block=(128, 128), **options):
    # Neighbouring blocks differ in size, so that a scale in the wrong place shows.
    weight[:, 128:] /= 4
    weight[128:] /= 2
    codes, scale = reference.fp8_quant_per_block(weight, block=block, **options)
    weight.copy_(reference.fp8_dequant(codes, scale, block=block))

    return {name: codes, f"{name}_scale_inv": scale}


def mxfp4_state(model):
    """Return a gpt-oss checkpoint, and round `model` to the experts that it stands for."""
    state = model.state_dict()

    for name in [name for name in state if name.endswith("_proj")]:
        weight = state.pop(name).mT
        blocks, scales = reference.mxfp4_quant(weight.contiguous())
        weight.copy_(reference.mxfp4_dequant(blocks, scales))
        state |= {f"{name}_blocks": blocks.unflatten(2, (-1, 16)), f"{name}_scales": scales}

    return state


def apart(model, parts=("gate_proj", "up_proj", "down_proj")):
    """Return the `state_dict` with a view for each projection of each expert."""
    state = model.state_dict()

    for key in [key for key in state if key.endswith("experts.down_proj")]:
        prefix = key.removesuffix(".down_proj")
        gate_up, down = state.pop(f"{prefix}.gate_up_proj"), state.pop(key)

        for expert in range(len(down)):
            weights = zip(parts, (*gate_up[expert].chunk(2), down[expert]), strict=True)
            state |= {f"{prefix}.{expert}.{part}.weight": weight for part, weight in weights}

    return state


def write_checkpoint(model, state, quantization, folder):
    config = model.config.to_dict() | {"dtype": "bfloat16", "quantization_config": quantization}
    state = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.save_file(state, folder / "model.safetensors", {"format": "pt"})

    return folder


def assert_same_state(got, want):
    assert got.keys() == want.keys()

    for name in want:
        assert_same_bits(got[name].cpu(), want[name].cpu())


def use_references(monkeypatch):
    """Stand in for the kernels, which the interpreter runs slowly, and a GPU builds for each shape.

    A call without rows still reaches the operator, for its checks.
    """

    def stand_in(name):
        kernel, plain = getattr(ntops_quant, name), getattr(reference, name)

        def call(x, *arguments, **options):
            if not x.numel():
                return kernel(x, *arguments, **options)

            if name.startswith("fp8_") and name != "fp8_quant_per_tensor":
                arguments = map(torch.atleast_2d, arguments)

            if "scale_ub" in options:
                options["scale_ub"] = x.new_tensor(options["scale_ub"], dtype=torch.float32)

            return plain(x, *(unpacked(value, name == "linear") for value in arguments), **options)

        monkeypatch.setattr(ntops_quant, name, call)

    for name in ("linear", "moe", "fp8_linear", "fp8_block_gemm", "rms_norm_gated"):
        stand_in(name)

    for name in ("fp8_quant_per_tensor", "fp8_quant_per_token"):
        stand_in(name)


def unpacked(value, matrix):
    """Return a packed weight as the references take it, and anything else as it is."""
    if not isinstance(value, torch.nn.Module):
        return value

    kind = getattr(reference.weights, type(value).__name__.removesuffix("Weight"))
    tensors = [t[0] if matrix and len(value.shape) > 2 else t for t in value.state_dict().values()]

    if kind is reference.weights.Fp8:
        return kind(tensors[0], torch.atleast_2d(tensors[1]), value.block)

    return kind(*tensors)
