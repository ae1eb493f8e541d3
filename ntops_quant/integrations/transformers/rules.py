"""Which layers of a model can be quantized, and which should be. Each answer is a reason."""

import collections
import inspect
import re
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from ntops_quant.integrations.transformers import readers

LINEARS = (torch.nn.Linear, Conv1D)

# Classes whose `forward` is `x @ weight.T + bias`, or with `Conv1D`, `x @ weight + bias`.
_AFFINE = ("Linear", "Conv1D", "FalconLinear", "FP8Linear")
_TENSORS = {"weight", "bias", "weight_scale_inv", "activation_scale"}

_ROUTER_CLASS = re.compile(r"Router|Gating$|Gate$")
_GATE = re.compile(r"router|in_proj_(a|b|ba)")

# vLLM runs each of these sets as one layer, in one format.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
)


class Rules:
    """What holds for one model, which may be a skeleton on the meta device."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self._reasons = {
            name: f"`{reader}` reads its weight"
            for name, reader in readers.read_layers(model).items()
        }
        owners = collections.defaultdict(set)

        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                owners[id(parameter)].add(module)

        self._shared = {module for some in owners.values() if len(some) > 1 for module in some}

        for prefix, module in self.modules.items():
            if isinstance(module, transformers.PreTrainedModel):
                for name, reason in _wishes(module).items():
                    self._reasons[f"{prefix}.{name}".lstrip(".")] = reason

    def obstacle(self, name: str) -> str | None:
        """Say why a quantized layer in this linear layer's place would break the model."""
        module = self.modules[name]
        owner = next(base for base in type(module).__mro__ if "forward" in vars(base))
        own = {key for key, _ in (*module.named_parameters(), *module.named_buffers())}
        allowed = _TENSORS if owner.__name__ == "FP8Linear" else {"weight", "bias"}

        if module in self._shared:
            return "its weight is tied to another"

        if owner.__name__ not in _AFFINE:
            return f"`{type(module).__name__}` has a `forward` of its own"

        if extra := own - allowed:
            return f"it also holds `{min(extra)}`"

        return self._reasons.get(name) or self._adapter_obstacle(name)

    def preference(self, name: str) -> str | None:
        """Say why published checkpoints keep such a layer precise."""
        path, _, last = name.rpartition(".")
        module, parent = self.modules[name], self.modules[path]
        routes = re.fullmatch(r"(\w+_)?gate", last) and any("expert" in n for n in parent._modules)
        named = any(_ROUTER_CLASS.search(type(part).__name__) for part in (module, parent))

        if routes or named or _GATE.fullmatch(last) or getattr(module, "out_features", 0) == 1:
            return "it is a router or a gate"

        wrapper = self._wrapper(name)

        return "it is an adapter" if wrapper is not None and last != "base_layer" else None

    def _wrapper(self, name: str) -> Any:
        """Return the PEFT layer that holds a module."""
        parts = name.split(".")
        parents = (self.modules[".".join(parts[:count])] for count in reversed(range(len(parts))))

        return next((part for part in parents if hasattr(part, "adapter_layer_names")), None)

    def _adapter_obstacle(self, name: str) -> str | None:
        if (wrapper := self._wrapper(name)) is None:
            return None

        # Plain LoRA only calls its base layer. DoRA and others compute with the weight.
        if getattr(wrapper, "lora_variant", True) or wrapper.merged:
            return "its adapter needs the weight"

        return self._reasons.get(name.removesuffix(".base_layer"))


def fused_with(name: str) -> list[str]:
    parent, _, last = name.rpartition(".")

    return [f"{parent}.{part}" for parts in _FUSED if last in parts for part in parts]


def fixed(module: Any) -> str | None:
    """Say why a module of a loaded model cannot be replaced at all."""
    tensors = list(module.parameters(recurse=False))
    forward = vars(module).get("_old_forward" if hasattr(module, "_hf_hook") else "forward")

    if any(tensor.is_meta for tensor in tensors):
        return "its weights are offloaded"

    if subclasses := {type(tensor) for tensor in tensors} - {torch.nn.Parameter}:
        return f"its weight is a `{subclasses.pop().__name__}`"

    if forward and not (inspect.ismethod(forward) and forward.__func__ is type(module).forward):
        return "its `forward` has been replaced"

    if (
        module._state_dict_hooks
        or module._state_dict_pre_hooks
        or module._load_state_dict_pre_hooks
    ):
        return "it has `state_dict` hooks"

    return None


def _wishes(model: Any) -> dict[str, str]:
    """Return what a transformers model relies on, by the names of its layers."""
    found = {}
    precise = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    floats = (name for name, tensor in model.named_parameters() if tensor.is_floating_point())
    found[next(floats, "").rpartition(".")[0]] = "the model takes its `dtype` from it"

    if precise:
        pattern = re.compile("|".join(precise).replace("*", ".*"))
        names = (name for name, _ in model.named_modules() if pattern.search(f"{name}.weight"))
        found |= dict.fromkeys(names, "the model class keeps it precise")

    names = (key.rpartition(".")[0] for key in (*tied, *tied.values()))

    return found | dict.fromkeys(names, "its weight is tied to another")
