"""Tiles of the GEMMs that decode 4-bit weights."""

from typing import Any, NamedTuple

from ntops_quant.runtime import Loop, Target
from ntops_quant.tuning import stored
from ntops_quant.tuning.sizes import cdiv, even_splits


class PackedTiles(NamedTuple):
    heights: tuple[int, ...]  # An expert's last tile takes the lowest that holds its rows.
    block_n: int
    block_k: int
    warps: int
    stages: int
    overlap: bool = True  # Whether a step's products run while its later weights are decoded.
    splits: int = 1
    ahead: bool = False
    band: int = 1

    def settings(self) -> dict[str, Any]:
        """Return what `runtime.kernel` takes for the pair and for the back end."""
        settings = self._asdict()

        # The weights are the tensor core's left operand, so that they stay in registers.
        schedule = Loop(swap=True, **{name: settings.pop(name) for name in Loop._fields[1:]})

        return settings | {"most": self.heights[0], "schedule": schedule}


def mxfp4_grouped_gemm(
    rows: int, experts: int, n: int, k: int, role: str, narrow: bool, target: Target
) -> PackedTiles:
    """The tile's height follows the mean number of rows for an expert.

    Weights that are not `narrow` are decoded to fp32.
    """
    per_expert = rows / experts

    if not narrow:
        return PackedTiles((16 if per_expert <= 12 else 64,), 64, 64, warps=4, stages=2)

    if not target.fp8_dot:
        tuned = stored.winner(PackedTiles, target, rows, experts, n, k)

        return tuned or _portable(per_expert, target)

    if per_expert <= 6:
        # The sum of the routes also adds up splits, which keep every SM loading for few routes.
        split = role == "down" and k > 1024 and rows * cdiv(n, 64) < 2 * target.processors

        return PackedTiles((16,), 64, 128, warps=4, stages=4, overlap=False, splits=1 + split)

    if per_expert <= 20:
        return PackedTiles((32,), 128, 64, warps=4, stages=5, overlap=False)

    if per_expert <= 40:
        return PackedTiles((48, 32, 16), 128, 64, warps=4, stages=4, overlap=False)

    if per_expert <= 80:
        return PackedTiles((80, 64, 32), 128, 64, warps=4, stages=4, overlap=False)

    # With the activation, the assembler serialises a kernel that has both 144 and 128.
    if role == "gate_up":
        heights = (144, 64, 32) if 112 < per_expert <= 144 else (128, 64, 32, 16)

        return PackedTiles(heights, 128, 64, warps=4, stages=4)

    return PackedTiles((144, 128, 64, 32), 128, 64, warps=4, stages=4)


def packed_linear(m: int, n: int, k: int, invariant: bool, target: Target) -> PackedTiles:
    """A dense GEMM has few tiles, so K is split until they fill the GPU."""
    if not target.fp8_dot:
        tiles = _portable(m, target)
    elif m <= 32:
        tiles = PackedTiles((16 if m <= 16 else 32,), 64, 128, warps=4, stages=4, overlap=False)
    else:
        tiles = PackedTiles((64,) if m <= 64 else (128, 64), 128, 64, warps=4, stages=4, band=8)

    programs = cdiv(m, tiles.heights[0]) * cdiv(n, tiles.block_n)
    wanted = 1 if invariant else (4 if m <= 32 else 2) * target.processors // programs

    return tiles._replace(splits=even_splits(wanted, cdiv(k, tiles.block_k)))


def _portable(per_expert: float, target: Target) -> PackedTiles:
    """Each thread decodes one row of weights."""
    heights = (
        (16,)
        if per_expert <= 8
        else (32,)
        if per_expert <= 24
        else (64,)
        if per_expert <= 56
        else (144, 128, 32)
    )

    return PackedTiles(heights, 128, 64, 128 // target.warp_size, 3, ahead=True)
