"""Each kind of pipeline is free of races after our edits to its PTX, and keeps its speed."""

import functools
import itertools
import re
from unittest import mock

import pytest

import ntops_quant
from ntops_quant import tuning
from ntops_quant.runtime.compiler import offline
from ntops_quant.runtime.compiler.hopper import assembler
from ntops_quant.runtime.target import HOPPER
from tests import ordering
from tests.machine_code import count, meta, overwritten_operands, product_loops
from tests.support import E4M3, F32

pytestmark = [
    pytest.mark.skipif(not HOPPER.tma, reason="needs a Triton for the Hopper back end"),
    pytest.mark.cpu,
    pytest.mark.every_triton,
]

ROWS = (8192, 4096, 2048, 1024, 512, 192, 128, 64, 16, 1)
MATRICES = ((2176, 7168), (32768, 512), (7168, 256), (4096, 128))
LAYERS = ((128, 2048, 768), (256, 7168, 256), (128, 2048, 128), (128, 256, 128), (8, 4096, 7168))


def weights(*shape):
    return meta(*shape, dtype=E4M3), meta(
        *shape[:-2], -(-shape[-2] // 128), shape[-1] // 128, dtype=F32
    )


def dense(m, n, k, by_column=True):
    scale_a = (
        meta(k // 128, m + -m % 4, dtype=F32).T[:m] if by_column else meta(m, k // 128, dtype=F32)
    )
    b, scale_b = weights(n, k)
    ntops_quant.fp8_block_gemm(meta(m, k, dtype=E4M3), b, scale_a, scale_b)


def grouped(tokens, experts, hidden, inner):
    (b, scale_b), rows = weights(experts, 2 * inner, hidden), 8 * tokens
    a, scale_a = meta(rows, hidden, dtype=E4M3), meta(rows, hidden // 128, dtype=F32)
    ntops_quant.fp8_grouped_gemm(a, b, scale_a, scale_b, meta(experts).int())


def layer(tokens, experts, hidden, inner):
    both = zip(weights(experts, 2 * inner, hidden), weights(experts, hidden, inner), strict=True)
    routes = meta(tokens, 8).int(), meta(tokens, 8, dtype=F32)
    ntops_quant.fp8_moe(meta(tokens, hidden), *routes, *itertools.chain(*both))


def kinds():
    """Return a kernel's name and a call for each structure of code that the tile rules lead to."""
    found = {
        "dense, copied scales": ("fp8_block_gemm", dense, 4096, 2176, 7168, False),
        "gate_up, split": ("fp8_grouped_gemm", layer, 1, 256, 7168, 256),
        "dense, unaligned result": ("fp8_block_gemm", dense, 128, 7170, 512),
    }

    def note(role, tiles, k, *call):
        if tiles.groups:
            kind = f"{role}, {tiles.block_m} rows in {tiles.groups}"
            kind += ", one stage" * (k == 128 * tiles.steps * tiles.splits)
            kind += ", in runs" * (tiles.run > 1)
            kind += ", whole tiles" * tiles.whole_tiles
            kind += ", no cast" * (role == "gate_up" and tiles.block_n < 128)
            found.setdefault(kind, call)

    for (n, k), m in itertools.product(MATRICES, ROWS):
        tiles = tuning.fp8_block_gemm(m, n, k, 128, 128, True, False, HOPPER)
        note("dense", tiles, k, "fp8_block_gemm", dense, m, n, k)

    for sizes, tokens in itertools.product(LAYERS, ROWS[:-1]):
        experts, hidden, inner = sizes

        for role, n, k, *call in (
            ("gate_up", inner, hidden, "fp8_gated_gemm", layer),
            ("down", hidden, inner, "fp8_grouped_gemm", layer),
            ("plain", 2 * inner, hidden, "fp8_grouped_gemm", grouped),
        ):
            tiles = tuning.fp8_experts(8 * tokens, experts, n, k, role, True, HOPPER)
            note(role, tiles, k, *call, tokens, *sizes)

    return found


KINDS = kinds()


@pytest.fixture(autouse=True)
def hoppers_own_path(monkeypatch):
    monkeypatch.delenv("NTOPS_QUANT_PORTABLE", raising=False)


@functools.cache
def pipeline(kind):
    """Compile that kernel of the call alone."""
    (name, call, *sizes), compile_if_asked = KINDS[kind], offline.compile_if_asked

    def only(function, *rest):
        if function.__name__ == name:
            compile_if_asked(function, *rest)

    with mock.patch.object(offline, "compile_if_asked", only), offline.compiling() as kernels:
        call(*sizes)

    return kernels[0], assembler.rewritten(kernels[0].asm["ptx"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_has_no_race(kind):
    _, ptx = pipeline(kind)

    for used in ("WAIT", "RELEASE", "PRODUCT", "BOX_LOAD", "EXPECT", "INIT"):
        assert re.search(
            getattr(ordering, used), re.sub(r"(?m)^\s+", "", ptx).replace("\t", " "), re.M
        )

    assert not ordering.hazards(ptx)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_keeps_its_speed(kind):
    kernel, ptx = pipeline(kind)
    code = offline.machine_code(kernel)

    assert kernel.metadata.shared <= HOPPER.shared_bytes and not overwritten_operands(code)
    assert not re.search(ordering.RELEASE_FOR_ALL, ptx)
    assert count(code, "UTMALDG.*desc") == ptx.count(assembler.EVICT_FIRST)

    assert count(code, "STL") <= 16  # The few that there are lie outside the loop over K.

    # Short of registers, the assembler would wait for each of a step's four instructions.
    assert 4 * count(code, "WARPGROUP.DEPBAR") <= count(code, "GMMA")

    if "one stage" not in kind:
        assert (loops := product_loops(code))
        assert not any(count(loop, r"\bBAR\.|STL|LDL") for loop in loops)


@pytest.mark.parametrize(
    ("kind", "dropped", "hazard"),
    [
        ("down, 64 rows in 1, one stage", r"bar\.sync\s+0", "a store overtakes a load"),
        ("down, 64 rows in 1, one stage", r"fence\.proxy", "wgmma reads a copy without a fence"),
        (
            "down, 64 rows in 1, one stage",
            r"wait_group\S* 0",
            "a stage is released under a product",
        ),
        ("dense, copied scales", r"fence\.proxy", "TMA reads a store without a fence"),
        ("dense, copied scales", r"bulk\.wait_group", "TMA may still be reading"),
        ("dense, copied scales", r"bar\.warp\.sync", "a lane releases for lanes that still read"),
        ("dense, copied scales", r"try_wait", "a stage is filled before it is empty"),
    ],
)
def test_the_proof_fails_without_an_instruction_that_it_needs(kind, dropped, hazard):
    assert hazard in ordering.hazards(re.sub(f".*{dropped}.*", "", pipeline(kind)[1]))
