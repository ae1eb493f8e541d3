"""Reads the INT4 weights of compressed-tensors, GPTQ and AWQ checkpoints."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

import ntops_quant
from ntops_quant import checks
from ntops_quant.formats.int4 import layout as int4_layout
from ntops_quant.integrations.transformers import stored
from ntops_quant.nn.int4 import LAYOUT

_GPTQ = ("", "gptq", "gptq_v2")


@dataclasses.dataclass
class Weight(stored.Weight):
    """Its tensors are the codes, the scales and any zero points, and its block is a group.

    Further `keys` are those of tensors that only describe these.
    """

    layout: str = LAYOUT
    shift: int = 0  # What to add to the zero points, as `layout` reads them.
    g_idx: torch.Tensor | None = None  # Each column's group, if act-order has scattered them.

    @property
    def shape(self) -> tuple[int, ...]:
        return int4_layout.sizes(self.tensors[0], self.layout)

    @property
    def kernel_group(self) -> int | None:
        """The group for the GEMM, which takes no short one: 576 columns in 128s become 64s."""
        size, width = math.gcd(self.block[1], self.shape[1]), self.shape[1]
        size = size if size == width else math.gcd(size, 256)

        return size if width % 8 == 0 and size in (32, 64, 128, 256, width) else None

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """A cast has destroyed the words in `codes`, so these come from the file again."""
        pairs, scales, zeros = self.read([tensor.to(codes.device) for tensor in self.tensors])
        values = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).float()
        columns = torch.arange(self.shape[1]) // self.block[1] if self.g_idx is None else self.g_idx

        return (values - zeros[:, columns]) * scales.float()[:, columns]

    def pack(self, tensors: list[torch.Tensor]) -> ntops_quant.Int4Weight:
        """Pack the loaded `tensors`, without the zero points if all are 8."""
        pairs, scales, zeros = self.read(tensors)
        groups = torch.arange(0, self.shape[1], self.kernel_group or 1) // self.block[1]
        points = None if (zeros == 8).all() else int4_layout.write_zeros(zeros[:, groups], LAYOUT)
        words = int4_layout.write_codes(pairs, LAYOUT)

        return ntops_quant.pack_int4_weight(words, scales[:, groups], points, layout=LAYOUT)

    def read(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return pairs of codes `[N, K/2]`, and scales and zero points `[N, groups]`."""
        scales = tensors[1].T if int4_layout.is_transposed(self.layout) else tensors[1]
        zeros = self.zeros(tensors[2]) if tensors[2:] else torch.full_like(scales, 8).byte()

        return int4_layout.read_codes(tensors[0], self.layout), scales, zeros

    def zeros(self, words: torch.Tensor) -> torch.Tensor:
        return (int4_layout.read_zeros(words, self.layout, self.shape[0]) + self.shift) & 15


def is_declared(config: dict[str, Any]) -> bool:
    """Say whether a GPTQ or AWQ configuration has 4 bits, in a layout that is read here."""
    bits, method = _word(config, "bits", "w_bit") or "4", _word(config, "quant_method")
    forms = {_word(config, key) for key in ("checkpoint_format", "format", "version")} - {""}

    if bits not in ("4", "4.0") or config.get("is_marlin_format"):
        return False

    if method == "awq":
        return forms <= {"gemm"}

    # In GPTQ's configurations, `version` is that of the library.
    return method == "gptq" and _word(config, "checkpoint_format", "format") in _GPTQ


def find(
    tensors: Mapping[str, torch.Tensor], expected: Callable[[str], bool], declared: dict[str, Any]
) -> list[stored.Weight]:
    """Return the INT4 weights for which the plain model has a place."""
    found: list[stored.Weight] = []
    method = _word(declared, "quant_method")

    for key, tensor in tensors.items():
        layer, _, last = key.rpartition(".")

        if last == "qweight" and expected(f"{layer}.weight"):
            if method not in ("gptq", "awq"):
                expect = f"be 'gptq' or 'awq', which tells how to read `{key}`"
                checks.fail("quant_method", expect, repr(declared.get("quant_method")))

            ends = stored.GPTQ_KEYS
            found.append(_weight(f"{layer}.weight", f"{layer}.", ends, method, tensors, declared))
        elif tensor.dtype == torch.int32 and key.endswith("_packed") and expected(key[:-7]):
            ends = tuple(end.removeprefix("weight") for end in stored.COMPRESSED_KEYS)
            found.append(_weight(key[:-7], key[:-7], ends, LAYOUT, tensors, declared))
        elif method == "awq" and last == "scales" and f"{layer}.qweight" not in tensors:
            raise ValueError(f"`{key}` divides an activation for AWQ, which is not supported.")

    return found


def _weight(
    name: str,
    stem: str,
    ends: tuple[str, ...],
    layout: str,
    tensors: Mapping[str, torch.Tensor],
    declared: dict[str, Any],
) -> Weight:
    keys = [stem + end for end in ends]
    codes, scales, zeros, g_idx, shape = [*map(tensors.get, keys), None][:5]
    schemes = [group["weights"] for group in _groups(declared)] or [declared]
    lopsided = layout != LAYOUT or all(scheme.get("symmetric") is False for scheme in schemes)

    if scales is None or (zeros is None and lopsided):
        raise ValueError(
            f"`{keys[0]}` holds INT4 codes, but `{keys[1 + (scales is not None)]}` is missing."
        )

    assert codes is not None
    checks.tensor(keys[0], codes, (torch.int32,), ("rows", "columns"))
    (n, k), order = int4_layout.sizes(codes, layout), -1 if layout != LAYOUT else 1
    why = f" for 4-bit codes of {tuple(codes.shape)} in the layout {layout!r}"
    checks.tensor(keys[1], scales, checks.FLOATS, (n, "groups")[::order], None, why)
    count = scales.shape[::order][1]

    if zeros is not None:
        checks.tensor(keys[2], zeros, (torch.int32,), (-(-n // 8), count)[::order], None, why)

    if shape is not None and shape.tolist() != [n, k]:
        checks.fail(keys[4], f"be {[n, k]}{why}", shape.tolist())

    # The tensors alone cannot show a short last group.
    claimed = [_word(scheme, "group_size", "q_group_size") for scheme in schemes]
    sizes = [int(size) for size in claimed if size.isdigit() and int(size)]
    sizes += [size for size in (k, 16, 32, 64, *range(128, k, 128)) if size * count == k]

    if not (size := next((min(size, k) for size in sizes if -(-k // size) == count), None)):
        checks.fail(keys[1], f"have a scale for each `group_size` of {k} columns", f"{count} a row")

    if g_idx is not None:
        checks.tensor(keys[3], g_idx, checks.INDICES, (k,))

        # compressed-tensors fills an index that it does not use with -1.
        plain = (g_idx == torch.arange(k) // size).all() or (g_idx == -1).all()
        g_idx = None if plain else g_idx.long()
    elif count > 1 and all(map(_reorders, schemes)):
        raise ValueError(f"The configuration has act-order, but `{keys[3]}` is missing.")

    held = [tensor for tensor in (codes, scales, zeros) if tensor is not None]
    v2 = layout == "gptq" and _word(declared, "checkpoint_format", "format") == "gptq_v2"
    present = [key for key in keys if key in tensors]
    weight = Weight("int4", name, present, held, (1, size), layout, 15 * v2, g_idx)

    if layout == "gptq" and (weight.zeros(held[2]) == (7 if v2 else 9)).all():
        raise ValueError(
            f"`checkpoint_format` must be {'gptq' if v2 else 'gptq_v2'!r}: otherwise each zero"
            f" point in `{keys[2]}` is one off the 8 of symmetric weights."
        )

    return weight


def _groups(declared: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (declared.get("config_groups") or {}).values()

    return [group for group in groups if (group.get("weights") or {}).get("num_bits") == 4]


def _reorders(scheme: dict[str, Any]) -> bool:
    scatters = _word(scheme, "desc_act") == "true" and _word(scheme, "static_groups") != "true"

    return scatters or _word(scheme, "actorder") in ("group", "dynamic", "true")


def _word(config: dict[str, Any], *keys: str) -> str:
    """Return the first of these settings that is there, as text in lower case."""
    value = next((config[key] for key in keys if config.get(key) is not None), "")

    return str(getattr(value, "value", value)).strip().lower()
