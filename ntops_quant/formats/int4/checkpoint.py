"""INT4 in the checkpoints of compressed-tensors, GPTQ, AWQ and AutoRound."""

import math
import re
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from ntops_quant import checks
from ntops_quant.formats.format import Description, Format, Rules, StoredWeight
from ntops_quant.formats.int4 import layout as layouts
from ntops_quant.formats.int4 import methods, rounding
from ntops_quant.formats.int4.weight import Int4Weight, pack_int4_weight, unpack_int4_weight
from ntops_quant.formats.settings import Settings
from ntops_quant.formats.spec import QuantSpec

LAYOUT = "compressed-tensors"  # That of every `state_dict`.

_GROUPS = (32, 64, 128, 256)
_SEVENS = 0x77777777


class _Source(NamedTuple):
    layout: str
    bits: int
    group: int
    columns: torch.Tensor | None  # Each column's group, if act-order has scattered them.


class Int4(Format):
    weight, default, scheme = Int4Weight, QuantSpec("int4"), ("int", 4)
    suffixes: ClassVar = {"codes": "_packed", "scales": "_scale", "zeros": "_zero_point"}
    methods, stores_shape = methods.NAMES, True

    def parse(self, method: str, settings: Settings) -> Rules:
        return methods.parse(method, settings)

    def recognise(self, stored: StoredWeight, declared: QuantSpec) -> bool:
        codes, key = stored.tensors["codes"], stored.keys["codes"]

        if codes.dtype != torch.int32 or codes.ndim not in (2, 3):
            return False

        layout = declared.layout if key.endswith("qweight") else LAYOUT

        if key.endswith("qweight") and layout == LAYOUT:
            checks.fail(
                "quant_method", f"be 'gptq' or 'awq', to tell how to read `{key}`", "neither"
            )

        auto = layout != LAYOUT  # AutoGPTQ's names, which AutoAWQ shares.
        scales = stored.take("scales", ".scales" if auto else "_scale", required=True)
        needed = auto or declared.zero_points
        zeros = stored.take("zeros", ".qzeros" if auto else "_zero_point", required=needed)
        bits = _check_shapes(stored, layout)
        k, count = stored.shape[-1], scales.shape[-2 if auto else -1]
        group = _group(stored, declared, count)
        source = _Source(layout, bits, group, _scattered(stored, declared, group))
        middle = _SEVENS if layout == "gptq" else layouts.EIGHTS

        # GPTQ's first format stores each zero point less one.
        if layout.startswith("gptq") and bool((zeros == layouts.EIGHTS + _SEVENS - middle).all()):
            raise ValueError(
                f"`checkpoint_format` must be {'gptq_v2' if layout == 'gptq' else 'gptq'!r}: else"
                f" each zero point in `{stored.keys['zeros']}` is one off the symmetric 8."
            )

        # The GEMM takes no short group: 576 columns in 128s become 64s.
        size = group if group == k else math.gcd(group, k, 256)
        points = zeros is not None and not bool((zeros == middle).all())
        stored.source = None if source == (LAYOUT, 4, size, None) else source
        stored.spec = declared.but(
            block=(1, size), layout=LAYOUT, zero_points=points, act_order=source.columns is not None
        )
        stored.obstacle = None if bits == 4 else f"no kernel reads codes of {bits} bits"

        return True

    def read(self, stored: StoredWeight, device: torch.device) -> list[torch.Tensor]:
        roles = list(self.suffixes)[: 2 + stored.spec.zero_points]

        if stored.source is None:
            return [stored.tensors[role].to(device) for role in roles]

        pairs = layouts.read_codes(stored.tensors["codes"].to(device), stored.source.layout)
        starts = torch.arange(0, stored.shape[-1], (stored.spec.block or (1, 1))[1], device=device)
        scales, zeros = (t[..., starts // stored.source.group] for t in _groups(stored, device))
        tensors = layouts.write_codes(pairs, LAYOUT), scales, layouts.write_zeros(zeros, LAYOUT)

        return list(tensors[: len(roles)])

    def decode(self, stored: StoredWeight, device: torch.device) -> torch.Tensor:
        source, words = _source(stored), stored.tensors["codes"].to(device)
        codes = _fields(layouts.read_codes(words, source.layout), source.bits)
        columns = torch.arange(stored.shape[-1]) // source.group
        columns = columns if source.columns is None else source.columns
        scales, zeros = (t.float()[..., columns] for t in _groups(stored, device))

        return (codes - zeros) * scales

    def pack(self, spec: QuantSpec, *tensors: Any) -> Int4Weight:
        return pack_int4_weight(*tensors, layout=spec.layout)

    def unpack(self, spec: QuantSpec, weight: Int4Weight) -> list[torch.Tensor]:
        return [t for t in unpack_int4_weight(weight, layout=spec.layout) if t is not None]

    def obstacle(self, spec: QuantSpec, n: int, k: int) -> str | None:
        group = spec.block[1] if spec.block else -1

        if spec.act_order:
            return "act-order (`desc_act`, or `actorder` by group) has scattered its groups"

        if group not in (*_GROUPS, k, -1):
            return f"no kernel takes groups of {group}"

        return super().obstacle(spec.but(block=(1, 8 if group in (k, -1) else group)), n, k)

    def choose(self, widths: Sequence[int], experts: bool = False, **options: Any) -> QuantSpec:
        """One size of group for the whole model suits vLLM, which fuses layers."""
        group, points = options["group_size"], options["zero_points"]

        if group not in (None, 32, 64, 128, -1) or isinstance(group, float):
            checks.fail("group_size", "be None, 32, 64, 128 or -1", repr(group))

        checks.choice("zero_points", points, (None, True, False))
        group = group or max(32, math.gcd(128, *widths))

        # transformers with compressed-tensors refuses experts that have zero points.
        return QuantSpec("int4", (1, group), zero_points=not experts if points is None else points)

    def quantize(
        self, spec: QuantSpec, weight: torch.Tensor, fused: Sequence[torch.Tensor] = ()
    ) -> list[torch.Tensor]:
        group = checks.group_size("group_size", (spec.block or (1, -1))[1], weight.shape[1])
        codes, scales, zeros = rounding.quantize(weight, group, spec.zero_points)
        words = layouts.write_codes(codes[:, 0::2] | codes[:, 1::2] << 4, LAYOUT)

        return [words, scales, layouts.write_zeros(zeros, LAYOUT)][: 2 + spec.zero_points]

    def describe(
        self, spec: QuantSpec, weights: dict[str, Any], plain: list[str]
    ) -> Description | None:
        sizes = {weight.group_size for weight in weights.values()}
        symmetric = {weight.zeros is None for weight in weights.values()}

        if all(weight.group_size == weight.shape[-1] for weight in weights.values()):
            sizes = sizes if sizes in ({32}, {64}, {128}) else {-1}

        if spec.input_quant or len(sizes) > 1 or len(symmetric) > 1:
            return None

        size, stacked = sizes.pop(), any(len(weight.shape) > 2 for weight in weights.values())
        scheme = {"num_bits": 4, "type": "int", "symmetric": symmetric.pop(), "dynamic": False}
        scheme |= {"strategy": "channel"} if size < 0 else {"strategy": "group", "group_size": size}

        # To vLLM, the head is no `Linear`, and it asks for a layer's experts by their projections.
        targets = ["Linear", *(name for name in weights if "." not in name or "lm_head" in name)]
        ignore = [rf"re:{re.escape(n)}(\..*)?$" if n.endswith(".experts") else n for n in plain]
        config = {
            "quant_method": LAYOUT,
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": targets, "weights": scheme}},
            "ignore": ignore,
        }
        odd = size not in (32, 64, 128, -1) or (stacked and size == -1)

        return Description(config, f"its kernels may take no groups of {size}" if odd else None)


def _source(stored: StoredWeight) -> _Source:
    return stored.source or _Source(LAYOUT, 4, (stored.spec.block or (1, 1))[1], None)


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Open the last axis of integer `words` into fields of `bits`, the lowest first."""
    shifts = torch.arange(0, 8 * words.itemsize, bits, dtype=words.dtype, device=words.device)

    return (words[..., None] >> shifts & 2**bits - 1).flatten(-2).to(torch.uint8)


def _groups(stored: StoredWeight, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scales and the zero points, each `[..., N, groups]`."""
    (layout, bits, *_), words = _source(stored), stored.tensors.get("zeros")
    scales = stored.tensors["scales"].to(device)
    scales = scales if layout == LAYOUT else scales.mT

    if words is None:
        return scales, torch.full_like(scales, 8, dtype=torch.uint8)

    if bits == 4:
        return scales, layouts.read_zeros(words.to(device), layout, stored.shape[-2])

    zeros = _fields(words.to(device), bits)[..., : stored.shape[-2]].mT

    return scales, (zeros + (layout == "gptq")) & 2**bits - 1


def _check_shapes(stored: StoredWeight, layout: str) -> int:
    """Set the weight's shape. Return the bits of a code, which GPTQ may set for each layer."""
    codes, zeros, keys = stored.tensors["codes"], stored.tensors.get("zeros"), stored.keys
    batch, (n, k), bits = codes.shape[:-2], layouts.sizes(codes, layout), 4

    if layout.startswith("gptq"):
        bits = next((b for b in (4, 8, 2) if zeros.shape[-1:] == (-(-n * b // 32),)), 4)  # type: ignore[union-attr]

    why = f" for {bits}-bit codes of {tuple(codes.shape)} in the layout {layout!r}"
    order, scales = 1 if layout == LAYOUT else -1, stored.tensors["scales"]
    checks.tensor(
        keys["scales"], scales, checks.FLOATS, (*batch, *(n, "groups")[::order]), None, why
    )
    stored.shape = *batch, n, k * 4 // bits

    if zeros is not None:
        sizes = -(-n * bits // 32), scales.shape[-2:][::order][1]
        checks.tensor(keys["zeros"], zeros, (torch.int32,), (*batch, *sizes[::order]), None, why)

    shape = stored.take("shape", "_shape")

    # Stacked experts may have one shape, or one each.
    if shape is not None and shape.flatten()[-2:].tolist() != [n, k]:
        checks.fail(keys["shape"], f"be {[n, k]}{why}", shape.tolist())

    return bits


def _group(stored: StoredWeight, declared: QuantSpec, count: int) -> int:
    """The tensors alone cannot show a short last group, so the configuration's size goes first."""
    k = stored.shape[-1]
    sizes = [min(declared.block[1], k)] if declared.block and declared.block[1] > 0 else []
    sizes += [size for size in (k, 16, 32, 64, *range(128, k, 128)) if size * count == k]

    if size := next((size for size in sizes if -(-k // size) == count), None):
        return size

    expected = f"have a scale for each `group_size` of {k} columns"
    checks.fail(stored.keys["scales"], expected, f"{count} a row")


def _scattered(stored: StoredWeight, declared: QuantSpec, group: int) -> torch.Tensor | None:
    k = stored.shape[-1]
    columns = stored.take("g_idx", "_g_idx", ".g_idx", required=declared.act_order and group < k)

    if columns is None:
        return None

    checks.tensor(stored.keys["g_idx"], columns, checks.INDICES, (k,))

    # compressed-tensors fills an index that it does not use with -1.
    in_order = (columns == torch.arange(k) // group).all() or (columns == -1).all()

    return None if in_order else columns.long()
