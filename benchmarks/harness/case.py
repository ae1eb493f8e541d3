"""What a benchmark case provides."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

Inputs = dict[str, Any]
Tensors = tuple[torch.Tensor, ...]

_T = TypeVar("_T")
_CACHES: list[Any] = []


def cached(size: int) -> Callable[[Callable[..., _T]], Callable[..., _T]]:
    """An `lru_cache` for what input sets or cases share. `forget` empties it."""

    def decorate(function: Callable[..., _T]) -> Callable[..., _T]:
        _CACHES.append(functools.lru_cache(size)(function))

        return _CACHES[-1]

    return decorate


def forget() -> None:
    for cache in _CACHES:
        cache.cache_clear()


def as_tuple(result: Any) -> Tensors:
    return result if isinstance(result, tuple) else (result,)


class Run(NamedTuple):
    """One implementation, ready to run on one set of inputs."""

    call: Callable[[], Any]  # All of this is timed.
    read: Callable[[Any], Tensors] = as_tuple  # Brings its result to the form of `Case.expected`.


class Rival(NamedTuple):
    """Rivals named `NAME/VARIANT` are all timed, and the fastest is reported as `NAME`.

    A `slow_start` build is made once for each whole name.
    """

    calls: str  # Its functions, for the report.
    prepare: Callable[[Inputs], Run]
    needs: tuple[str, ...] = ("vllm",)  # Top-level modules.
    slow_start: bool = False  # Its first call makes a long build, which then serves every case.


class Protocol(NamedTuple):
    """How eager calls are timed: some to warm up, and then rounds of so many calls."""

    warm_up: int
    calls: int
    rounds: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case(abc.ABC):
    op: ClassVar[str]
    axes: ClassVar[str]  # What the numbers in a case's name mean.
    arithmetic: ClassVar[str | None] = None  # The matrix ceiling that applies: "bf16" or "fp8".
    suite: ClassVar[str] = ""  # Its folder under `results/`, which also decides the method.
    protocol: ClassVar[Protocol] = Protocol(50, 500, 9)  # Where that method is the eager one.

    # Rivals that cannot be run here at all, each with the setting in which vLLM picks it.
    untimed: ClassVar[tuple[tuple[str, str], ...]] = ()

    # Each of our values is within `rtol` of its own size plus `atol` of the result's RMS.
    rtol: ClassVar[float] = 2**-7
    atol: ClassVar[float] = 2**-12
    l2: ClassVar[float] = math.inf  # A bound on the relative error in norm, where `atol` is wide.

    # Rivals round in their own ways, so they are held only to this relative error in norm.
    rival_error: ClassVar[float] = 0.04

    headline: bool = True  # The others show that the tile rules hold between and beyond these.

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def inputs(self, index: int, device: torch.device) -> Inputs:
        """Make the `index`th input set, drawing from Torch's seeded generator."""

    @abc.abstractmethod
    def traffic(self, inputs: Inputs) -> int:
        """Count the bytes that any implementation must read and write."""

    @abc.abstractmethod
    def expected(self, inputs: Inputs) -> Tensors: ...

    @abc.abstractmethod
    def ours(self, inputs: Inputs) -> Run: ...

    @abc.abstractmethod
    def rivals(self) -> dict[str, Rival]: ...

    @property
    def flops(self) -> int:
        return 0

    @property
    def rule(self) -> str:
        """The function of `ntops_quant.tuning` that picks this case's tiles."""
        return self.op


def own_generator(seed: int, device: torch.device) -> torch.Generator | None:
    """Cached weights draw from this, so that the other inputs do not depend on the cache."""
    return None if device.type == "meta" else torch.Generator(device).manual_seed(seed)


def randn(*shape: int, device: torch.device) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)
