"""Reads a `quantization_config` into a `QuantSpec` for each layer.

compressed-tensors and ModelOpt describe many formats, so they are read here. Each format reads the
methods that are its own.
"""

import re
from collections.abc import Mapping
from typing import Any

from ntops_quant import checks, migrations
from ntops_quant.formats.format import Format, Rules
from ntops_quant.formats.registry import FORMATS
from ntops_quant.formats.settings import Foreign, Settings
from ntops_quant.formats.spec import QuantSpec

METHOD = "ntops_quant"  # Our own, for models that no other can describe. It lists the specs.

_CONTAINERS = r"|mixed-precision|(float|naive|mxfp8|(\w+fp4-)?pack)-quantized"
_CALIBRATION = r"observer(_kwargs)?|scale_dtype|zp_dtype|dynamic"


class Declared:
    """Raises `Foreign` for another library's checkpoint, and refuses an unknown key."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        # ModelOpt's own file nests its settings.
        nested = config.get("quantization") or {}
        self.rules = _rules(Settings({**config, "quantization": None, **nested}))
        self._patterns = [(re.compile(k[3:]), s) for k, s in self.rules.items() if k[:3] == "re:"]
        self._first = {spec.format: spec for spec in reversed(self.rules.values())}

    def spec(self, fmt: Format, *names: str) -> QuantSpec:
        """Return what is said of a layer with any of these names, whose tensors are in `fmt`.

        Tools name layers in many ways, so a rule for the format holds if none has the name.
        """
        owners = (owner for name in names for owner in (name, name.partition(".experts.")[0]))
        named = [self.rules.get(owner + end) for owner in owners for end in ("", ".experts")]
        matched = [spec for rule, spec in self._patterns if any(map(rule.match, names))]
        found = (*named, *matched, self._first.get(fmt.default.format), fmt.default)

        return next(spec for spec in found if spec and spec.format == fmt.default.format)


def _rules(settings: Settings) -> Rules:
    method, algorithm = settings.word("quant_method"), settings.word("quant_algo")

    if settings.flag("load_in_4bit") or settings.flag("load_in_8bit"):
        raise Foreign("it is bitsandbytes'")

    if method == METHOD:
        rules = {name: _own(fields) for name, fields in (settings.get("layers") or {}).items()}
        settings.finish()

        return rules | {f"re:(?#{name})": fmt.default for name, fmt in FORMATS.items()}

    if not method and settings.get("bits", "w_bit"):
        checks.fail("quant_method", "be 'gptq' or 'awq' where `bits` is set", "none")

    if method.replace("_", "-") == "compressed-tensors":
        return _compressed_tensors(settings)

    if method.startswith("modelopt") or (algorithm and not method):
        return _modelopt(algorithm, settings)

    for fmt in FORMATS.values():
        if method in fmt.methods:
            return fmt.parse(method, settings)

    raise Foreign(f"`quant_method` is {method!r}")


def _own(fields: dict[str, Any]) -> QuantSpec:
    spec = QuantSpec(**migrations.layer_spec(fields))

    return spec.but(block=spec.block and tuple(spec.block))


def _modelopt(algorithm: str, settings: Settings) -> Rules:
    known = {name: spec for fmt in FORMATS.values() for name, spec in fmt.algorithms.items()}
    recipes = {
        name: Settings(r, name) for name, r in (settings.get("quantized_layers") or {}).items()
    }
    named = {name: recipe.word("quant_algo") for name, recipe in recipes.items()}
    named |= {} if algorithm == "mixed_precision" else {"re:": algorithm}

    for name in named.values():
        checks.choice("quant_algo", name, known)

    # Its `config_groups` say again what the algorithm does.
    for some in (settings, *recipes.values()):
        some.finish("group_size|config_groups")

    return {layer: known[name] for layer, name in named.items()}


def _compressed_tensors(settings: Settings) -> Rules:
    sparsity = Settings(settings.get("sparsity_config") or {}, "sparsity_config").word("format")

    if settings.get("transform_config") or sparsity not in ("", "dense"):
        raise Foreign("it has a `transform_config`, or sparse tensors")

    rules: Rules = {}
    groups = [Settings(g, name) for name, g in (settings.get("config_groups") or {}).items()]

    for part in (settings, *groups):
        if not re.fullmatch(_CONTAINERS, container := part.word("format")):
            raise Foreign(f"its `format` is {container!r}")

    for group in groups:
        targets, weights = group.get("targets") or ["Linear"], group.get("weights")

        if not weights or group.get("output_activations"):
            raise Foreign("it quantizes the outputs of layers, or only their inputs")

        spec = _scheme(Settings(weights, "weights"), group.get("input_activations"))
        group.finish()

        # A class, such as "Linear", stands for every layer that no other target names.
        for target in [targets] if isinstance(targets, str) else targets:
            rules.setdefault(
                f"re:(?#{target})" if re.fullmatch(r"[A-Z]\w*", target) else target, spec
            )

    settings.finish("quantization_status|global_compression_ratio")

    return dict(sorted(rules.items(), key=lambda rule: rule[0].startswith("re:(?#")))


def _scheme(weights: Settings, inputs: Any) -> QuantSpec:
    group, strategy = weights.size("group_size"), weights.word("strategy")
    kind = weights.word("type") or "int", weights.size("num_bits") or 8, group
    fmt = next(
        (f for f in FORMATS.values() if f.scheme and f.scheme == kind[: len(f.scheme)]), None
    )

    if fmt is None:
        raise Foreign(f"its weights are {kind[0]}{kind[1]}")

    whole = {"tensor": (-1, -1), "channel": (1, -1)}.get(strategy)
    spec = QuantSpec(
        fmt.default.format,
        weights.block("block_structure") or whole or ((1, group) if group else None),
        zero_points=not weights.flag("symmetric", True),
        act_order=weights.word("actorder") in ("group", "dynamic", "true"),
        input_quant=_input_quant(Settings(inputs, "input_activations")) if inputs else None,
        pow2_scale=fmt.default.pow2_scale,
    )
    weights.finish(_CALIBRATION)

    return spec


def _input_quant(inputs: Settings) -> str | None:
    kind = inputs.word("type") or "int", inputs.size("num_bits") or 8
    strategy = inputs.choice("strategy", "tensor", "token", "group", "tensor_group", "block")
    grouped = strategy in ("group", "block")
    dynamic = inputs.choice("dynamic", "true", "false", "local")

    if kind not in (("float", 8), ("float", 4)) or not inputs.flag("symmetric", True):
        raise Foreign(f"its inputs are {kind[0]}{kind[1]}")

    inputs.finish(f"{_CALIBRATION}|group_size|block_structure")

    # Hopper has no FP4 product, so such inputs stay in 16 bits, as they do in vLLM.
    if kind[1] == 4:
        return None

    return "fp8_per_group" if grouped else "fp8_per_token" if dynamic == "true" else "fp8_static"
