"""Models of full width and few layers, and the seeded weights that both sides give them."""

import json
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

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
    cache_bytes: int = 1 << 30

    def write_config(self, folder: Path) -> None:
        import transformers

        options = {"vocab_size": VOCABULARY} | self.changes
        config = getattr(transformers, f"{self.family}Config")(**options).to_dict() | {
            "architectures": [f"{self.family}ForCausalLM"],
            "dtype": "bfloat16",
            "quantization_config": self.quantization,
        }
        (folder / "config.json").write_text(json.dumps(config))


MODELS = {
    "gpt-oss-20b": Model(
        "GptOss",
        {"num_hidden_layers": 12, "num_local_experts": 32},
        {"quant_method": "mxfp4", "modules_to_not_convert": []},
        ("mxfp4_grouped_gemm", "sort_routes", "sum_routes"),
    ),
    # Its layers are all of the dense kind, since FP8 experts are vLLM's on both sides.
    "DeepSeek-V3": Model(
        "DeepseekV3",
        {
            "num_hidden_layers": 8,
            "first_k_dense_replace": 8,
            "max_position_embeddings": 163840,
            "rope_parameters": _DEEPSEEK_ROPE,
        },
        FP8,
        ("fp8_block_gemm", "fp8_quant_per_group", "mla_rope_cache"),
    ),
    "Qwen3-Next": Model(
        "Qwen3Next",
        {"num_hidden_layers": 4},
        FP8
        | {
            "modules_to_not_convert": [f"model.layers.{i}.linear_attn.in_proj_ba" for i in range(3)]
        },
        ("fp8_block_gemm", "fp8_quant_per_group", "rms_norm_gated"),
        cache_bytes=2 << 30,
    ),
}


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
