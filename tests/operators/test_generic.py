"""`linear`, `grouped_gemm` and `moe`: every format takes every option."""

import copy
import io
from unittest import mock

import pytest
import torch

import ntops_quant as nq
from ntops_quant import reference, runtime, tuning
from ntops_quant.formats.mxfp4 import tile
from ntops_quant.layers import splits
from ntops_quant.reference import weights
from ntops_quant.runtime.target import HOPPER
from tests.support import (
    BF16,
    DEVICE,
    E4M3,
    assert_close,
    assert_same_bits,
    randn,
    random_bytes,
    refused,
)

GROUP, TOKEN = "fp8_per_group", "fp8_per_token"
BLOCKS = {"fp8": (128, 128), "fp8 64": (64, 64), "channel": (1, -1), "tensor": (-1, -1)}
ACTIVATIONS = {
    "silu": {},
    "clamped_silu": {"limit": 0.5},
    "situ": {"gate_cap": 0.5, "up_cap": 0.75},
    "swigluoai": {"limit": 0.5, "alpha": 1.25},
    "swigluoai_halves": {"limit": 0.5, "alpha": 1.25},
    "relu2": {},
}


def weight(kind, *shape):
    """Return it packed, and as the reference takes it. A product's values are near 1."""
    *rows, k = shape
    size = k**-0.5

    if kind == "mxfp4":
        scales = random_bytes(*rows, k // 32, low=120, high=124)
        stored = weights.Mxfp4(random_bytes(*rows, k // 2), scales)

        return nq.pack_mxfp4_weight(*stored), stored

    if kind == "nvfp4":
        scales = random_bytes(*rows, k // 16, high=0x7F).view(E4M3)
        parts = (torch.rand(*rows[:-1], 4, device=DEVICE) + 0.5) * size / 256
        stored = weights.Nvfp4(random_bytes(*rows, k // 2), scales, parts)

        return nq.pack_nvfp4_weight(*stored), stored

    if kind.startswith("int4"):
        groups = k // (32 if kind == "int4" else 128)
        scales = (torch.rand(*rows, groups, device=DEVICE) * size / 2).to(BF16)
        zeros = random_bytes(*rows[:-1], rows[-1] // 8, 4 * groups).view(torch.int32)
        codes = random_bytes(*rows, k // 2).view(torch.int32)
        stored = weights.Int4(codes, scales, zeros if kind == "int4 zeros" else None)

        return nq.pack_int4_weight(*stored[:3], layout="compressed-tensors"), stored

    block = BLOCKS[kind]
    grid = (1 if size == -1 else -(-n // size) for n, size in zip(shape[-2:], block, strict=True))
    scales = (torch.rand(*shape[:-2], *grid, device=DEVICE) + 0.5) * size
    stored = weights.Fp8(randn(*shape, dtype=E4M3), scales, block)

    return nq.pack_fp8_weight(*stored[:2], block=block), stored


def both(name, *arguments, **options):
    """An argument that is a pair has a form for each side."""
    return (
        getattr(side, name)(*(a[i] if type(a) is tuple else a for a in arguments), **options)
        for i, side in enumerate((nq, reference))
    )


def routes(tokens, hidden, experts=3):
    ids = torch.randint(-1, experts, (tokens, 2), device=DEVICE)
    ids[0, 0] = 0

    return randn(tokens, hidden), ids, torch.rand(tokens, 2, device=DEVICE) + 0.25


def slack(kind, cast):
    """For 4-bit weights, the values of a cast input are rounded to its dtype."""
    return 2**-6 if cast and kind not in BLOCKS else 2**-9


def assert_near(got, want, cast):
    """With a cast, a last bit of an activation may change its code."""
    assert (got.double() - want.double()).norm() < (0.02 if cast else 0.006) * want.double().norm()


CASTS = [("mxfp4", None), ("int4", None), ("fp8", GROUP), ("fp8 64", GROUP), ("fp8", TOKEN)]
CASTS += [("channel", TOKEN), ("channel", GROUP), ("tensor", TOKEN)]
CASTS += [("fp8", None), ("channel", None), ("mxfp4", GROUP), ("int4", TOKEN), ("nvfp4", None)]


@pytest.mark.parametrize(("kind", "cast"), CASTS)
@pytest.mark.parametrize("rows", [3, pytest.param(300, marks=pytest.mark.gpu)])
def test_linear(kind, cast, rows):
    n, k = (72, 288) if rows < 10 else (640, 1024)
    x, options = randn(rows, 1, k), {"bias": randn(n), "input_quant": cast}

    assert_close(*both("linear", x, weight(kind, n, k), **options), BF16, slack(kind, cast))


@pytest.mark.parametrize(("kind", "cast"), [CASTS[0], CASTS[2], CASTS[5], CASTS[8], CASTS[10]])
@pytest.mark.parametrize("sorted_rows", [False, True])
@pytest.mark.parametrize("rows", [2, pytest.param(150, marks=pytest.mark.gpu)])
def test_grouped_gemm(kind, cast, sorted_rows, rows):
    offs = torch.tensor([1, 1, 3 * rows], device=DEVICE) if sorted_rows else None
    x = randn(3 * rows, 256) if sorted_rows else randn(rows, 3, 256).transpose(0, 1)
    options = {"bias": randn(3, 40), "input_quant": cast}

    assert_close(
        *both("grouped_gemm", x, weight(kind, 3, 40, 256), offs, **options), BF16, slack(kind, cast)
    )


@pytest.mark.parametrize(
    ("gate_up", "down", "cast", "activation"),
    [
        ("int4", "int4", None, "swigluoai"),
        ("int4", "mxfp4", None, "situ"),
        ("nvfp4", "nvfp4", None, "silu"),
        ("fp8", "fp8", GROUP, "swigluoai"),
        ("fp8", "fp8 64", GROUP, "clamped_silu"),
        ("channel", "channel", TOKEN, "swigluoai"),
        ("channel", "tensor", GROUP, "silu"),
        ("tensor", "fp8", TOKEN, "situ"),
        ("fp8", "channel", None, "swigluoai_halves"),
        ("fp8", "fp8", GROUP, "relu2"),
        ("mxfp4", "int4", TOKEN, "relu2"),
        ("fp8", "mxfp4", GROUP, "swigluoai_halves"),
        ("int4", "fp8", GROUP, "swigluoai_halves"),
    ],
)
@pytest.mark.parametrize("tokens", [9, *(pytest.param(n, marks=pytest.mark.gpu) for n in (1, 400))])
def test_moe_with_biases(gate_up, down, cast, activation, tokens):
    n = 128 if activation == "relu2" else 256
    matrices = weight(gate_up, 3, n, 128), weight(down, 3, 128, 128)
    options = {"gate_up_bias": randn(3, n), "down_bias": randn(3, 128) / 8, "input_quant": cast}
    options |= {"activation": activation, **ACTIVATIONS[activation]}
    options |= {"weights_on_input": activation in ("relu2", "swigluoai_halves")}

    assert_near(*both("moe", *routes(tokens, 128), *matrices, **options), cast)


@pytest.mark.parametrize(
    ("kind", "cast", "activation", "hidden", "inner"),
    [
        ("fp8", GROUP, "silu", 2048, 256),
        ("fp8", GROUP, "swigluoai", 2272, 64),
        ("fp8", GROUP, "relu2", 4352, 128),
        ("fp8 64", GROUP, "situ", 2112, 64),
        ("channel", TOKEN, "swigluoai", 2048, 48),
        ("channel", GROUP, "clamped_silu", 2304, 144),
        ("tensor", None, "swigluoai_halves", 2048, 32),
    ],
)
@pytest.mark.parametrize("tokens", [1, *(pytest.param(n, marks=pytest.mark.gpu) for n in (3, 9))])
def test_few_routes_split_a_long_k_of_fp8_weights(kind, cast, activation, hidden, inner, tokens):
    """With the map, this rank expects a quarter of the routes, so nine tokens' are few too."""
    n = inner if activation == "relu2" else 2 * inner
    matrices = weight(kind, 3, n, hidden), weight(kind, 3, hidden, inner)
    options = {"gate_up_bias": randn(3, n), "input_quant": cast, "pow2_scale": inner == 144}
    options |= {"activation": activation, **ACTIVATIONS[activation]}
    options |= {"weights_on_input": activation in ("relu2", "situ")}
    options["expert_map"] = torch.tensor([2, -1, 0, 1, *[-1] * 8], device=DEVICE)

    with mock.patch.object(splits, "activated", wraps=splits.activated) as activated:
        got, want = both("moe", *routes(tokens, hidden, 4), *matrices, **options)

    assert_near(got, want, cast)
    assert activated.called == runtime.target_of(got.device).fp8_dot


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "int4 zeros"])
def test_few_routes_take_long_steps_through_wide_4_bit_weights(kind):
    tiles = tuning.mxfp4_grouped_gemm(16, 2, 1088, 2048, "plain", True, HOPPER)
    matrix, offs = weight(kind, 2, 1088, 2048), torch.tensor([0, 16], device=DEVICE)

    assert tiles.block_k == 256
    assert_close(*both("grouped_gemm", randn(16, 2048), matrix, offs), BF16, 2**-9)


@pytest.mark.parametrize(("kind", "cast"), [("fp8", GROUP), ("channel", TOKEN)])
def test_a_tokens_bits_can_ignore_the_batch(kind, cast):
    tokens, size = (2000, 1024) if DEVICE.type == "cuda" else (10, 128)
    gate_up, down = weight(kind, 3, 2 * size, size)[0], weight(kind, 3, size, size)[0]
    given, options = routes(tokens, size), {"input_quant": cast, "batch_invariant": True}
    whole = nq.moe(*given, gate_up, down, **options)

    for count in (1, 5, 70, 500)[: 4 if tokens > 500 else 1]:
        part = nq.moe(*(tensor[:count] for tensor in given), gate_up, down, **options)
        assert_same_bits(part, whole[:count])


@pytest.mark.parametrize(("kind", "cast"), [("fp8", GROUP), ("channel", TOKEN), ("channel", None)])
def test_a_grouped_rows_bits_can_ignore_the_batch(kind, cast):
    rows, k = (2000, 1024) if DEVICE.type == "cuda" else (70, 256)
    x, packed = randn(rows, k), weight(kind, 2, 128, k)[0]

    def first(count):
        offs, options = torch.tensor([2, count], device=DEVICE), {"batch_invariant": True}

        return nq.grouped_gemm(x[:count], packed, offs, input_quant=cast, **options)

    assert_same_bits(first(5), first(rows)[:5])


def test_an_fp8_weight_follows_its_tensors_and_keeps_their_dtypes():
    packed, stored = weight("fp8", 16, 128)
    x = randn(2, 128)
    nq.linear(x, packed, input_quant=GROUP)
    stored.scales.mul_(3)
    stored.codes.copy_(randn(16, 128))
    want = reference.linear(x, stored, input_quant=GROUP)
    blank = weight("fp8", 16, 128)[0]
    blank.load_state_dict(packed.state_dict())
    halved = torch.nn.ModuleList([copy.deepcopy(packed)]).half()[0]
    torch.save(packed, file := io.BytesIO())
    file.seek(0)

    for twin in (packed, blank, halved, torch.load(file, weights_only=False)):
        assert_close(nq.linear(x, twin, input_quant=GROUP), want, BF16, 2**-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 7.0}, '`limit` must be None unless `activation` is "clamped_silu" or'),
        ({"alpha": 1.0}, '`alpha` must be 1.702 unless `activation` is "swigluoai"'),
        ({"activation": "swigluoai"}, "`limit` must be a number; got NoneType"),
        ({"activation": "clamped_silu", "limit": 1, "up_cap": None}, "`up_cap` must be 25.0"),
        ({"input_quant": "fp8"}, "`input_quant` must be one of None, 'fp8_per_group'"),
        ({"input_quant": TOKEN, "pow2_scale": True}, "`pow2_scale` must be False unless"),
        ({"gate_up": weight("fp8", 3, 128, 128)[0]}, r"`gate_up` must have shape \(3, 384, 128\)"),
        ({"gate_up": weight("fp8", 3, 384, 128)[0]}, "blocks with rows that divide I = 192"),
        ({"down": randn(3, 128, 192)}, "`down` must come from `pack_fp8_weight` or `pack_"),
        ({"down": weight("fp8", 128, 192)[0]}, r"`down` must have shape \(E, N, K\)"),
    ],
)
def test_bad_layer(options, message):
    layer = {"gate_up": weight("fp8 64", 3, 384, 128)[0], "down": weight("fp8", 3, 128, 192)[0]}

    with refused(message):
        nq.moe(*routes(2, 128), **layer | {"input_quant": GROUP} | options)


def test_mxfp4_moe_refuses_a_limit_that_it_would_ignore():
    layer = *routes(2, 64), weight("mxfp4", 3, 64, 64)[0], weight("mxfp4", 3, 64, 32)[0]

    with refused("`limit` must be None unless"):
        nq.mxfp4_moe(*layer, activation="silu", limit=10.0)


def test_codes_are_not_cast_to_a_dtype():
    with pytest.raises(TypeError, match="holds codes"):
        weight("fp8", 16, 128)[0].to(BF16)


def test_gptq_v2_stores_the_zero_points_themselves():
    stored = weight("int4", 16, 64)[1]._replace(zeros=random_bytes(2, 8).view(torch.int32))
    x, tensors = randn(2, 64), (stored.packed.T, stored.scales.T, stored.zeros.T)
    packed = nq.pack_int4_weight(*tensors, layout="gptq_v2", group_size=32)

    assert_close(nq.linear(x, packed), reference.linear(x, stored), BF16)
    assert all(map(torch.equal, nq.unpack_int4_weight(packed, layout="gptq_v2"), tensors))

    eights = torch.full((2, 8), 0x88, dtype=torch.uint8, device=DEVICE).view(torch.int32)

    with refused('`layout` must be "gptq_v2"'):
        nq.pack_int4_weight(*tensors[:2], eights, layout="gptq")

    with refused("`group_size` must be 32, an equal share of K = 64 for each scale; got 48"):
        nq.pack_int4_weight(*tensors, layout="gptq_v2", group_size=48)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float64])
def test_scales_of_any_float_dtype(dtype):
    codes, scales, block = weight("fp8", 16, 256)[1]
    x, scales = randn(2, 256), scales.to(dtype)
    want = reference.linear(x, weights.Fp8(codes, scales.float(), block))

    assert_close(nq.linear(x, nq.pack_fp8_weight(codes, scales)), want, BF16)
    assert_same_bits(reference.linear(x, weights.Fp8(codes, scales, block)), want)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_the_mxfp4_decoder_of_an_old_triton_is_exact(dtype, monkeypatch):
    """Each row of the identity picks one column of weights. K is split, and ends within a step."""
    decoder, columns = tile.decoder, torch.eye(544, device=DEVICE, dtype=dtype)[::19]
    monkeypatch.setenv("NTOPS_QUANT_PORTABLE", "1")
    monkeypatch.setattr(tile, "decoder", lambda dtype, *_: decoder(dtype, False, False))
    stored = weights.Mxfp4(random_bytes(40, 272), random_bytes(40, 17, low=108, high=133))
    got, want = both("linear", columns, (nq.pack_mxfp4_weight(*stored), stored))

    assert torch.equal(got, want)
