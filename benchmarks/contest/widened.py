"""T2's baseline: the structure of vLLM's block-FP8 Triton kernel, with operands widened to fp16.

Each case times every tile below for its row count, and the fastest counts.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from benchmarks.harness.case import Inputs, Rival, Run


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# vLLM's default, and further candidates by the most rows that they serve.
_DEFAULT = 64, 128, 4, 2
_TILES = {
    16: [(16, 16, 2, 4), (16, 32, 4, 2), (16, 32, 4, 5), (16, 64, 4, 4), (64, 32, 4, 4)],
    128: [(16, 64, 4, 4), (32, 32, 4, 4), (32, 64, 4, 4), (64, 32, 4, 4), (64, 64, 4, 4)],
    2**31: [(64, 64, 4, 2), (64, 128, 4, 3), (128, 64, 4, 3), (128, 128, 8, 3), (256, 64, 8, 3)],
}


def rivals(m: int) -> dict[str, Rival]:
    candidates = _DEFAULT, *next(tiles for most, tiles in _TILES.items() if m <= most)
    names = {"{}x{}x128, {} warps, {} stages".format(*tiles): Tiles(*tiles) for tiles in candidates}

    return {
        f"widened/{name}": Rival(f"Triton, {name}", functools.partial(_prepare, tiles), ())
        for name, tiles in names.items()
    }


def _prepare(tiles: Tiles, inputs: Inputs) -> Run:
    a, b, scale_a, scale_b = inputs.values()
    (m, k), n, e5m2 = a.shape, len(b), a.dtype == torch.float8_e5m2
    native = a.is_cuda and not torch.version.hip and torch.cuda.get_device_capability() >= (8, 9)
    a, b = (a, b) if native else (a.view(torch.uint8), b.view(torch.uint8))
    scale_a = scale_a.contiguous()
    grid = (triton.cdiv(m, tiles.rows) * triton.cdiv(n, tiles.columns),)
    constants = n, k, tiles.rows, tiles.columns, native, e5m2
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}

    def call() -> torch.Tensor:
        y = a.new_empty((m, n), dtype=torch.bfloat16)
        _kernel[grid](a, b, scale_a, scale_b, y, m, *constants, **options)

        return y

    return Run(call)


@triton.jit
def _widen(codes, NATIVE: tl.constexpr, E5M2: tl.constexpr):  # type: ignore[no-untyped-def]
    """Where Triton has no FP8 types, the bits are moved into fp16's fields."""
    if NATIVE:
        values = codes.to(tl.float16)
    elif E5M2:
        values = (codes.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    else:
        bits = codes.to(tl.uint16)
        bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        values = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(tl.float16)

    return values


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    a,
    b,
    scale_a,
    scale_b,
    y,
    m,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NATIVE: tl.constexpr,
    E5M2: tl.constexpr,
):
    # Programs go through groups of eight row tiles, so that neighbours find their operands in L2.
    in_group = 8 * ((N + COLUMNS - 1) // COLUMNS)
    first, place = tl.program_id(0) // in_group * 8, tl.program_id(0) % in_group
    height = tl.minimum((m + ROWS - 1) // ROWS - first, 8)
    rows = (first + place % height) * ROWS + tl.arange(0, ROWS)
    columns = place // height * COLUMNS + tl.arange(0, COLUMNS)

    a += (rows % m)[:, None] * K + tl.arange(0, 128)[None, :]
    b += (columns % N)[None, :] * K + tl.arange(0, 128)[:, None]
    scale_a += rows % m * (K // 128)
    scale_b += place // height * COLUMNS // 128 * (K // 128)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)

    for step in range(K // 128):
        left = _widen(tl.load(a + step * 128), NATIVE, E5M2)
        right = _widen(tl.load(b + step * 128), NATIVE, E5M2)
        total += tl.dot(left, right) * (tl.load(scale_a + step) * tl.load(scale_b + step))[:, None]

    inside = (rows[:, None] < m) & (columns[None, :] < N)
    tl.store(y + rows[:, None] * N + columns[None, :], total.to(tl.bfloat16), inside)
