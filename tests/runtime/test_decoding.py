"""The Hopper back end's pipeline for decoded weights: on a GPU, or else in the emulator."""

import pytest
import torch

import ntops_quant as nq
from ntops_quant import runtime, tuning
from ntops_quant.reference import weights
from ntops_quant.runtime import fallbacks
from ntops_quant.runtime.target import HOPPER
from ntops_quant.tuning import PackedTiles
from tests import gluon
from tests.operators.test_generic import ACTIVATIONS, assert_near, both, routes, weight
from tests.support import (
    BF16,
    DEVICE,
    F16,
    assert_close,
    assert_same_bits,
    padded,
    randn,
    random_bytes,
)

ON_GPU = DEVICE.type == "cuda"


def piped(heights, block_n, block_k, groups, **options):
    options = {"band": 2, "listed": True, "resident": 1} | options

    return PackedTiles(heights, block_n, block_k, 4 * groups, 3, **options)


TILES = piped((128, 32), 256, 64, 2)

pytestmark = [
    pytest.mark.skipif(not HOPPER.tma, reason="needs a Triton for the Hopper back end"),
    pytest.mark.skipif(
        ON_GPU and not runtime.target_of(randn(1).device).ptx, reason="needs Hopper"
    ),
]


@pytest.fixture
def tiles(monkeypatch):
    """Give every 4-bit GEMM the pipeline, and fail if the back end declines one."""
    chosen = [TILES]
    monkeypatch.setattr(tuning, "mxfp4_grouped_gemm", lambda *_: chosen[0])
    monkeypatch.setattr(tuning, "packed_linear", lambda *_: chosen[0])
    monkeypatch.setattr(tuning, "packed_fp8", lambda *_: chosen[0])
    monkeypatch.setattr(fallbacks, "report_fallback", pytest.fail)

    if not ON_GPU:
        gluon.emulate(monkeypatch)

    return chosen


@pytest.mark.parametrize(("kind", "dtype"), [("mxfp4", BF16), ("int4", F16), ("nvfp4", BF16)])
def test_linear(kind, dtype, tiles):
    m, n, k = (5000, 2856, 1120) if ON_GPU else (140, 296, 96)
    x, matrix, bias = padded(randn(m, k, dtype=dtype)), weight(kind, n, k), randn(n)
    got, want = both("linear", x, matrix, bias=bias)

    assert_close(got, want, dtype, 2**-9)

    tiles[0] = tiles[0]._replace(resident=None)
    runtime.forget_plans()

    assert_same_bits(got, nq.linear(x, matrix[0], bias=bias))


def test_grouped_gemm(tiles):
    counts, n, k = ((2000, 0, 3, 1300), 2856, 1120) if ON_GPU else ((130, 0, 3), 136, 128)
    x, offs = randn(sum(counts), k), torch.tensor(counts, device=DEVICE).cumsum(0)
    matrix, bias = weight("mxfp4", len(counts), n, k), randn(len(counts), n)

    assert_close(*both("grouped_gemm", x, matrix, offs, bias=bias), BF16, 2**-9)


@pytest.mark.parametrize(
    ("kind", "activation"), [("mxfp4", "swigluoai"), ("int4", "silu"), ("nvfp4", "relu2")]
)
def test_moe(kind, activation, tiles):
    tokens, hidden, inner = (3000, 1120, 1056) if ON_GPU else (20, 128, 96)
    n = inner if activation == "relu2" else 2 * inner
    layer = *routes(tokens, hidden), weight(kind, 3, n, hidden), weight(kind, 3, hidden, inner)
    options = {"gate_up_bias": randn(3, n), "down_bias": randn(3, hidden) / 8}
    options |= {"activation": activation, "weights_on_input": kind == "nvfp4"}
    got, want = both("moe", *layer, **options, **ACTIVATIONS[activation])

    assert_near(got, want, None)

    # `batch_invariant` relies on this.
    tiles[0] = tiles[0]._replace(resident=None)
    runtime.forget_plans()

    assert_same_bits(got, next(both("moe", *layer, **options, **ACTIVATIONS[activation])))


def test_low_tiles_with_long_steps(tiles):
    counts, n, k = ((24, 0, 17, 3, 41) * 8, 2048, 2304) if ON_GPU else ((24, 3, 41), 128, 512)
    x, offs = randn(sum(counts), k), torch.tensor(counts, device=DEVICE).cumsum(0)
    tiles[0] = piped((24, 16), 128, 256, 2, resident=2, evict_first=True)

    assert_close(*both("grouped_gemm", x, weight("mxfp4", len(counts), n, k), offs), BF16, 2**-9)


@pytest.mark.parametrize(
    ("kind", "cast", "k", "chosen"),
    [
        ("int4", None, 256, piped((192, 160), 128, 64, 2, even=True)),
        ("mxfp4", None, 256, piped((64, 16), 128, 64, 2)),
        ("nvfp4", None, 448, piped((144, 32), 256, 64, 2)),
        ("mxfp4", "fp8_per_group", 256, piped((144, 32), 128, 128, 2)),
    ],
    ids=["rows kept once", "rows kept several times", "too long to keep", "scales kept"],
)
def test_a_run_of_tiles_gives_the_bits_of_single_ones(kind, cast, k, chosen, tiles, monkeypatch):
    """Each program takes several runs, and the last tile of a row is not whole."""
    counts, run, across = ((190, 0, 3, 161, 400) * 20, 8, 16) if ON_GPU else ((161, 0, 3, 9), 4, 4)
    x, offs = randn(sum(counts), k), torch.tensor(counts, device=DEVICE).cumsum(0)
    n = across * chosen.block_n - 16
    matrix, options = weight(kind, len(counts), n, k), {"bias": randn(len(counts), n)}
    monkeypatch.setattr(tuning, "decodes_to_fp8", lambda *_: True)
    results = []

    for tiles[0] in (chosen, chosen._replace(run=run)):
        runtime.forget_plans()
        results += [nq.grouped_gemm(x, matrix[0], offs, input_quant=cast, **options)]

    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("kind", "cast", "chosen"),
    [
        ("mxfp4", "fp8_per_group", piped((96, 16), 256, 128, 2, part=32)),
        ("mxfp4", "fp8_per_group", piped((208, 192, 32), 128, 128, 2, even=True, part=64)),
        ("int4 128", "fp8_per_token", piped((144, 32), 128, 128, 2)),
        ("int4 zeros", "fp8_per_group", piped((16, 8), 64, 128, 1)),
    ],
)
def test_fp8_inputs(kind, cast, chosen, tiles, monkeypatch):
    tokens, hidden, inner = (700, 1152, 640) if ON_GPU else (20, 256, 128)
    layer = (
        *routes(tokens, hidden),
        weight(kind, 3, 2 * inner, hidden),
        weight(kind, 3, hidden, inner),
    )
    tiles[0] = chosen
    monkeypatch.setattr(tuning, "decodes_to_fp8", lambda *_: True)
    got, want = both("moe", *layer, input_quant=cast, activation="silu")

    assert_near(got, want, cast)


@pytest.mark.parametrize("resident", [1, None], ids=["Hopper", "Triton"])
@pytest.mark.parametrize("kind", ["mxfp4", "mxfp4 far", "int4"])
def test_an_fp8_product_takes_every_weight_exactly(kind, resident, tiles, monkeypatch):
    """Each row of the input picks one column, and MXFP4's scales reach the limit of e5m2."""
    monkeypatch.setattr(tuning, "decodes_to_fp8", lambda *_: True)
    tiles[0], x = (
        piped((128,), 64, 128, 1, resident=resident),
        448 * torch.eye(128).to(DEVICE, BF16),
    )
    codes = random_bytes(64, 64)

    if kind == "int4":
        zeros = random_bytes(8, 4).view(torch.int32)
        stored = weights.Int4(codes.view(torch.int32), 2.0 ** randn(64, 1).round(), zeros)
        packed = nq.pack_int4_weight(*stored, layout="compressed-tensors")
    else:
        scales = random_bytes(64, 4, low=106, high=131)
        scales[:, 0], scales[0, 1] = 130, 106 if kind == "mxfp4" else 100
        packed = nq.pack_mxfp4_weight(*(stored := weights.Mxfp4(codes, scales)))

    in_fp8 = packed.operand(x, runtime.target_of(x.device), True).decoder.fp8
    got, want = both("linear", x, (packed, stored), input_quant="fp8_per_token")

    assert in_fp8 == (kind != "mxfp4 far")
    assert torch.equal(got, want)
