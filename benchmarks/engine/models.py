"""Models of full width, and the seeded weights that every engine gives them."""

import json
import math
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


class Model(NamedTuple):
    family: str  # The start of its class names in transformers.
    changes: dict[str, Any]  # To the defaults there, which are the real model's.
    quantization: dict[str, Any]
    kernels: tuple[str, ...]  # Ours, which a profile must show.
    gigabytes: int  # Of GPU memory for one engine, cache included.
    cache_bytes: int = 1 << 30
    shares_experts: bool = False  # Between its layers, which then take little memory.
    control: bool = False  # Whether the gain is so small that it needs a second stock engine.
    rounds: int = 7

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
        ("fp8_block_gemm", "fp8_quant_per_group", "rms_norm_gated"),
        gigabytes,
        cache_bytes,
        shares_experts=True,
        control=True,
        rounds=21,
    )


# All but the last are deep enough that the GPU sets the pace of decoding, and not vLLM's Python.
MODELS = {
    "gpt-oss-20b": Model(
        "GptOss",
        {"num_hidden_layers": 24, "num_local_experts": 32},
        {"quant_method": "mxfp4", "modules_to_not_convert": []},
        ("mxfp4_grouped_gemm", "sort_routes", "sum_routes"),
        gigabytes=19,
        cache_bytes=3 << 29,
    ),
    # Its layers are all of the dense kind, since FP8 experts are vLLM's on both sides.
    "DeepSeek-V3": Model(
        "DeepseekV3",
        {
            "num_hidden_layers": 20,
            "first_k_dense_replace": 20,
            "max_position_embeddings": 163840,
            "rope_parameters": _DEEPSEEK_ROPE,
        },
        FP8,
        ("fp8_block_gemm", "fp8_quant_per_group", "mla_rope_cache"),
        gigabytes=19,
    ),
    "Qwen3-Next": _qwen3_next(32, gigabytes=14, cache_bytes=5 << 30),
    "Qwen3-Next-short": _qwen3_next(4, gigabytes=8, cache_bytes=1 << 30),
}


def share_experts() -> RemovableHandle:
    """Until the result is removed, every new layer gets the first one's expert weights."""
    first: dict[str, torch.Tensor] = {}

    def share(_: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        if name.startswith(("w13_", "w2_")):
            parameter.data = first.setdefault(name, parameter.data)

    return torch.nn.modules.module.register_module_parameter_registration_hook(share)


@torch.no_grad()
def fill(model: torch.nn.Module) -> None:
    """Give each parameter values that follow from its name, and keep activations near unit size."""
    for name, parameter in model.named_parameters():
        torch.manual_seed(zlib.crc32(name.encode()))

        # Whole tensors of experts would take gigabytes of scratch.
        for part in parameter.data.chunk(16) if parameter.ndim else ():
            part.copy_(_values(name, part))


def _values(name: str, like: torch.Tensor) -> torch.Tensor:
    width = like.shape[-1]

    if like.dtype == torch.uint8 and name.endswith("scale"):
        # Uniform E2M1 codes have an RMS of about 3.
        exponent = 127 - round(math.log2(3 * math.sqrt(32 * width)))

        return torch.randint_like(like, exponent - 1, exponent + 1)

    if like.dtype == torch.uint8:
        return torch.randint_like(like, 256)

    noise = torch.randn(like.shape, device=like.device)

    if like.dtype == torch.float8_e4m3fn:
        return noise * 64

    if name.endswith("scale_inv"):
        return (1 + noise.tanh() / 2) / (64 * math.sqrt(128 * width))

    if "norm" in name:
        return like + noise / 10

    if like.ndim == 1 or name.endswith("bias"):
        return noise / 10

    return noise if "embed" in name else noise / math.sqrt(width)
