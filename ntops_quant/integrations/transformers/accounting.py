"""Accounts for every weight of a model and every tensor of its checkpoint, before any is read."""

import collections
import re
from typing import Any, NamedTuple

import torch

from ntops_quant.formats.registry import FORMATS
from ntops_quant.integrations.transformers import experts
from ntops_quant.integrations.transformers.skeleton import Skeleton

# Other engines' scales for the KV cache, statistics of the calibration, and old buffers.
_HARMLESS = (
    r"\.([kvq]|kv|prob)_(scale|zero_point)$|\.(in|out)put_scale$|_amax$|\.weight_shape$"
    r"|inv_freq$|position_ids$|\.(attn|attention)\.(masked_)?bias$"
)
_HARMLESS_IF_ZERO = r"bias$|zero_point$"


class Origin(NamedTuple):
    """What saving needs to know of the checkpoint that a model came from."""

    kept: dict[str, torch.Tensor]  # Tensors that the model has no use for, but other engines have.
    config: dict[str, Any]

    # These serve to write the quantized layers as they came, while `specs` are still theirs.
    specs: dict[str, Any]
    spellings: dict[str, Any]  # By our key: the checkpoint's, its tensor on meta, and the format.
    companions: dict[str, torch.Tensor]  # The layers' tensors that our own do not replace.


def check_complete(plan: Skeleton) -> None:
    """Refuse a checkpoint that would leave a weight random, unless that is in a new head."""
    model, router, filled = plan.model, plan.router, set()
    stacks = collections.defaultdict(set)

    for name in filter(router.expects, (*plan.weights, *plan.plain)):
        target, converter = router.route(name)
        patterns = converter.target_patterns if converter else [""]
        filled |= {target.replace(patterns[0], pattern) for pattern in patterns}

        if converter and name.count(".") > 2:
            stacks[target].add(name)

    for target, names in stacks.items():
        if experts.stacks(converter := router.route(first := min(names)).converter):
            stem, count = first.rsplit(".", 3)[0], len(router.state[target])
            parts = list(map(experts.part, converter.source_patterns))
            wanted = {f"{stem}.{e}.{part}.weight" for e in range(count) for part in parts}
            _refuse(wanted - names, "is missing from the checkpoint, and would be random")
            _refuse(names - wanted, f"is in the checkpoint, but the model has {count} experts")

    for pair in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        filled |= set(pair) if filled & set(pair) else set()

    excused = [*(model._keys_to_ignore_on_load_missing or ())]

    if not _is_own_class(model, unless_unknown=False):
        outside = "" if model.base_model is model else rf"|^(?!{model.base_model_prefix}\.)"
        excused.append(rf"(^|\.)pooler\.{outside}")

    missing = {key for key in router.state.keys() - filled if not _matches(excused, key)}
    _refuse(missing, "is missing from the checkpoint, and would be random")


def unused(plan: Skeleton) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """Refuse tensors that a layer would ignore. Return those to keep, and those of zeros."""
    model, prefix = plan.model, f"{plan.model.base_model_prefix}."
    modules, kept, zeros, strays = dict(model.named_modules()), {}, {}, set()
    excused = [*(model._keys_to_ignore_on_load_unexpected or ()), _HARMLESS]

    for name, key in plan.plain.items():
        if plan.router.expects(name):
            continue

        names = name, prefix + name, name.removeprefix(prefix)
        paths = (n.rsplit(".", cut)[0] for n in names for cut in range(1, n.count(".") + 1))
        owner = max((path for path in paths if path in modules), key=len, default="")

        # What belongs to no layer is a further head, tower or block, such as that for MTP.
        in_layer = owner and (re.search(r"\.\d+\b", owner) or modules[owner]._parameters)

        if not in_layer or _matches(excused, name):
            kept[key] = plan.tensors[key]
        elif re.search(_HARMLESS_IF_ZERO, name) and not plan.tensors[key].float().any():
            zeros[key] = plan.tensors[key]
        else:
            strays.add(key)

    _refuse(strays, "is in the checkpoint, but its layer would ignore it, and may then be wrong")
    model._keys_to_ignore_on_load_unexpected = {*excused, _HARMLESS_IF_ZERO}

    # Under another class, the saved configuration would not mention those parts.
    own = _is_own_class(model, unless_unknown=True)

    return {key: t for key, t in kept.items() if own or re.search(_HARMLESS, key)}, zeros


def origin(plan: Skeleton, config: dict[str, Any], specs: dict[str, Any], spare: Any) -> Origin:
    """`specs` are those of the model's layers, and `spare` is the result of `unused`."""
    (kept, zeros), spellings = spare, {}
    whole = len(plan.held) == len(plan.weights) and _is_own_class(plan.model, unless_unknown=True)

    if not whole or any(weight.source for weight in plan.weights.values()):
        return Origin(kept, config, {}, {}, {})

    for name, weight in plan.held.items():
        layer, suffixes = name.removesuffix(".weight"), FORMATS[weight.spec.format].suffixes
        places = {role: name + suffix for role, suffix in suffixes.items()}

        if not weight.spec.zero_points:
            places.pop("zeros", None)

        if layer in specs and specs[layer].input_quant == "fp8_static":
            places["input scale"] = f"{layer}.activation_scale"

        for role, key in weight.keys.items():
            if role in places:
                spellings[places[role]] = key, weight.tensors[role].to("meta"), weight.spec.format
            else:
                zeros[key] = weight.tensors[role]

    return Origin(kept, config, specs, spellings, zeros)


def _is_own_class(model: Any, unless_unknown: bool) -> bool:
    classes = model.config.architectures

    return type(model).__name__ in classes if classes else unless_unknown


def _matches(patterns: list[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _refuse(names: set[str], why: str) -> None:
    if names:
        more = f" So are {len(names) - 1} more, up to `{max(names)}`." if len(names) > 1 else ""

        raise ValueError(f"`{min(names)}` {why}.{more}")
