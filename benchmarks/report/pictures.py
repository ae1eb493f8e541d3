"""Draws what one program owns in each kernel. The grids are schematic, and the tile sizes real."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from ntops_quant import tuning
from ntops_quant.runtime.target import HOPPER

_READ, _WRITTEN, _OTHERS = "#9ecae1", "#e6550d", "#f0f0f0"


class Panel(NamedTuple):
    title: str
    rows: list[str]  # A label for each row of tiles.
    columns: int
    across: str
    owned: tuple[Iterable[int], Iterable[int]]  # The program's rows and columns.
    colour: str = _READ


def draw(folder: Path) -> None:
    for name, (title, panels) in _pictures().items():
        figure = Figure(figsize=(10, 3.3), layout="constrained")
        figure.suptitle(title, fontsize=11)
        widths = [panel.columns + 1 for panel in panels]

        for axes, panel in zip(
            figure.subplots(1, len(panels), width_ratios=widths), panels, strict=True
        ):
            for row in range(len(panel.rows)):
                for column in range(panel.columns):
                    owned = row in panel.owned[0] and column in panel.owned[1]
                    colour = panel.colour if owned else _OTHERS
                    axes.add_patch(Rectangle((column, row), 1, 1, fc=colour, ec="white", lw=2))

            axes.set(xlim=(0, panel.columns), ylim=(len(panel.rows), 0), xticks=[])
            axes.set_yticks([row + 0.5 for row in range(len(panel.rows))], panel.rows, fontsize=8)
            axes.set_xlabel(panel.across, fontsize=9)
            axes.set_title(panel.title, fontsize=10)
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)

        key = {"it reads": _READ, "it writes": _WRITTEN, "other programs' tiles": _OTHERS}
        handles = [Patch(color=colour, label=label) for label, colour in key.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(folder / f"program-{name}.png", dpi=100)


def _labels(word: str, size: int, count: int) -> list[str]:
    return [f"{word} {i * size}" + f"-{(i + 1) * size - 1}" * (size > 1) for i in range(count)]


def _pictures() -> dict[str, tuple[str, list[Panel]]]:
    t1 = tuning.mxfp4_grouped_gemm(4096, 32, 5760, 2880, "plain", True, HOPPER)
    t2 = tuning.fp8_block_gemm(4096, 4096, 7168, 128, 128, True, False, HOPPER)
    t3, t4 = tuning.rms_norm_gated(128), tuning.mla_rope_cache(128)
    cast, every = tuning.cast(4096 * 7168, 128, True), range(8)
    experts = ["expert 0", "expert 1", "expert 1, rest", "expert 2", "expert 3"]
    bands, rows = _labels("rows", t2.block_m, 4), _labels("rows", t3.block_rows, 5)
    heads, groups = _labels("heads", t4.block_heads, 4), _labels("groups", cast.block, 5)
    tokens = _labels("token", 1, 4)

    return {
        "t1": (
            f"One program of T1 at 1024 tokens: up to {t1.heights[0]} rows of one expert",
            [
                Panel(
                    "x, sorted by expert", experts, 5, f"K, in steps of {t1.block_k}", ([1], every)
                ),
                Panel(
                    "expert 1's codes and scales", _labels("N", t1.block_n, 4), 5, "K", ([2], every)
                ),
                Panel("y", experts, 4, f"N, in tiles of {t1.block_n}", ([1], [2]), _WRITTEN),
            ],
        ),
        "t2": (
            f"One tile of T2 at 4096 rows: {t2.block_m} x {t2.block_n} results",
            [
                Panel("a, and its scales", bands, 5, "K, in steps of 128", ([2], every)),
                Panel("b, and its scales", _labels("N", t2.block_n, 4), 5, "K", ([1], every)),
                Panel("y", bands, 4, f"N, in tiles of {t2.block_n}", ([2], [1]), _WRITTEN),
            ],
        ),
        "t3": (
            f"One program of T3: one group, here of 128, of {t3.block_rows} rows",
            [
                Panel("x, z and the residual", rows, 4, "groups of a row", ([1], [2])),
                Panel("weight and bias", [""], 4, "groups of a row", ([0], [2])),
                Panel("y and the new residual", rows, 4, "groups of a row", ([1], [2]), _WRITTEN),
            ],
        ),
        "t4": (
            "The first program of a token in T4; the token's others own heads alone",
            [
                Panel("q_pe, in place", heads, 4, "tokens", ([0], [1]), _WRITTEN),
                Panel("k_pe, in place", tokens, 2, "64 values", ([1], every), _WRITTEN),
                Panel("kv_c", tokens, 3, "512 values", ([1], every)),
                Panel("the table", _labels("position", 1, 5), 2, "cos, sin", ([3], every)),
                Panel("the cache", _labels("page", 1, 4), 5, "slots", ([2], [3]), _WRITTEN),
            ],
        ),
        "casts": (
            f"One program of the per-group cast: {cast.block} whole groups, whatever their rows",
            [
                Panel("x, as a list of groups", groups, 4, "128 values", ([2], every)),
                Panel("codes", groups, 4, "128 bytes", ([2], every), _WRITTEN),
                Panel("scales", groups, 1, "one each", ([2], every), _WRITTEN),
            ],
        ),
    }
