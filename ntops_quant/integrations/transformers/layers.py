"""Makes our layers from transformers', and puts them in their places."""

import types
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

import ntops_quant
from ntops_quant import nn
from ntops_quant.integrations.transformers import stored, stored_int4

PROJECTIONS = ("gate_up_proj", "down_proj")
HELD = ("blocks", "scales", "zeros")
FP8, INT4 = (nn.Fp8Linear, nn.Fp8Experts), (nn.Int4Linear, nn.Int4Experts)
QUANTIZED = (*FP8, *INT4, nn.Mxfp4Linear, nn.Mxfp4Experts)

Codes = tuple[torch.Tensor, torch.Tensor]

# The new module takes over these very dictionaries, so that a hook's handle still removes it.
_HOOKS = [name for name in vars(torch.nn.Module()) if "forward" in name or "backward" in name]


def is_gpt_oss_experts(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "GptOssExperts"


def matrix(module: Any) -> torch.Tensor:
    """Return a linear layer's weight as `[N, K]`."""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def quantize(module: Any, fmt: str, group_size: int) -> torch.nn.Module:
    if is_gpt_oss_experts(module):
        weights = (getattr(module, part).mT for part in PROJECTIONS)

        return mxfp4(module, [ntops_quant.mxfp4_quant(w, scale_mode="even") for w in weights])

    linear: Any = types.SimpleNamespace(weight=matrix(module), bias=module.bias)

    if fmt == "int4":
        return nn.Int4Linear.from_linear(linear, group_size)

    return (nn.Fp8Linear if fmt == "fp8" else nn.Mxfp4Linear).from_linear(linear)


def mxfp4(module: Any, codes: list[Codes]) -> torch.nn.Module:
    """Return the layer for a linear layer's blocks and scales, or for gpt-oss's two pairs."""
    if not is_gpt_oss_experts(module):
        return nn.Mxfp4Linear(ntops_quant.pack_mxfp4_weight(*codes[0]), module.bias)

    gate_up, down = (
        ntops_quant.pack_mxfp4_weight(blocks.view(*scales.shape, 16), scales)
        for blocks, scales in codes
    )
    biases = module.gate_up_proj_bias, module.down_proj_bias

    return nn.Mxfp4Experts(gate_up, down, *biases, alpha=module.alpha, limit=module.limit)


def pack(module: Any, weight: stored.Weight) -> torch.nn.Module:
    """Return the layer for 4-bit tensors that were loaded into `module`, under `HELD`'s names."""
    if isinstance(weight, stored_int4.Weight):
        tensors = [getattr(module, f"weight_{end}").data for end in HELD[: len(weight.tensors)]]

        return nn.Int4Linear(weight.pack(tensors), module.bias)

    codes = []

    for part in PROJECTIONS if is_gpt_oss_experts(module) else ("weight",):
        blocks, scales = (getattr(module, f"{part}_{end}").data for end in HELD[:2])
        lifted = (blocks[None], scales[None]) if scales.ndim == 2 else (blocks, scales)
        codes.append((lifted[0].view(torch.uint8), lifted[1]))

    return mxfp4(module, codes)


def adopt(module: Any) -> nn.Fp8Linear:
    """Take over the tensors of transformers' `FP8Linear`."""
    static = getattr(module, "activation_scale", None)
    height, width = module.block_size or (-1, -1)

    return nn.Fp8Linear(
        module.weight,
        module.weight_scale_inv,
        module.bias,
        block=(height, width),
        pow2_scale=module.weight_scale_inv.itemsize == 1,
        activation_scale=None if static is None else static.float(),
    )


def replace(model: torch.nn.Module, name: str, new: Any) -> None:
    """Put `new` in a module's place, with that module's hooks and attributes."""
    old = model.get_submodule(name)

    for key, value in vars(old).items():
        if key in _HOOKS or not (key in ("_hf_hook", "_old_forward") or hasattr(new, key)):
            vars(new)[key] = value

    if hasattr(old, "_hf_hook"):
        from accelerate import hooks

        # Adding the hook itself would start it again, and move the tensors that it has placed.
        hooks.add_hook_to_module(new, hooks.ModelHook())._hf_hook = old._hf_hook

    new.replaced_class = type(old).__name__
    model.set_submodule(name, new.train(old.training))
