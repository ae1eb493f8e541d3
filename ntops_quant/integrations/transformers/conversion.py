"""Replaces the layers of a loaded model."""

import fnmatch
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from transformers.utils.logging import tqdm

from ntops_quant import checks, nn
from ntops_quant.formats.registry import FORMATS
from ntops_quant.integrations.transformers import (
    describing,
    experts,
    keys,
    layers,
    norms,
    quantizer,
    report,
    rules,
)
from ntops_quant.nn.base import check_finite

SKIP = ("lm_head",)


def convert(
    model: Any,
    *,
    quantize: str | None = None,
    skip: Sequence[str] = SKIP,
    group_size: int | None = None,
    zero_points: bool | None = None,
) -> Any:
    """Replace the gated norms and FP8 layers of `model` in place, and return it.

    The logger "ntops_quant" says what was converted, and why the rest was left. If this raises, the
    model is unchanged.

    Args:
        quantize: A format, such as "fp8", "mxfp4", "int4" or "nvfp4", also quantizes the plain
            linear layers and experts, where the model goes on working with them.
        skip: Shell patterns for modules not to quantize, with all that they hold. Each matches a
            name's last parts. The output layer is left too, unless this is empty or has "!lm_head".
        group_size: For "int4": 32, 64, 128, or -1 for a whole row. By default it is the largest of
            those sizes that divides every layer's width.
        zero_points: For "int4": whether each group gets one. By default, unless there are experts.
    """
    apply(model, quantize, skip, {"group_size": group_size, "zero_points": zero_points})

    return model


def explain(
    model: Any,
    *,
    quantize: str | None = None,
    skip: Sequence[str] = SKIP,
    group_size: int | None = None,
    zero_points: bool | None = None,
) -> dict[str, str]:
    """Say by name what `convert` would do with each layer: "converted", or why it is left."""
    plan = _Plan(model, quantize, skip, {"group_size": group_size, "zero_points": zero_points})
    answers = dict.fromkeys(plan.new, "converted") | plan.spared | plan.left

    return {name: answers[name] for name in plan.modules if name in answers}


@torch.no_grad()
def apply(
    model: Any,
    quantize: str | None,
    skip: Sequence[str],
    choices: Any,
    may_do_nothing: bool = False,
) -> None:
    plan = _Plan(model, quantize, skip, choices)
    makers = {plan.modules[name]: make for name, make in plan.new.items()}
    steps = tqdm(makers.items(), desc="Quantizing") if quantize else makers.items()
    built = {module: make() for module, make in steps}

    # A module may have several names, and one parent under all of them.
    for name in plan.new:
        if (module := model.get_submodule(name)) in built:
            layers.replace(model, name, built[module])

    for owner in plan.owners.values():
        if plan.new and not plan.foreign and layers.ours(owner):
            quantizer.attach(owner)

    if unmatched := ", ".join(map(repr, plan.unmatched)):
        report.LOGGER.warning("`skip` matches no module with %s.", unmatched)

    serving = any(isinstance(part, (*layers.OURS, nn.RMSNormGated)) for part in model.modules())
    report.layers("leaves {}", plan.spared, expected=True)
    report.layers("leaves {}", plan.left)
    report.converted(list(plan.new), serving or (may_do_nothing and not quantize))


def check_arguments(quantize: str | None, skip: Sequence[str], choices: dict[str, Any]) -> None:
    checks.choice("quantize", quantize, (None, *FORMATS))

    if quantize:
        FORMATS[quantize].choose([], **choices)
    else:
        given = choices | {"skip": None if patterns(skip) == list(SKIP) else skip}

        for name, value in given.items():
            if value is not None:
                checks.fail(name, "be left out unless `quantize` is given", repr(value))


def patterns(skip: Sequence[str]) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip)


class _Plan:
    """Sorts the layers into `new`, `spared` on purpose, and `left` of necessity."""

    def __init__(self, model: Any, quantize: str | None, skip: Sequence[str], choices: Any) -> None:
        check_arguments(quantize, skip, choices)
        self._format: Any = quantize and FORMATS[quantize]
        self._choices, self._widths, self.rules = choices, set[int](), rules.Rules(model)
        self.modules = self.rules.modules
        self.new: dict[str, Callable[[], torch.nn.Module]] = {}
        self.spared: dict[str, str] = {}
        self.left: dict[str, str] = {}
        self.owners: dict[str, Any] = {}  # The outermost transformers models, by their prefixes.

        for name, module in self.modules.items():
            inner = name.startswith(tuple(self.owners))

            if isinstance(module, transformers.PreTrainedModel) and not inner:
                self.owners[f"{name}." if name else ""] = module

        methods = map(describing.foreign_method, self.owners.values())
        self.foreign = next(filter(None, methods), None)
        self._rearranged = {p: keys.converted_targets(owner) for p, owner in self.owners.items()}
        self._parts = {
            prefix + name: parts
            for prefix, owner in self.owners.items()
            for name, parts in experts.stored_parts(owner).items()
        }
        self._match(patterns(skip))

        for name, module in self.modules.items():
            if name and not isinstance(module, layers.OURS):
                self._sort(name, module)

    def _match(self, skip: list[str]) -> None:
        heads = [owner.get_output_embeddings() for owner in self.owners.values()]
        self._skipped, self.unmatched = set(), []
        spares_head = bool(skip) and "!lm_head" not in skip

        for pattern in dict.fromkeys([*skip, *SKIP * spares_head]):
            names = {n for n in self.modules if fnmatch.fnmatchcase(f".{n}.", f"*.{pattern}.*")}

            if pattern == "lm_head":
                names |= {name for name, module in self.modules.items() if module in heads}
            elif not names and pattern != "!lm_head":
                self.unmatched.append(pattern)

            self._skipped |= {self.modules[name] for name in names}

    def _sort(self, name: str, module: Any) -> None:
        kind, tensors = type(module).__name__, list(module.parameters(recurse=False))
        stacked = "expert" in name and any(tensor.ndim == 3 for tensor in tensors)
        coded = any(tensor.itemsize == 1 for tensor in tensors)

        if kind == "Mxfp4GptOssExperts":
            raise ValueError(
                f"`{name}` must hold the checkpoint's blocks; got weights that transformers has"
                f" swizzled. Load the model with `{__package__}.from_pretrained`."
            )

        if norms.is_candidate(module):
            found = norms.options(module)
            reason = rules.fixed(module) or (None if found else "it computes another formula")
            self._settle(name, reason, functools.partial(norms.build, module, found or {}))
        elif coded and kind == "FP8Linear":
            self._adopt(name, module, rules.fixed(module) or self.rules.obstacle(name))
        elif coded and name in self._parts and experts.fits(module, ("", "_scale_inv")):
            self._adopt(name, module, rules.fixed(module))
        elif not (stacked or isinstance(module, rules.LINEARS) or hasattr(module, "in_features")):
            return
        elif self.foreign and tensors:
            self.left[name] = f"the model is quantized with {self.foreign}"
        elif coded:
            self.left[name] = f"it is a quantized `{kind}`, for which we have no layer"
        elif self._format and tensors:
            self._quantize(name, module)

    def _adopt(self, name: str, module: Any, reason: str | None) -> None:
        try:
            layer = None if reason else layers.adopt(module, self._parts.get(name))
        except (ValueError, TypeError) as error:
            reason = str(error).removesuffix(".")

        self._settle(name, reason, lambda: layer)

    def _quantize(self, name: str, module: Any) -> None:
        fmt, shapes = self._format, []

        if reason := "`skip` names it" if module in self._skipped else self.rules.preference(name):
            self.spared[name] = reason

            return

        if isinstance(module, rules.LINEARS):
            reason = rules.fixed(module) or self.rules.obstacle(name) or self._unsaveable(name)
            shapes = [] if reason else [layers.matrix(module).shape]
        elif (
            fmt.stacks_experts
            if experts.is_gpt_oss(module)
            else name in self._parts and experts.fits(module)
        ):
            sizes, rows = module.down_proj.shape[1:], (fmt.default.block or (1,))[0]
            reason, shapes = rules.fixed(module), [sizes, sizes[::-1]]

            if experts.activation(module) is None:
                reason = experts.UNKNOWN_ACTIVATION
            elif sizes[1] % rows:
                reason = f"its width {sizes[1]} is no multiple of {rows}"
        else:
            reason = f"we have no {fmt.default.format} layer for `{type(module).__name__}`"

        for n, k in shapes:
            reason = reason or fmt.obstacle(fmt.choose([k], **self._choices), n, k)

        if not reason and (dtype := next(module.parameters()).dtype) not in checks.HALVES:
            checks.fail(name, "be in bf16 or fp16, as its inputs will be", dtype, TypeError)

        self._widths |= {k for _, k in shapes if not reason}
        self._settle(name, reason, functools.partial(self._quantized, name))

    def _quantized(self, name: str) -> torch.nn.Module:
        module = self.modules[name]
        spec = self._format.choose(self._widths, bool(self._parts), **self._choices)
        fused = [layers.matrix(self.modules[n]) for n in rules.fused_with(name) if n in self.new]

        for key, tensor in module.named_parameters(name):
            check_finite(key, tensor)

        return layers.quantize(module, spec, self._parts.get(name), fused)

    def _unsaveable(self, name: str) -> str | None:
        for prefix, rearranged in self._rearranged.items():
            if name.startswith(prefix) and rearranged(f"{name.removeprefix(prefix)}.weight"):
                return "transformers rearranges it when it saves"

        return None

    def _settle(self, name: str, reason: str | None, make: Callable[[], Any]) -> None:
        if reason:
            self.left[name] = reason
        else:
            self.new[name] = make
