"""Each kind of pipeline for decoded weights is free of races, and keeps its speed."""

import re
from unittest import mock

import pytest
import torch

import ntops_quant as nq
from ntops_quant.runtime.compiler import offline
from ntops_quant.runtime.compiler.hopper import assembler
from ntops_quant.runtime.target import HOPPER
from tests import ordering
from tests.machine_code import count, meta, mixes_rows, overwritten_operands, product_loops
from tests.runtime.test_compile import int4_weight, nvfp4_weight
from tests.support import F32

pytestmark = [
    pytest.mark.skipif(not HOPPER.tma, reason="needs a Triton for the Hopper back end"),
    pytest.mark.cpu,
    pytest.mark.every_triton,
]


def mxfp4(*shape):
    *rows, k = shape

    return nq.pack_mxfp4_weight(*(meta(*rows, k // size, dtype=torch.uint8) for size in (2, 32)))


def dense(weight, m, n):
    nq.linear(meta(m, 2048), weight(n, 2048))


def layer(weight, tokens, experts=32, hidden=2048, inner=1024, top=4, **options):
    routes = meta(tokens, top).int(), meta(tokens, top, dtype=F32)
    matrices = weight(experts, 2 * inner, hidden), weight(experts, hidden, inner)
    nq.moe(meta(tokens, hidden), *routes, *matrices, **options)


# A call, and which of its GEMMs to compile.
KINDS = {
    "dense, few rows": (lambda: dense(int4_weight, 1, 28672), 0),
    "dense, tall": (lambda: dense(nvfp4_weight, 8192, 4096), 0),
    "gathered, few rows": (lambda: layer(mxfp4, 16), 0),
    "gathered, wide": (lambda: layer(mxfp4, 8192, activation="swigluoai", limit=7.0), 0),
    "scattered, short": (lambda: layer(int4_weight, 16), 1),
    "scattered, in runs": (lambda: layer(int4_weight, 8192, 384, 7168, 256, 8), 1),
    "FP8 by group": (lambda: layer(mxfp4, 8192, input_quant="fp8_per_group"), 0),
    "FP8 by token": (lambda: layer(int4_weight, 8192, input_quant="fp8_per_token"), 1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_has_no_race_and_keeps_its_speed(kind, monkeypatch):
    monkeypatch.delenv("NTOPS_QUANT_PORTABLE", raising=False)
    call, nth = KINDS[kind]

    with offline.compiling() as kernels:
        with mock.patch.object(offline, "compile_if_asked") as asked:
            call()

        gemms = [x.args for x in asked.call_args_list if x.args[0].__name__.endswith("_gemm")]

        with assembler.assembling():
            offline.compile_if_asked(*gemms[nth])

    (kernel,) = kernels
    ptx, code = assembler.rewritten(kernel.asm["ptx"]), offline.machine_code(kernel)

    assert not ordering.hazards(ptx, decodes=True)
    assert not overwritten_operands(code) and not mixes_rows(kernel)

    assert kernel.metadata.shared <= HOPPER.shared_bytes
    assert not re.search(ordering.RELEASE_FOR_ALL, ptx)

    # Short of registers, the assembler would wait for each of a step's instructions.
    assert 3 * count(code, "WARPGROUP.DEPBAR") <= count(code, "GMMA")
    assert (loops := product_loops(code))

    # A run's loop has all of a tile's steps, and so its epilogue's barriers too.
    slow = "STL|LDL" if "in runs" in kind else r"\bBAR\.|STL|LDL"
    assert not any(count(loop, slow) for loop in loops)
