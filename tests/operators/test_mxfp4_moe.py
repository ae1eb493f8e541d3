import math

import pytest
import torch

from ntops_quant import mxfp4_moe, pack_mxfp4_weight, reference, tuning
from ntops_quant.runtime.target import HOPPER
from tests.support import (
    BF16,
    DEVICE,
    F16,
    F32,
    assert_close,
    assert_same_bits,
    checkpoint,
    far_apart,
    padded,
    randn,
    refused,
    transposed,
)

# One token count that the GEMMs route by themselves, and one that is sorted first.
BOTH_ROUTINGS = pytest.mark.parametrize("tokens", [3, 11])


def make(tokens, experts=4, hidden=96, inner=64, top=2, dtype=BF16, **changes):
    return {
        "x": randn(tokens, hidden, dtype=dtype),
        "topk_ids": torch.rand(tokens, experts, device=DEVICE).topk(top).indices.int(),
        "topk_weights": torch.rand(tokens, top, device=DEVICE),
        "gate_up": checkpoint(experts, 2 * inner, hidden),
        "down": checkpoint(experts, hidden, inner),
        "gate_up_bias": randn(experts, 2 * inner),
        "down_bias": randn(experts, hidden, dtype=F32),
    } | changes


def packed(arguments):
    return arguments | {name: pack_mxfp4_weight(*arguments[name]) for name in ("gate_up", "down")}


def check(arguments):
    got = mxfp4_moe(**packed(arguments))

    # An activation or a route's result may round the other way, which moves a small sum by more.
    ulp = torch.finfo(got.dtype).eps
    want = reference.mxfp4_moe(**arguments)
    assert_close(got, want, arguments["x"].dtype, atol=6 * ulp)
    assert (
        got.float() - want.float()
    ).nan_to_num().norm() <= ulp * want.float().nan_to_num().norm()

    return got


def ids(rows, dtype=torch.int32):
    return torch.tensor(rows, dtype=dtype, device=DEVICE)


@BOTH_ROUTINGS
@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(("activation", "dtype"), [("swigluoai", BF16), ("silu", F16)])
def test_layer(tokens, activation, dtype):
    check(make(tokens, inner=96, dtype=dtype, activation=activation))


@pytest.mark.parametrize(
    "options",
    [{"alpha": 1, "limit": 0.5}, {"limit": math.inf}, {"gate_up_bias": None, "down_bias": None}],
    ids=str,
)
def test_options(options):
    check(make(3, experts=2, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "clamped_silu", "limit": 0.5},
        {"activation": "situ"},
        {"activation": "situ", "gate_cap": 0.5, "up_cap": None},
    ],
    ids=str,
)
def test_the_activations_of_other_models(options):
    check(make(3, experts=2, dtype=F16, **options))


@pytest.mark.parametrize(
    ("tokens", "experts", "top"), [(1, 1, 1), (17, 1, 1), (1, 16, 16), (2, 12, 10), (6, 512, 3)]
)
def test_numbers_of_experts_and_choices(tokens, experts, top):
    arguments = make(tokens, experts, 32, 32, top)
    arguments["topk_ids"][0, 0] = experts - 1

    check(arguments | {"topk_ids": arguments["topk_ids"].long()})


@pytest.mark.parametrize(
    ("tokens", "activation"), [(40, "silu"), (70, "swigluoai"), (137, "silu"), (300, "swigluoai")]
)
def test_every_tile_height(tokens, activation):
    check(make(2 * tokens, 2, 64, 32, top=1, activation=activation))


def test_the_down_projection_split_along_k():
    check(make(1, 2, 32, 1056))


@pytest.mark.hopper
@pytest.mark.parametrize(("tokens", "activation"), [(1, "swigluoai"), (3, "silu"), (9, "situ")])
def test_the_gate_up_projection_split_along_k(tokens, activation):
    arguments = make(tokens, 4, 4128, 32, activation=activation)
    arguments["topk_ids"][0, 0] = -1

    assert tuning.mxfp4_grouped_gemm(2 * tokens, 4, 64, 4128, "gate_up", True, HOPPER).splits > 1

    check(arguments)


@pytest.mark.parametrize("tokens", [8, 300])
def test_every_route_on_one_expert(tokens):
    check(make(tokens, 32, 32, 32, topk_ids=ids([[5, 5]] * tokens)))


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("expert_map", [None, [2, -1, 0, 7, 3, 1]], ids=["unmapped", "mapped"])
def test_a_route_without_an_expert_adds_nothing(repeats, expert_map):
    rows = [[0, -1], [-1, -7], [3, 1], [6, 2**32], [5, 2], [-(2**32), 2**31]] * repeats
    arguments = make(len(rows), topk_ids=ids(rows, torch.int64))
    arguments["topk_weights"][1] = math.nan
    y = check(arguments | {"expert_map": expert_map and ids(expert_map)})

    assert y[0].all()
    assert not y[1::2].any()
    assert y[2].any() == (expert_map is None)


@BOTH_ROUTINGS
def test_ranks_add_up_to_the_whole_layer(tokens):
    whole, total = make(tokens), 0

    for own, expert_map in ((slice(0, 2), [0, 1, -1, -1]), (slice(2, 4), [-1, -1, 0, 1])):
        share = {name: tuple(t[own] for t in whole[name]) for name in ("gate_up", "down")}
        share |= {name: whole[name][own] for name in ("gate_up_bias", "down_bias")}
        total += mxfp4_moe(**packed(whole | share), expert_map=ids(expert_map)).float()

    assert_close(total.to(BF16), reference.mxfp4_moe(**whole), BF16, atol=2**-5)


@BOTH_ROUTINGS
def test_nan_stays_with_its_token_and_its_expert(tokens):
    arguments = make(tokens, topk_ids=ids([[0, 2]] * tokens))
    arguments["x"][1, 5] = math.nan

    for name in ("gate_up", "down"):
        arguments[name][1][[1, 3]] = 255

    assert check(arguments).isnan().all(1).tolist() == [token == 1 for token in range(tokens)]


def test_scales_too_far_apart_for_the_fast_kernel():
    arguments = make(9, experts=2)

    for name in ("gate_up", "down"):
        arguments[name][1][:, :, 0] = 20

    check(arguments)


@BOTH_ROUTINGS
def test_strides_and_leading_axes(tokens):
    arguments = packed(make(tokens, experts=2))
    want = mxfp4_moe(**arguments)
    by_token = ("x", "topk_ids", "topk_weights")

    for view in (padded, transposed):
        views = {name: view(arguments[name]) for name in (*by_token, "gate_up_bias", "down_bias")}
        assert_same_bits(mxfp4_moe(**arguments | views), want)

    assert_same_bits(mxfp4_moe(**arguments | {n: arguments[n][None] for n in by_token}), want[None])
    assert mxfp4_moe(**arguments | {n: arguments[n][0] for n in by_token}).shape == (96,)


def test_tokens_beyond_32_bit_offsets():
    check(make(3, experts=2, x=far_apart(randn(3, 96))))


def test_no_tokens():
    assert mxfp4_moe(**packed(make(0))).shape == (0, 96)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 30, 64, 130, 250, 1100])
@pytest.mark.parametrize(("activation", "dtype"), [("swigluoai", BF16), ("silu", F16)])
def test_model_sizes_are_right_and_repeatable(tokens, activation, dtype):
    arguments = make(tokens, 8, 2880, 736, 4, dtype, activation=activation)
    want, arguments = check(arguments), packed(arguments)

    for _ in range(20):
        assert_same_bits(mxfp4_moe(**arguments), want)


@pytest.mark.gpu
def test_many_experts_and_workspace_by_routes():
    arguments = make(3000, 512, 256, 64, 16)
    check(arguments)
    arguments = packed(arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mxfp4_moe(**arguments)

    assert torch.cuda.max_memory_allocated() - before < 1.2 * 3000 * 16 * (256 + 64) * 2


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 200])
def test_one_graph_serves_any_routing(tokens):
    arguments = make(tokens)
    ours = packed(arguments)
    mxfp4_moe(**ours)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = mxfp4_moe(**ours)

    for low, high in [(2, 3), (-1, 6), (0, 4)]:
        arguments["topk_ids"].random_(low, high)
        graph.replay()

        assert_same_bits(y, check(arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down": randn(4, 96, 64)}, "`down` must come from `pack_mxfp4_weight`"),
        (
            {"gate_up": pack_mxfp4_weight(*checkpoint(4, 64, 96))},
            r"`gate_up` must have shape \(4, 128, 96\) .*got \(4, 64, 96\)",
        ),
        (
            {"gate_up": pack_mxfp4_weight(*checkpoint(4, 128, 96)).to("meta")},
            "`gate_up` must be on",
        ),
        ({"x": randn(3, 96, dtype=F32)}, "`x` must have dtype"),
        ({"x": randn(3, 64)}, r"`x` must have shape \(3, 96\)"),
        ({"topk_ids": randn(3, 2)}, "`topk_ids` must have dtype"),
        ({"topk_ids": ids([[0, 1]])}, r"`topk_ids` must have shape \(3, top_k\); got \(1, 2\)"),
        ({"topk_ids": ids([[]] * 3)}, "`topk_ids` must have a positive width"),
        ({"topk_weights": randn(3, 4)}, r"`topk_weights` must have shape \(3, 2\)"),
        ({"gate_up_bias": randn(4, 64)}, r"`gate_up_bias` must have shape \(4, 128\)"),
        ({"down_bias": randn(96)}, r"`down_bias` must have shape \(4, 96\)"),
        ({"expert_map": [0, 1]}, "`expert_map` must be a tensor"),
        ({"expert_map": ids([])}, "`expert_map` must have a positive width"),
        ({"activation": "gelu"}, "`activation` must be one of 'silu', .*; got 'gelu'"),
        ({"alpha": math.nan}, "`alpha` must be finite"),
        ({"limit": -1}, "`limit` must be positive; got -1"),
        ({"limit": None}, "`limit` must be a number; got NoneType"),
    ],
)
def test_bad_input(change, message):
    with refused(message):
        mxfp4_moe(**packed(make(3)) | change)
