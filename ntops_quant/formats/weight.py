"""What the packed weights of every format have in common."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from ntops_quant import checks, migrations
from ntops_quant.formats.operands import Encoded, Scaled
from ntops_quant.runtime import Target

_BY_TAG: dict[int, type["PackedWeight"]] = {}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class PackedWeight(torch.nn.Module):
    """Weights `[N, K]` or `[E, N, K]` of any format, as the GEMMs take them.

    As an attribute of a module they move with that module, and keep their dtypes. Their
    `state_dict` has the checkpoint's tensors. Store that: the packed layout may change.
    """

    _TAG: ClassVar[int]  # Exported programs hold it, so it never changes.
    _PACKER: ClassVar[str]
    _BUFFERS: ClassVar[tuple[str, ...]]  # What the kernel reads, with the optional ones last.
    _FIELDS: ClassVar[tuple[str, ...]]  # The other attributes.
    _ENTRIES: ClassVar[tuple[str, ...]]  # The checkpoint's tensors, with the optional ones last.

    shape: tuple[int, ...]
    _numbers: list[int]

    def __init_subclass__(cls) -> None:
        _BY_TAG.setdefault(cls._TAG, cls)

    def __init__(self, tensors: Sequence[torch.Tensor], **fields: Any) -> None:
        super().__init__()
        self._buffers.update(itertools.zip_longest(self._BUFFERS, tensors))
        self._non_persistent_buffers_set.update(self._BUFFERS)

        for name, value in fields.items():
            object.__setattr__(self, name, value)  # A module's own is slow.

        vars(self)["_numbers"] = [*self._as_numbers(), self._TAG]

    @classmethod
    def check(cls, name: str, weight: object, axes: str = "") -> None:
        """Check that an argument is of this class, and has as many `axes`."""
        if not isinstance(weight, cls):
            kinds = (kind for kind in _BY_TAG.values() if issubclass(kind, cls))
            packers = " or ".join(f"`{kind._PACKER}`" for kind in kinds)
            checks.fail(name, f"come from {packers}", type(weight).__name__, TypeError)

        if axes and len(weight.shape) != len(axes):
            checks.fail(name, f"have shape ({', '.join(axes)})", weight.shape)

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    @property
    def dtype(self) -> torch.dtype:
        """That of the checkpoint's codes."""
        return torch.uint8

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.buffers())

    def to(self, device: torch.device | str | int) -> Any:  # type: ignore[override]
        """Return these weights on `device`. Like a tensor's `to`, it leaves this object alone."""
        if isinstance(device, torch.dtype | torch.Tensor):
            checks.fail(
                "device", "be a device, as a quantized `weight` holds codes", device, TypeError
            )

        tensors = [tensor.to(torch.device(device)) for tensor in self.as_tensors()[0]]

        return type(self)(tensors, **{name: getattr(self, name) for name in self._FIELDS})

    def operand(self, x: torch.Tensor, target: Target, fp8: bool) -> Scaled | Encoded:
        """Return what a GEMM reads to multiply `x` by these weights, if possible in `fp8`."""
        raise NotImplementedError

    @property
    def input_group(self) -> int:
        """The columns that share a scale when the inputs are cast by group."""
        return 128

    def check_halves(self, interleaved: bool) -> None:
        """Check that an expert layer can take the gate rows and the up rows apart."""
        if (inner := self.shape[1] // 2) % 16:
            checks.fail("down", "have a multiple of 16 columns", inner)

    def check_reload(self, name: str, numbers: list[int], dtype: torch.dtype) -> None:
        """Check that a kernel chosen for weights with these `numbers` reads this one rightly."""

    def as_tensors(self) -> tuple[list[torch.Tensor], list[int]]:
        """Return what a registered op takes in place of these weights."""
        return [tensor for tensor in self._buffers.values() if tensor is not None], self._numbers

    @classmethod
    def from_tensors(cls, tensors: list[torch.Tensor], numbers: list[int], **fields: Any) -> Any:
        """Undo `as_tensors`. A format with more `fields` than the shape finds them in `numbers`."""
        if cls is PackedWeight:
            return _BY_TAG[numbers[-1]].from_tensors(tensors, numbers)

        shape = tuple(numbers[0 if numbers[0] else 1 : 3])

        return cls([tensor.contiguous() for tensor in tensors], shape=shape, **fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._kind()}, device='{self.device}')"

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.packed_weight(state)
        tensors = [tensor for tensor in state["_buffers"].values() if tensor is not None]
        PackedWeight.__init__(self, tensors, **{name: state[name] for name in self._FIELDS})

    def _as_numbers(self) -> list[int]:
        """Return the `_FIELDS` as integers. A single matrix has 0 experts."""
        return [0, *self.shape][-3:]

    def _kind(self) -> str:
        """Describe all that a load must leave as it is."""
        return str(self.shape)

    def _unpacked(self) -> Sequence[torch.Tensor | None]:
        """Return the `_ENTRIES`, which `_repacked` takes."""
        raise NotImplementedError

    def _repacked(self, *tensors: torch.Tensor) -> "PackedWeight":
        raise NotImplementedError

    def _required(self) -> tuple[str, ...]:
        return self._ENTRIES

    def _take(self, loaded: Any, prefix: str, assign: bool) -> str | None:
        """Take the weights that were `loaded`, or return why not."""
        # Copying in place keeps captured graphs pointing at the weights.
        for name, tensor in loaded.named_buffers():
            self._buffers[name] = tensor if assign else getattr(self, name).detach().copy_(tensor)

        return None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        # `half()` and `to(dtype)` leave integers alone.
        return super()._apply(lambda t: fn(t.view(_INTEGERS[t.itemsize])).view(t.dtype), recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: Any) -> None:
        for name, tensor in zip(self._ENTRIES, self._unpacked(), strict=True):
            if tensor is not None:
                destination[prefix + name] = tensor

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        _, missing, unexpected, errors = rest
        keys = [prefix + name for name in self._ENTRIES]
        unexpected += [key for key in state if key.startswith(prefix) and key not in keys]

        if absent := [key for key in keys[: len(self._required())] if key not in state]:
            return missing.extend(absent)

        assign = metadata.get("assign_to_params_buffers", False)
        device = state[keys[0]].device if assign else self.device
        loaded = self._repacked(*(state[key].to(device) for key in keys if key in state))

        if loaded._kind() != self._kind():
            errors.append(f"`{prefix}*` must hold weights of {self._kind()}; got {loaded._kind()}.")
        elif error := self._take(loaded, prefix, assign):
            errors.append(error)
