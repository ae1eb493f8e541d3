"""Replaces the layers of a loaded model."""

import fnmatch
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from ntops_quant import nn
from ntops_quant.integrations.transformers import (
    keys,
    layers,
    norms,
    quantizer,
    report,
    rules,
    saving,
)

SKIP = ("lm_head",)


@torch.no_grad()
def convert(model: Any, *, quantize: str | None = None, skip: Sequence[str] = SKIP) -> Any:
    """Replace the gated norms and FP8 linear layers of `model` in place, and return it.

    The logger "ntops_quant" says what was converted, and why the rest was left. If this raises, the
    model is unchanged.

    Args:
        quantize: "fp8" or "mxfp4" also quantizes the plain linear layers, and "mxfp4" gpt-oss's
            plain experts, where the model goes on working with them.
        skip: Shell patterns for modules not to quantize, with all that they hold. Each matches a
            name's last parts. "lm_head" also stands for an output layer of another name.
    """
    plan = _Plan(model, quantize, skip)
    makers = {plan.modules[name]: make for name, make in plan.new.items()}
    built = {module: make() for module, make in makers.items()}

    # A module may have several names, and one parent under all of them.
    for name in plan.new:
        if (module := model.get_submodule(name)) in built:
            layers.replace(model, name, built[module])

    for owner in plan.owners.values():
        if not plan.foreign and any(isinstance(part, layers.QUANTIZED) for part in owner.modules()):
            quantizer.attach(owner)

    loose = [name for name in plan.new if not plan.inside(name)]
    parts = any(type(m).__module__.startswith("transformers.models.") for m in model.modules())

    if parts and any(isinstance(model.get_submodule(name), layers.QUANTIZED) for name in loose):
        report.part_alone()

    ours = (*layers.QUANTIZED, nn.RMSNormGated)
    report.unmatched(plan.unmatched)
    report.left(plan.spared, expected=True)
    report.left(plan.left, expected=False)
    report.converted(list(plan.new), any(isinstance(part, ours) for part in model.modules()))

    return model


def explain(
    model: Any, *, quantize: str | None = None, skip: Sequence[str] = SKIP
) -> dict[str, str]:
    """Say by name what `convert` would do with each layer: "converted", or why it is left."""
    plan = _Plan(model, quantize, skip)
    answers = dict.fromkeys(plan.new, "converted") | plan.spared | plan.left

    return {name: answers[name] for name in plan.modules if name in answers}


def check_format(quantize: str | None) -> None:
    if quantize not in (None, "fp8", "mxfp4"):
        raise ValueError(f"`quantize` must be None, 'fp8' or 'mxfp4'; got {quantize!r}.")


def patterns(skip: Sequence[str]) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip)


class _Plan:
    """Sorts the layers into `new`, `spared` on purpose, and `left` of necessity."""

    def __init__(self, model: Any, quantize: str | None, skip: Sequence[str]) -> None:
        check_format(quantize)
        self.quantize, self.rules = quantize, rules.Rules(model)
        self.modules = self.rules.modules
        self.new: dict[str, Callable[[], torch.nn.Module]] = {}
        self.spared: dict[str, str] = {}
        self.left: dict[str, str] = {}
        self.owners: dict[str, Any] = {}  # The outermost transformers models, by their prefixes.

        for name, module in self.modules.items():
            if isinstance(module, transformers.PreTrainedModel) and not self.inside(name):
                self.owners[f"{name}." if name else ""] = module

        self.foreign = next(filter(None, map(_foreign_method, self.owners.values())), None)
        self._rearranged = {p: keys.converted_targets(owner) for p, owner in self.owners.items()}
        self._match(patterns(skip))

        for name, module in self.modules.items():
            if name and not isinstance(module, layers.QUANTIZED):
                self._sort(name, module)

    def inside(self, name: str) -> bool:
        return name.startswith(tuple(self.owners))

    def _match(self, skip: list[str]) -> None:
        heads = [owner.get_output_embeddings() for owner in self.owners.values()]
        self._skipped, self.unmatched = set(), []

        for pattern in skip:
            names = {n for n in self.modules if fnmatch.fnmatchcase(f".{n}.", f"*.{pattern}.*")}

            if pattern == "lm_head":
                names |= {name for name, module in self.modules.items() if module in heads}
            elif not names:
                self.unmatched.append(pattern)

            self._skipped |= {self.modules[name] for name in names}

    def _sort(self, name: str, module: Any) -> None:
        kind, tensors = type(module).__name__, list(module.parameters(recurse=False))
        experts = "expert" in name and any(tensor.ndim == 3 for tensor in tensors)

        if kind == "Mxfp4GptOssExperts":
            raise ValueError(
                f"`{name}` must hold the checkpoint's blocks; got weights that transformers has"
                f" swizzled. Load the model with `{__package__}.from_pretrained`."
            )

        if norms.is_candidate(module):
            found = norms.options(module)
            reason = rules.fixed(module) or (None if found else "it computes another formula")
            self._settle(name, reason, functools.partial(norms.build, module, found or {}))
        elif kind == "FP8Linear" and module.weight.itemsize == 1:
            reason = rules.fixed(module) or self.rules.obstacle(name)
            self._settle(name, reason, functools.partial(layers.adopt, module))
        elif not (experts or isinstance(module, rules.LINEARS) or hasattr(module, "in_features")):
            return
        elif self.foreign and tensors:
            self.left[name] = f"the model is quantized with {self.foreign}"
        elif any(tensor.itemsize == 1 for tensor in tensors):
            self.left[name] = f"it is a quantized `{kind}`, for which we have no layer"
        elif self.quantize and tensors:
            self._quantize(name, module, self.quantize)

    def _quantize(self, name: str, module: Any, fmt: str) -> None:
        if reason := "`skip` names it" if module in self._skipped else self.rules.preference(name):
            self.spared[name] = reason

            return

        if isinstance(module, rules.LINEARS):
            reason = rules.fixed(module) or self.rules.obstacle(name) or self._unsaveable(name)
            widths = [] if reason else [layers.matrix(module).shape[1]]
        elif layers.is_gpt_oss_experts(module) and fmt == "mxfp4":
            reason = rules.fixed(module)
            widths = [getattr(module, part).shape[1] for part in layers.PROJECTIONS]
        else:
            reason, widths = f"we have no {fmt} layer for `{type(module).__name__}`", []

        if not reason and fmt == "mxfp4" and (odd := [width for width in widths if width % 32]):
            reason = f"its width {odd[0]} is no multiple of 32"

        if not reason and (dtype := next(module.parameters()).dtype) not in rules.HALVES:
            raise TypeError(
                f"`{name}` must be in bf16 or fp16, as its inputs will be; got {dtype}."
            )

        self._settle(name, reason, functools.partial(layers.quantize, module, fmt))

    def _unsaveable(self, name: str) -> str | None:
        for prefix, rearranged in self._rearranged.items():
            if name.startswith(prefix) and rearranged(f"{name.removeprefix(prefix)}.weight"):
                return "transformers rearranges it when it saves"

        return None

    def _settle(self, name: str, reason: str | None, make: Callable[[], torch.nn.Module]) -> None:
        if reason:
            self.left[name] = reason
        else:
            self.new[name] = make


def _foreign_method(model: Any) -> str | None:
    method = saving.as_dict(getattr(model.config, "quantization_config", None)).get("quant_method")

    return (
        None
        if method in (None, "fp8", "mxfp4", saving.METHOD)
        else getattr(method, "value", method)
    )
