"""The baselines of T3 and T4, in whichever vLLM is installed.

The contest's images have 0.9.2 (Hygon) and 0.11.2 (Iluvatar). Where releases or vendors differ,
each form is a variant: all are tried and checked, and the fastest that is right counts.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.harness.case import Inputs, Rival, Run, Tensors


def norms() -> dict[str, Rival]:
    return {
        "vllm/function": Rival("mamba.ops.layernorm_gated.rms_norm_gated", _norm_function),
        "vllm/layer": Rival("Mixer2RMSNormGated.forward_cuda", _norm_layer),
    }


def ropes(read: Callable[[Inputs], Tensors]) -> dict[str, Rival]:
    """Iluvatar's cache write takes the key with its axis of heads, and the others' without."""
    calls = "RotaryEmbedding.forward_cuda, concat_and_cache_mla"

    return {
        f"vllm/{name}": Rival(calls, functools.partial(_rope, read, headed))
        for name, headed in (("flat key", False), ("key with heads", True))
    }


def _choose_platform() -> None:
    """On Hygon, vLLM can find both ROCm and CUDA, and then refuses to load."""
    if torch.version.hip:
        from vllm import platforms

        platforms.builtin_platform_plugins.pop("cuda", None)


def _norm_function(inputs: Inputs) -> Run:
    _choose_platform()

    from vllm.model_executor.layers.mamba.ops.layernorm_gated import rms_norm_gated

    x, weight, z, eps = (inputs[name] for name in ("x", "weight", "z", "eps"))

    return Run(lambda: rms_norm_gated(x, weight, None, z=z, eps=eps, norm_before_gate=False))


def _norm_layer(inputs: Inputs) -> Run:
    _choose_platform()

    from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated

    # A real layer would need a process group.
    x, weight, z, eps = (inputs[name] for name in ("x", "weight", "z", "eps"))
    layer = types.SimpleNamespace(
        weight=weight, variance_epsilon=eps, use_rms_norm=True, tp_size=1, n_groups=1
    )

    return Run(lambda: Mixer2RMSNormGated.forward_cuda(layer, x, z))


def _rope(read: Callable[[Inputs], Tensors], headed: bool, inputs: Inputs) -> Run:
    _choose_platform()

    from vllm import _custom_ops as ops

    positions, q, k, latent, table, slots, cache, neox, dtype, scale = inputs.values()
    layer, k_head = _rope_layer(table, neox), k[:, None]
    key = k_head if headed else k

    def call() -> None:
        layer.forward_cuda(positions, q, k_head)
        ops.concat_and_cache_mla(latent, key, cache, slots, dtype, scale)

    return Run(call, lambda _: read(inputs))


def _rope_layer(table: torch.Tensor, neox: bool) -> Any:
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    with set_current_vllm_config(VllmConfig()):
        layer = RotaryEmbedding(table.shape[1], table.shape[1], 1, 10000, neox, table.dtype)

    layer.cos_sin_cache = table

    try:
        from vllm import ir, kernels  # noqa: F401
    except ImportError:
        return layer

    # Newer releases would compute with Torch, until an eager engine picks their kernel like this.
    if hasattr(ir.ops, "rotary_embedding"):
        ir.ops.rotary_embedding.set_default(["vllm_c", "native"])
        ir.set_default_torch_wrap(False)

    return layer
