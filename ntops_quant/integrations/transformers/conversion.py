"""Replaces the layers of a loaded model."""

import fnmatch
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from ntops_quant import nn
from ntops_quant.integrations.transformers import (
    experts,
    grouped,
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
def convert(
    model: Any,
    *,
    quantize: str | None = None,
    skip: Sequence[str] = SKIP,
    group_size: int | None = None,
) -> Any:
    """Replace the gated norms and FP8 layers of `model` in place, and return it.

    The logger "ntops_quant" says what was converted, and why the rest was left. If this raises, the
    model is unchanged.

    Args:
        quantize: "fp8", "mxfp4" or "int4" also quantizes the plain linear layers and experts, where
            the model goes on working with them.
        skip: Shell patterns for modules not to quantize, with all that they hold. Each matches a
            name's last parts. "lm_head" also stands for an output layer of another name.
        group_size: For "int4": 32, 64, 128, or -1 for a whole row. By default it is the largest of
            those sizes that divides every layer's width.
    """
    plan = _Plan(model, quantize, skip, group_size)
    makers = {plan.modules[name]: make for name, make in plan.new.items()}
    built = {module: make() for module, make in makers.items()}

    # A module may have several names, and one parent under all of them.
    for name in plan.new:
        if (module := model.get_submodule(name)) in built:
            layers.replace(model, name, built[module])

    # Loading would group these too, and the logits must be the same then.
    if plan.new:
        grouped.fuse(model)

    for owner in plan.owners.values():
        if not plan.foreign and any(isinstance(part, layers.QUANTIZED) for part in owner.modules()):
            quantizer.attach(owner)

    loose = [name for name in plan.new if not plan.inside(name)]
    parts = any(type(m).__module__.startswith("transformers.models.") for m in model.modules())

    if parts and any(isinstance(built[plan.modules[name]], layers.QUANTIZED) for name in loose):
        report.part_alone()

    ours = (*layers.QUANTIZED, nn.RMSNormGated)
    report.unmatched(plan.unmatched)
    report.left(plan.spared, expected=True)
    report.left(plan.left, expected=False)
    report.converted(list(plan.new), any(isinstance(part, ours) for part in model.modules()))

    return model


def explain(
    model: Any,
    *,
    quantize: str | None = None,
    skip: Sequence[str] = SKIP,
    group_size: int | None = None,
) -> dict[str, str]:
    """Say by name what `convert` would do with each layer: "converted", or why it is left."""
    plan = _Plan(model, quantize, skip, group_size)
    answers = dict.fromkeys(plan.new, "converted") | plan.spared | plan.left

    return {name: answers[name] for name in plan.modules if name in answers}


def check_format(quantize: str | None, group_size: int | None) -> None:
    if quantize not in (None, "fp8", "mxfp4", "int4"):
        raise ValueError(f"`quantize` must be None, 'fp8', 'mxfp4' or 'int4'; got {quantize!r}.")

    if group_size is not None and quantize != "int4":
        raise ValueError(
            f"`group_size` must be None unless `quantize` is 'int4'; got {group_size}."
        )

    if group_size not in (None, 32, 64, 128, -1) or isinstance(group_size, float):
        raise ValueError(f"`group_size` must be None, 32, 64, 128 or -1; got {group_size!r}.")


def patterns(skip: Sequence[str]) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip)


class _Plan:
    """Sorts the layers into `new`, `spared` on purpose, and `left` of necessity."""

    def __init__(
        self, model: Any, quantize: str | None, skip: Sequence[str], group_size: int | None
    ) -> None:
        check_format(quantize, group_size)
        self._asked_group, self._widths = group_size, [128]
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
        self._parts = {
            prefix + name: parts
            for prefix, owner in self.owners.items()
            for name, parts in experts.stored_parts(owner).items()
        }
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
        stacked = "expert" in name and any(tensor.ndim == 3 for tensor in tensors)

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
        elif name in self._parts and _is_block_fp8(module):
            reason = _experts_obstacle(module, module.block_size)
            self._settle(name, reason, functools.partial(grouped.adopt, module, self._parts[name]))
        elif not (stacked or isinstance(module, rules.LINEARS) or hasattr(module, "in_features")):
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

        make: Any = functools.partial(self._quantized, module)

        if isinstance(module, rules.LINEARS):
            reason = rules.fixed(module) or self.rules.obstacle(name) or self._unsaveable(name)
            widths = [] if reason else [layers.matrix(module).shape[1]]
        elif layers.is_gpt_oss_experts(module) and fmt == "mxfp4":
            reason = rules.fixed(module)
            widths = [getattr(module, part).shape[1] for part in layers.PROJECTIONS]
        elif name in self._parts and experts.fits(module):
            reason = _experts_obstacle(module, (128, 128) if fmt == "fp8" else None)
            widths = list(module.down_proj.shape[1:])
            make = functools.partial(grouped.quantize, module, self._parts[name], self._quantized)
        else:
            reason, widths = f"we have no {fmt} layer for `{type(module).__name__}`", []

        step = 1 if fmt == "fp8" else max(self._asked_group or 32, 32)

        if not reason and (odd := [width for width in widths if width % step]):
            reason = f"its width {odd[0]} is no multiple of {step}"

        if not reason and (dtype := next(module.parameters()).dtype) not in rules.HALVES:
            raise TypeError(
                f"`{name}` must be in bf16 or fp16, as its inputs will be; got {dtype}."
            )

        self._widths += [] if reason else widths
        self._settle(name, reason, make)

    def _quantized(self, module: Any) -> torch.nn.Module:
        # One size for the whole model suits vLLM, which fuses layers.
        group_size = self._asked_group or math.gcd(*set(self._widths))

        return layers.quantize(module, str(self.quantize), group_size)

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


def _is_block_fp8(module: Any) -> bool:
    whole = type(module).__name__ == "FP8Experts" and experts.fits(module, ("", "_scale_inv"))

    return bool(whole and module.block_size and module.down_proj.dtype in rules.FP8)


def _experts_obstacle(module: Any, block: Sequence[int] | None) -> str | None:
    if grouped.activation(module) is None:
        return grouped.UNKNOWN_ACTIVATION

    return rules.fixed(module) or (
        grouped.fp8_obstacle(block, module.down_proj.shape[2]) if block else None
    )


def _foreign_method(model: Any) -> str | None:
    config = getattr(model.config, "quantization_config", None)
    method = saving.as_dict(config).get("quant_method")

    if isinstance(config, saving.Config) or method in (None, "fp8", "mxfp4", saving.METHOD):
        return None

    return getattr(method, "value", method)
