"""Models of full width, and the seeded weights that every engine gives them."""

import collections
import json
import math
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

VOCABULARY = 4096

FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [128, 128],
}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_UNQUANTIZED = ["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(48))]
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": _UNQUANTIZED}
_FP8_CHANNEL = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": _UNQUANTIZED,
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "dynamic": False},
            "input_activations": {
                "num_bits": 8,
                "type": "float",
                "strategy": "token",
                "dynamic": True,
            },
        }
    },
}
_GLOBAL_SCALE = 2**-12  # One for all of NVFP4, since stock vLLM gives fused parts the same.
_DEEPSEEK_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_DEEPSEEK = {"max_position_embeddings": 163840, "rope_parameters": _DEEPSEEK_ROPE}
_QWEN3_30B = {"head_dim": 128, "norm_topk_prob": True}
_FP8_KERNELS = ("fp8_block_gemm",)  # The cast before it may be vLLM's, fused into a norm.
_FP8_EXPERTS = "fp8_gated_gemm", "fp8_grouped_gemm", "sort_routes", "sum_routes"
_WRITE_THE_RESIDUAL = "o_proj", "out_proj", "down_proj", "w2_"


class Model(NamedTuple):
    family: str  # The start of its class names in transformers.
    changes: dict[str, Any]  # To the defaults there, which are the real model's.
    quantization: dict[str, Any]
    kernels: tuple[str, ...]  # Ours, which a profile must show.
    gigabytes: int  # Of GPU memory for one engine, cache included.
    cache_bytes: int = 1 << 30
    expert_copies: int = 0  # If any, the layers take turns with so many, and need little memory.
    control: bool = False  # Whether the gain is so small that it needs a second stock engine.
    rounds: int = 7  # With none, the model is run for its log-probabilities alone.
    decoded: int = 96  # Tokens for each request.
    method: str | None = None  # vLLM's `--quantization`.
    operators: str = "all"  # The plugin's switch.
    cast: str | None = None  # The experts' `activation` in vLLM's `--quantization-config`.

    @property
    def layers(self) -> int:
        return self.changes["num_hidden_layers"]

    @property
    def fp8(self) -> bool:
        return any(name.startswith("fp8_") for name in self.kernels)

    @property
    def allowance(self) -> float:
        """How far log-probabilities may lie from stock's, beyond what stock's own two paths show.

        A last bit that differs can move an FP8 activation by a whole step, which stock's decode
        and prefill hardly show where they run the same kernels.
        """
        return 0.03 if self.cast or self.fp8 else 0.02

    def write_config(self, folder: Path) -> None:
        import transformers

        options = {"vocab_size": VOCABULARY} | self.changes
        config = getattr(transformers, f"{self.family}Config")(**options).to_dict() | {
            "architectures": [f"{self.family}ForCausalLM"],
            "dtype": "bfloat16",
            "quantization_config": self.quantization,
        }
        (folder / "config.json").write_text(json.dumps(config))


def _qwen3_next(layers: int, gigabytes: int, cache_bytes: int) -> Model:
    narrow = [f"model.layers.{i}.linear_attn.in_proj_ba" for i in range(layers)]

    return Model(
        "Qwen3Next",
        {"num_hidden_layers": layers},
        FP8 | {"modules_to_not_convert": narrow},
        (*_FP8_KERNELS, *_FP8_EXPERTS, "rms_norm_gated"),
        gigabytes,
        cache_bytes,
        expert_copies=1,
        control=True,
        rounds=21,
    )


# All but the last that are timed are so deep that the GPU sets the pace, and not vLLM's Python.
MODELS = {
    "Qwen3-30B-A3B": Model(
        "Qwen3Moe",
        _QWEN3_30B | {"num_hidden_layers": 48},
        FP8 | {"modules_to_not_convert": [f"model.layers.{i}.mlp.gate" for i in range(48)]},
        (*_FP8_KERNELS, *_FP8_EXPERTS),
        gigabytes=11,
        cache_bytes=3 << 30,
        expert_copies=4,
        rounds=5,
        decoded=48,
    ),
    "Qwen3-30B-A3B-FP8-channel": Model(
        "Qwen3Moe",
        _QWEN3_30B | {"num_hidden_layers": 48},
        _FP8_CHANNEL,
        _FP8_EXPERTS,
        gigabytes=10,
        cache_bytes=3 << 30,
        expert_copies=4,
        rounds=5,
        decoded=48,
        operators="all,fp8_moe,fp8_linear",
    ),
    # Only the experts are INT4. Stock vLLM is made to run them on its Triton kernel, which starts
    # quickly. That is not its fastest way, so we do not time it.
    "Qwen3-30B-A3B-INT4": Model(
        "Qwen3Moe",
        _QWEN3_30B | {"num_hidden_layers": 8},
        _GPTQ | {"dynamic": {r"-:.*(self_attn\..*|mlp\.gate)$": {}}},
        ("int4_grouped_gemm", "sort_routes", "sum_routes"),
        gigabytes=7,
        cache_bytes=1 << 29,
        rounds=0,
        method="moe_wna16",
        operators="int4_moe",
    ),
    # What one of eight tensor-parallel ranks holds, without their all-reduce.
    "DeepSeek-V3-rank": Model(
        "DeepseekV3",
        _DEEPSEEK
        | {
            "num_hidden_layers": 32,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "intermediate_size": 2304,
            "moe_intermediate_size": 256,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        },
        FP8,
        (*_FP8_KERNELS, *_FP8_EXPERTS, "mla_rope_cache"),
        gigabytes=12,
        expert_copies=2,
        rounds=5,
        decoded=48,
    ),
    "gpt-oss-20b": Model(
        "GptOss",
        {"num_hidden_layers": 24, "num_local_experts": 32},
        {"quant_method": "mxfp4", "modules_to_not_convert": []},
        ("mxfp4_grouped_gemm", "sort_routes", "sum_routes"),
        gigabytes=19,
        cache_bytes=3 << 29,
    ),
    "Qwen3-30B-A3B-NVFP4": Model(
        "Qwen3Moe",
        _QWEN3_30B | {"num_hidden_layers": 48},
        _NVFP4,
        ("nvfp4_grouped_gemm", "sort_routes", "sum_routes"),
        gigabytes=8,
        cache_bytes=3 << 30,
        expert_copies=4,
        rounds=5,
        decoded=48,
        operators="all,nvfp4_moe,nvfp4_linear",
    ),
    # Qwen3's layers around the experts that one of four ranks holds of DeepSeek-V4-Flash. vLLM
    # casts that model's inputs unasked, as it does here on request.
    "DeepSeek-V4-size": Model(
        "Qwen3Moe",
        _QWEN3_30B
        | {
            "num_hidden_layers": 43,
            "hidden_size": 4096,
            "num_attention_heads": 16,
            "num_key_value_heads": 1,
            "num_experts": 256,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 512,
        },
        {"quant_method": "mxfp4"},
        ("mxfp4_grouped_gemm", "sort_routes", "sum_routes"),
        gigabytes=10,
        expert_copies=4,
        rounds=5,
        decoded=48,
        operators="all,mxfp4_moe",
        cast="fp8_per_block_dynamic",
    ),
    # Whole layers, all of the dense kind.
    "DeepSeek-V3": Model(
        "DeepseekV3",
        _DEEPSEEK | {"num_hidden_layers": 20, "first_k_dense_replace": 20},
        FP8,
        (*_FP8_KERNELS, "mla_rope_cache"),
        gigabytes=19,
    ),
    "Qwen3-Next": _qwen3_next(32, gigabytes=14, cache_bytes=5 << 30),
    "Qwen3-Next-short": _qwen3_next(4, gigabytes=8, cache_bytes=1 << 30),
}


def share_experts(copies: int = 1) -> RemovableHandle:
    """Until the result is removed, new layers take turns with the first few's expert weights."""
    first: dict[tuple[str, int], torch.Tensor] = {}
    seen: collections.Counter[str] = collections.Counter()

    def share(_: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        if name.startswith(("w13_", "w2_")):
            parameter.data = first.setdefault((name, seen[name] % copies), parameter.data)
            seen[name] += 1

    return torch.nn.modules.module.register_module_parameter_registration_hook(share)


def share_packed_experts(model: torch.nn.Module, copies: int) -> None:
    """Let the layers take turns with the first few's modules too, so that each is packed once."""
    runners = [module for module in model.modules() if hasattr(module, "routed_experts")]

    for index, runner in enumerate(runners):
        runner.routed_experts = runners[index % copies].routed_experts


@torch.no_grad()
def fill(model: torch.nn.Module, layers: int | None = None) -> None:
    """Give each parameter values that follow from its name, and keep activations near unit size.

    With `layers`, what each adds to the residual shrinks by `sqrt(2 * layers)`, as in GPT-2.
    Otherwise a deep model blows rounding errors up, and sends all tokens to the same experts.
    """
    named = dict(model.named_parameters())

    for name, parameter in _distinct(model):
        # These belong to a quantized KV cache, which no model here has.
        if re.search(r"\.[qkv]_(scale|zero_point)$", name):
            continue

        torch.manual_seed(zlib.crc32(name.encode()))
        damped = any(part in name for part in _WRITE_THE_RESIDUAL)
        gain = (2 * layers) ** -0.5 if layers and damped else 1

        # A channel's scale does not show how long its row is.
        if name.endswith("weight_scale") and parameter.ndim > 1 and parameter.shape[-1] == 1:
            gain /= math.sqrt(named[name.removesuffix("_scale")].shape[-1])

        # Whole tensors of experts would take gigabytes of scratch.
        for part in parameter.data.chunk(16) if parameter.ndim else ():
            part.copy_(_values(name, part, gain))


@torch.no_grad()
def mix_up_experts(model: torch.nn.Module) -> bool:
    """Give each expert its neighbour's down projection. Say whether the model has any."""
    downs = [p.data.view(torch.uint8) for name, p in _distinct(model) if ".w2_" in name]

    for tensor in downs:
        tensor.copy_(tensor.roll(1, 0))

    return bool(downs)


def _distinct(model: torch.nn.Module) -> list[tuple[str, torch.nn.Parameter]]:
    """Return one of the parameters that share their memory."""
    return list(
        {p.data_ptr(): (name, p) for name, p in model.named_parameters() if p.numel()}.values()
    )


def _values(name: str, like: torch.Tensor, gain: float) -> torch.Tensor:
    width = like.shape[-1]

    if like.dtype == torch.uint8 and name.endswith("scale"):
        # Uniform E2M1 codes have an RMS of about 3.
        exponent = 127 - round(math.log2(3 * math.sqrt(32 * width) / gain))

        return torch.randint_like(like, exponent - 1, exponent + 1)

    if like.dtype == torch.uint8:
        return torch.randint_like(like, 256)

    noise = torch.randn(like.shape, device=like.device)

    if name.endswith(("weight_scale_2", "input_scale")):
        return torch.full_like(like, _GLOBAL_SCALE if name.endswith("2") else 0.01)

    # NVFP4's scales, each for 16 columns, and FP8's by channel.
    if name.endswith("weight_scale"):
        nvfp4 = like.dtype == torch.float8_e4m3fn
        size = 3 * math.sqrt(16 * width) * _GLOBAL_SCALE if nvfp4 else 64

        return gain * (1 + noise.tanh() / 2) / size

    if like.dtype == torch.float8_e4m3fn:
        return (noise * 64).clamp(-448, 448)

    # Stock vLLM quantizes FP8 blocks again, to scales that are powers of two, and the plugin does
    # not. With such scales to begin with, both engines hold the same values.
    if name.endswith("scale_inv"):
        return (gain * (1 + noise.tanh() / 2) / (64 * math.sqrt(128 * width))).log2().round().exp2()

    # One scale for 128 columns. Uniform INT4 codes have an RMS of 4.6.
    if name.endswith("_scales"):
        return gain * (1 + noise.tanh() / 2) / (4.6 * math.sqrt(128 * width))

    if "norm" in name:
        return like + noise / 10

    # The best experts' scores lie close together, so a larger bias would choose for the router.
    if name.endswith("correction_bias"):
        return noise / 100

    if like.ndim == 1 or name.endswith("bias"):
        return gain * noise / 10

    return noise if "embed" in name else gain * noise / math.sqrt(width)
