import math

import pytest
import torch

from ntops_quant import (
    fp8_grouped_gemm,
    fp8_moe,
    fp8_quant_per_group,
    grouped_gemm,
    pack_fp8_weight,
    reference,
)
from tests.calls import scales
from tests.support import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    F16,
    F32,
    as_e8m0,
    assert_close,
    assert_same_bits,
    far_apart,
    padded,
    randn,
    refused,
    transposed,
)

# Routes that the GEMMs find by themselves, sorted ones, and enough for the cast in the first GEMM.
EVERY_ROUTING = pytest.mark.parametrize("tokens", [1, 3, 11, 70])


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def grouped(counts, n, k, block_a=(1, 128), block_b=(128, 128), **changes):
    def blocks(size, block):
        return 1 if block == -1 else -(-size // block)

    return {
        "a": randn(sum(counts), k, dtype=E4M3),
        "b": randn(len(counts), n, k, dtype=E4M3),
        "scale_a": scales(sum(counts), blocks(k, block_a[1])),
        "scale_b": scales(len(counts), *map(blocks, (n, k), block_b)),
        "offs": ints(counts).cumsum(0),
        "block_a": block_a,
        "block_b": block_b,
    } | changes


def check_grouped(arguments):
    got, rows = fp8_grouped_gemm(**arguments), int(arguments["offs"][-1])
    want = reference.fp8_grouped_gemm(**arguments | {"out_dtype": F32})
    dtype = arguments.get("out_dtype", BF16)
    assert_close(got[:rows], want[:rows], dtype, atol=2**-8 if got.is_cuda else 2**-16)

    return got


def layer(tokens, experts=3, hidden=160, inner=128, top=2, dtype=BF16, block=(128, 128), **changes):
    def weight(n, k):
        grid = experts, -(-n // block[0]), -(-k // block[1])

        return randn(experts, n, k, dtype=E4M3), scales(*grid) / k**0.5

    (gate_up, gate_up_scale), (down, down_scale) = weight(2 * inner, hidden), weight(hidden, inner)

    return {
        "x": randn(tokens, hidden, dtype=dtype),
        "topk_ids": torch.rand(tokens, experts, device=DEVICE).topk(top).indices.int(),
        "topk_weights": torch.rand(tokens, top, device=DEVICE),
        "gate_up": gate_up,
        "down": down,
        "gate_up_scale": gate_up_scale,
        "down_scale": down_scale,
        "block": block,
    } | changes


def check_layer(arguments):
    """A sum in another order moves a few of the activations' codes by a step.

    Leaving out the second cast would give 0.025, and the wrong kind of scales 0.06. Hopper's FP8
    tensor cores keep fewer bits than the interpreter, and move more codes.
    """
    got, want = fp8_moe(**arguments), reference.fp8_moe(**arguments).float()
    errors = (got.float() - want).nan_to_num()

    assert got.dtype == arguments["x"].dtype and torch.equal(got.isnan(), want.isnan())
    assert errors.norm() <= (0.025 if got.is_cuda else 0.012) * want.nan_to_num().norm()
    assert (errors.norm(dim=-1) <= 0.06 * want.nan_to_num().norm(dim=-1)).all()

    return got


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("counts", [[1], [0, 5, 0, 2], [40, 1, 65], [130, 0, 64]], ids=str)
def test_grouped_gemm(counts):
    check_grouped(grouped(counts, 136, 144, bias=randn(len(counts), 136)))


@pytest.mark.parametrize(
    ("block_a", "block_b"),
    [((1, 64), (64, 64)), ((1, 32), (32, 32)), ((1, -1), (1, -1)), ((1, 24), (-1, 48))],
)
def test_grouped_gemm_in_other_blocks(block_a, block_b):
    check_grouped(grouped([3, 70], 72, 96, block_a, block_b, out_dtype=F32))


@pytest.mark.parametrize("counts", [[2, 3], [70, 90]], ids=str)
def test_grouped_gemm_takes_any_strides_formats_and_scales(counts):
    arguments = grouped(counts, 40, 256, b=randn(2, 40, 256, dtype=E5M2), out_dtype=F16)
    powers = {name: 2.0 ** arguments[name].mul(4).floor() for name in ("scale_a", "scale_b")}
    want = check_grouped(arguments := arguments | powers)

    for view in (padded, transposed):
        views = {name: view(arguments[name]) for name in ("a", "b", *powers)}
        assert_close(fp8_grouped_gemm(**arguments | views), want, F16)

    assert_same_bits(fp8_grouped_gemm(**arguments | {n: as_e8m0(powers[n]) for n in powers}), want)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [128, 256, 2048])
def test_a_whole_tile_keeps_the_rows_after_its_experts_to_themselves(k):
    """Tiles that TMA loads reach into the next expert's rows, and past the end of the input."""
    arguments = grouped([300, 0, 5, 129, 250], 640, k)
    want = check_grouped(arguments)
    arguments["a"].view(torch.uint8)[300:305] = arguments["a"].view(torch.uint8)[600:] = 0x7F
    arguments["offs"][-1] = 600
    got = fp8_grouped_gemm(**arguments, out=torch.full_like(want, 7.0))

    assert got[300:305].isnan().all() and (got[600:] == 7).all()
    assert_same_bits(got[:300], want[:300])
    assert_same_bits(got[305:600], want[305:600])


@pytest.mark.gpu
def test_equal_runs_of_many_rows_give_the_bits_of_offsets():
    arguments = grouped([150] * 3, 640, 256)
    weight = pack_fp8_weight(arguments["b"], arguments["scale_b"])
    x, options = randn(3, 150, 256), {"input_quant": "fp8_per_group"}
    arguments["a"], arguments["scale_a"] = fp8_quant_per_group(x.flatten(0, 1))

    assert_same_bits(grouped_gemm(x, weight, **options).flatten(0, 1), check_grouped(arguments))


@pytest.mark.parametrize("counts", [[2, 3], [70, 90]], ids=str)
def test_rows_of_no_expert_are_left_alone(counts):
    out = torch.full((sum(counts), 24), 7.0, dtype=BF16, device=DEVICE)
    fp8_grouped_gemm(**grouped(counts, 24, 128, offs=ints([counts[0]] * 2)), out=out)

    assert (out[counts[0] :] == 7).all() and (out[: counts[0]] != 7).any(1).all()


@EVERY_ROUTING
@pytest.mark.usefixtures("both_paths")
def test_layer(tokens):
    check_layer(layer(tokens))


@EVERY_ROUTING
def test_fp16_with_scales_that_are_powers_of_two(tokens):
    check_layer(layer(tokens, dtype=F16, pow2_scale=True))


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("block", [(64, 64), (32, 32), (32, 128)], ids=str)
def test_smaller_blocks(tokens, block):
    check_layer(layer(tokens, 2, 96, 192 if block[0] == 64 else 96, block=block))


@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "clamped_silu", "limit": 0.5},
        {"activation": "situ", "gate_cap": 1, "up_cap": 2},
        {"activation": "situ", "up_cap": None},
    ],
    ids=str,
)
def test_activations(tokens, options):
    check_layer(layer(tokens, 2, 128, **options))


@pytest.mark.parametrize("repeats", [1, 3, 40])
@pytest.mark.parametrize("expert_map", [None, [2, -1, 0, 7, 2, 1]], ids=["unmapped", "mapped"])
def test_a_route_without_an_expert_adds_nothing(repeats, expert_map):
    rows = [[0, 0], [-1, -7], [2, 1], [6, 2**32], [5, 2], [-(2**32), 2**31]] * repeats
    arguments = layer(len(rows), hidden=128, topk_ids=ints(rows, torch.int64))
    arguments["topk_weights"][1] = math.nan
    y = check_layer(arguments | {"expert_map": expert_map and ints(expert_map)})

    assert y[0].all() and not y[1::2].any()


@EVERY_ROUTING
def test_nan_stays_with_its_token_and_its_expert(tokens):
    arguments = layer(tokens, hidden=128, topk_ids=ints([[0, 2]] * tokens))
    arguments["x"][-1, 5] = arguments["gate_up_scale"][1] = arguments["down_scale"][1] = math.nan

    assert check_layer(arguments).isnan().all(1).tolist() == [False] * (tokens - 1) + [True]


def test_one_token_with_routes_that_repeat_or_have_no_expert():
    ids, weights = ints([[2, 2, -1, 3, 2**32 + 1]], torch.int64), scales(1, 5)

    check_layer(layer(1, topk_ids=ids, topk_weights=weights))


def test_512_experts():
    arguments = layer(22, 512, 32, 32, top=3, block=(32, 32))
    arguments["topk_ids"][0, 0] = 511

    check_layer(arguments)


@pytest.mark.parametrize("tokens", [2, 70])
def test_weights_beyond_32_bit_offsets(tokens):
    arguments = layer(tokens, 2, 128)

    check_layer(arguments | {name: far_apart(arguments[name]) for name in ("gate_up", "down")})


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 50, 150])
def test_many_experts_with_few_rows_each(tokens):
    check_layer(layer(tokens, 64, 1024, 384, 8))
    check_grouped(grouped(torch.randint(tokens // 4 + 2, (64,)).tolist(), 840, 1008))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [12, 200])
@pytest.mark.parametrize("first", [95, -1, 96, 2**40])
def test_few_rows_with_a_long_down_projection_and_any_first_route(tokens, first):
    arguments = layer(tokens, 96, 768, 768, 8)
    arguments["topk_ids"] = arguments["topk_ids"].long()
    arguments["topk_ids"][0, :2] = first
    want = check_layer(arguments)

    for _ in range(20):
        assert_same_bits(fp8_moe(**arguments), want)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        *((2200, 9216 // inner, 7104, inner, 8) for inner in (128, 384, 640, 768)),
        (16, 256, 1024, 512, 8),
        *((tokens, 16, 7168, 256, 8) for tokens in (1, 2)),
        (4, 64, 2048, 512, 8),
        (16, 128, 7168, 256, 8),
        (2000, 16, 1024, 384, 2),
        (1000, 2, 4096, 2048, 2),
    ],
    ids=str,
)
def test_runs_and_bands_of_tiles_are_right_and_repeatable(sizes):
    want = check_layer(arguments := layer(*sizes))

    for _ in range(20):
        assert_same_bits(fp8_moe(**arguments), want)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 30, 64, 130, 250, 1100])
def test_model_sizes_are_right_and_repeatable(tokens):
    arguments = layer(tokens, 16, 2048, 768, 8)
    want = check_layer(arguments)

    for _ in range(20):
        assert_same_bits(fp8_moe(**arguments), want)

    counts = torch.randint(tokens + 1, (16,)).tolist()
    want = check_grouped(arguments := grouped([*counts, 1], 1544, 2064))

    for _ in range(20):
        assert_same_bits(fp8_grouped_gemm(**arguments), want)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 200])
def test_one_graph_serves_any_routing(tokens):
    fp8_moe(**(arguments := layer(tokens)))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fp8_moe(**arguments)

    for low, high in [(2, 3), (-1, 6), (0, 3)]:
        arguments["topk_ids"].random_(low, high)
        graph.replay()

        assert_same_bits(y, check_layer(arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gate_up": randn(3, 128, 160, dtype=E4M3)}, r"`gate_up` must have shape \(3, 256, 160\)"),
        ({"down": randn(3, 160, 128)}, "`down` must have dtype"),
        (
            {"down": randn(0, 160, 128, dtype=E4M3)},
            "`down` must have two or three axes, none empty",
        ),
        ({"down_scale": scales(3, 1, 2)}, r"`down_scale` must have shape \(3, 2, 1\)"),
        ({"block": (1, 128)}, r"`block` must have sizes among \(32, 64, 128\)"),
        ({"x": randn(3, 128)}, r"`x` must have shape \(3, 160\)"),
        ({"limit": 7.0}, '`limit` must be None unless `activation` is "clamped_silu" or .*; got 7'),
        ({"activation": "clamped_silu"}, "`limit` must be a number; got NoneType"),
        ({"activation": "gelu"}, "`activation` must be one of 'silu'"),
        ({"activation": "situ", "up_cap": 0}, "`up_cap` must be positive"),
    ],
)
def test_a_bad_layer(change, message):
    with refused(message):
        fp8_moe(**layer(3) | change)


def test_blocks_that_would_join_gate_and_up_rows_are_refused():
    with refused("rows that divide I = 192; got"):
        fp8_moe(**layer(3, inner=192))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": randn(24, 128, dtype=E4M3)}, r"`b` must have shape \(E, N, 128\)"),
        ({"offs": ints([5])}, r"`offs` must have shape \(2,\)"),
        ({"block_a": (128, 128)}, "`block_a` must be one row high"),
        ({"scale_b": scales(1, 1)}, r"`scale_b` must have shape \(2, 1, 1\)"),
        ({"bias": randn(24)}, r"`bias` must have shape \(2, 24\)"),
    ],
)
def test_a_bad_grouped_gemm(change, message):
    with refused(message):
        fp8_grouped_gemm(**grouped([2, 3], 24, 128) | change)
