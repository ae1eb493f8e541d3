"""What a weight format supplies, so that modules and integrations need not know which it is."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from ntops_quant import checks
from ntops_quant.formats.settings import Settings
from ntops_quant.formats.spec import QuantSpec
from ntops_quant.formats.weight import PackedWeight

# Specs by a layer's name, or by "re:" and a pattern. The first that matches holds.
Rules = dict[str, QuantSpec]

# What follows a weight's name in the key of its scales or, after a dot, the layer's name.
SCALES = "_scale_inv", "_scale", "_scales", ".scales", ".scale", ".scale_weight", ".qscale_weight"


class StoredWeight:
    """One weight of a checkpoint, whose `tensors` and their `keys` are by role, such as "codes".

    Args:
        names: The keys that the weight might have if it were plain, the model's own last.
    """

    shape: tuple[int, ...]
    spec: QuantSpec  # Of the tensors that `Format.read` returns.
    source: Any = None  # How the checkpoint's differ from those, beyond names, shapes and dtypes.
    obstacle: str | None = None  # Why it can only be decoded.

    def __init__(self, key: str, names: Sequence[str], checkpoint: Mapping[str, Any]) -> None:
        self.name, self._names, self._checkpoint = names[-1], names, checkpoint
        self.keys, self.tensors = {"codes": key}, {"codes": checkpoint[key]}

    def take(self, role: str, *ends: str, required: bool = False) -> Any:
        """Find a tensor by the `ends` that its key may have, and return it or None."""
        keys = [
            (name.removesuffix(".weight") if end[0] == "." else name) + end
            for end in ends
            for name in self._names
        ]
        found = sorted({key for key in keys if key in self._checkpoint})

        if len(found) > 1 or (required and not found):
            expected = f"have one tensor of {role}, such as `{keys[0]}`, since it holds codes"
            checks.fail(self.keys["codes"], expected, found or "none")

        if found:
            self.keys[role], self.tensors[role] = found[0], self._checkpoint[found[0]]

        return self.tensors.get(role)


class Description(NamedTuple):
    """A `quantization_config` that other engines know."""

    config: dict[str, Any]
    warning: str | None = None  # Who may refuse it.


class Format:
    """Each format's folder has one, and `registry` lists it.

    The tensors that these methods pass around are those of a module's `state_dict`, in the order
    of `suffixes`. All but `quantize` also take a first axis of experts.
    """

    weight: ClassVar[type[PackedWeight]]
    default: ClassVar[QuantSpec]  # For tensors of which the configuration says nothing.
    suffixes: ClassVar[dict[str, str]]  # By role, what follows a weight's name in a `state_dict`.
    decodes: ClassVar[bool] = (
        True  # Whether a GEMM decodes it, or multiplies the codes as they are.
    )
    stores_shape: ClassVar[bool] = False  # Whether that also has `<name>_shape`.
    stacks_experts: ClassVar[bool] = False  # Whether others load gpt-oss's stacked experts.

    methods: ClassVar[tuple[str, ...]] = ()  # The values of `quant_method` that `parse` reads.
    algorithms: ClassVar[dict[str, QuantSpec]] = {}  # By ModelOpt's `quant_algo`, in lower case.
    scheme: ClassVar[tuple[Any, ...]] = ()  # compressed-tensors' `type`, `num_bits`, any group.

    def parse(self, method: str, settings: Settings) -> Rules:
        """Read a configuration of one of `methods`, or raise `Foreign`."""
        settings.finish()

        return {"re:": self.default}

    def recognise(self, stored: StoredWeight, declared: QuantSpec) -> bool:
        """If the codes are of this format, check the tensors, and set the `shape` and `spec`."""
        raise NotImplementedError

    def read(self, stored: StoredWeight, device: torch.device) -> list[torch.Tensor]:
        """Return a checkpoint's weight as the tensors for `pack`."""
        raise NotImplementedError

    def restore(self, key: str, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """Undo `read` for the tensor that was `like` under `key`, where there is no `source`."""
        same = tensor.itemsize == like.itemsize == 1

        return (tensor.view(like.dtype) if same else tensor.to(like.dtype)).reshape(like.shape)

    def decode(self, stored: StoredWeight, device: torch.device) -> torch.Tensor:
        """Return a checkpoint's weight in fp32."""
        raise NotImplementedError

    def pack(self, spec: QuantSpec, *tensors: Any) -> Any:
        """Return the `weight` for the tensors of `read` or `quantize`."""
        raise NotImplementedError

    def unpack(self, spec: QuantSpec, weight: Any) -> list[torch.Tensor]:
        return list(weight.state_dict().values())

    def obstacle(self, spec: QuantSpec, n: int, k: int) -> str | None:
        """Say why no kernel takes such weights `[n, k]`."""
        group = spec.block[1] if spec.block else 1

        return f"its width {k} is no multiple of {group}" if k % group else None

    def choose(self, widths: Sequence[int], experts: bool = False, **options: Any) -> QuantSpec:
        """Return the spec for `quantize`, given the layers' widths and `convert`'s options."""
        for name, value in options.items():
            if value is not None:
                checks.fail(name, f"be None for {self.default.format!r}", repr(value))

        return self.default

    def quantize(
        self, spec: QuantSpec, weight: torch.Tensor, fused: Sequence[torch.Tensor] = ()
    ) -> list[torch.Tensor]:
        """Round a finite matrix, with Torch. vLLM runs it as one layer with those in `fused`."""
        raise NotImplementedError

    def describe(
        self, spec: QuantSpec, weights: dict[str, Any], plain: list[str]
    ) -> Description | None:
        """Describe a model with these packed `weights` and `plain` modules, if others can."""
        return None

    def misleads(self, weight: Any) -> bool:
        """Say whether transformers alone would decode this weight wrongly without an error."""
        return False


def spread(scale: torch.Tensor, shape: Sequence[int], block: Sequence[int]) -> torch.Tensor:
    """Repeat a grid of scales, so that it broadcasts to `shape`."""
    for axis, size in zip((-2, -1), block, strict=True):
        if size != -1:
            scale = scale.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])

    return scale
