import pytest
import torch

from ntops_quant import fp8_block_gemm, fp8_linear, fp8_quant_per_group, reference
from tests.support import (
    BF16,
    DEVICE,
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

# A row count whose cast is inside the GEMM, and one whose cast is a kernel of its own.
BOTH_CASTS = pytest.mark.parametrize("m", [3, 70])


def make(m, n=136, k=384, block=(128, 128), dtype=BF16, **changes):
    sizes = torch.logspace(-2, 2, k, device=DEVICE)
    weight, scale = reference.fp8_quant_per_block(randn(n, k, dtype=F32) / sizes, block=block)
    x = (randn(m, k, dtype=F32) * sizes).to(dtype)

    return {"x": x, "weight": weight, "weight_scale": scale, "block": block} | changes


def check(arguments):
    x, got = arguments["x"], fp8_linear(**arguments)

    # Hopper's FP8 tensor cores keep about 14 bits within a K block.
    want = reference.fp8_linear(**arguments | {"x": x.float()})
    assert_close(got, want, x.dtype, atol=2**-8 if x.is_cuda else 2**-16)

    return got


@BOTH_CASTS
@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(("dtype", "pow2"), [(BF16, False), (F16, True)])
def test_layer(m, dtype, pow2):
    check(make(m, dtype=dtype, bias=randn(136), pow2_scale=pow2))


@BOTH_CASTS
@pytest.mark.parametrize("pow2", [False, True])
def test_the_cast_is_the_group_cast(m, pow2):
    """Unit weights return each decoded activation, with no sum that could hide a wrong code."""
    x, one = make(m, k=256)["x"], torch.ones(2, 2, device=DEVICE)
    x[1, :128] = 0
    weight = torch.eye(256, device=DEVICE).to(torch.float8_e4m3fn)
    codes, scale = fp8_quant_per_group(x, pow2_scale=pow2)

    assert_same_bits(
        fp8_linear(x, weight, one, pow2_scale=pow2), fp8_block_gemm(codes, weight, scale, one)
    )


@BOTH_CASTS
@pytest.mark.parametrize(("n", "k"), [(576, 128), (1, 64), (40, 200), (24, 1160)])
def test_ragged_sizes(m, n, k):
    check(make(m, n, k, bias=randn(n, dtype=F32)))


@pytest.mark.parametrize("block", [(1, 128), (64, 64), (32, 256), (1, -1), (-1, -1)], ids=str)
def test_other_blocks(block):
    check(make(5, 72, block=block))


@BOTH_CASTS
@pytest.mark.parametrize("store", [torch.Tensor.bfloat16, as_e8m0])
def test_scales_as_checkpoints_store_them(m, store):
    arguments = make(m)
    scales = arguments["weight_scale"].log2().round().exp2()

    assert_same_bits(
        fp8_linear(**arguments | {"weight_scale": store(scales)}),
        check(arguments | {"weight_scale": scales}),
    )


def test_e5m2_weights():
    check(make(3, weight=randn(136, 384).to(E5M2)))


@BOTH_CASTS
def test_strides_and_leading_axes(m):
    arguments = make(2 * m, 40, 256)
    want, x = fp8_linear(**arguments), arguments["x"]
    views = {"x": padded(x), "weight": padded(arguments["weight"])}

    assert_same_bits(fp8_linear(**arguments | views), want)
    assert_same_bits(fp8_linear(**arguments | {"x": transposed(x)}), want)
    assert_same_bits(
        fp8_linear(**arguments | {"x": x.view(2, m, -1).transpose(0, 1)}),
        want.view(2, m, -1).transpose(0, 1),
    )
    assert fp8_linear(**arguments | {"x": x[0]}).shape == (40,)


@BOTH_CASTS
def test_nan_stays_in_its_row(m):
    arguments = make(m, 40, 256)
    want = fp8_linear(**arguments)
    arguments["x"][1, 7], arguments["x"][2, 200] = torch.nan, torch.inf
    got = fp8_linear(**arguments)

    assert not got[1:3].isfinite().any()
    assert_same_bits(got[[0, *range(3, m)]], want[[0, *range(3, m)]])


def test_rows_beyond_32_bit_offsets():
    check(make(3, 16, 128, x=far_apart(randn(3, 128))))


def test_no_rows():
    assert fp8_linear(**make(0)).shape == (0, 136)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 33, 200, 700, 3001])
@pytest.mark.parametrize(("n", "k"), [(576, 7168), (7168, 2048)])
def test_model_sizes_are_right_and_repeatable(m, n, k):
    arguments = make(m, n, k, bias=randn(n))

    assert_same_bits(check(arguments), fp8_linear(**arguments))


@pytest.mark.gpu
@BOTH_CASTS
def test_graphs_replay_side_by_side(m):
    layers, graphs, results = [make(m, 576, 7168) for _ in range(2)], [], []

    for arguments in layers:
        fp8_linear(**arguments)
        graphs.append(torch.cuda.CUDAGraph())

        with torch.cuda.graph(graphs[-1]):
            results.append(fp8_linear(**arguments))

        arguments["x"].normal_()

    torch.cuda.synchronize()

    for graph, stream in [(graph, torch.cuda.Stream()) for graph in graphs] * 20:
        with torch.cuda.stream(stream):
            graph.replay()

    torch.cuda.synchronize()

    for arguments, y in zip(layers, results, strict=True):
        assert_same_bits(y, check(arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": randn(3, 384, dtype=F32)}, "`x` must have dtype"),
        ({"x": randn(3, 256)}, r"`weight` must have shape \(N, 256\); got \(136, 384\)"),
        ({"weight": randn(136, 384)}, "`weight` must have dtype"),
        ({"weight_scale": randn(3, 2)}, r"`weight_scale` must have shape \(2, 3\) .*got \(3, 2\)"),
        ({"weight_scale": 1.0}, "`weight_scale` must be a tensor"),
        ({"weight_scale": randn(2, 3).to("meta")}, "`weight_scale` must be on"),
        ({"block": 128}, "`block` must be two integers"),
        ({"bias": randn(384)}, r"`bias` must have shape \(136,\)"),
    ],
)
def test_bad_input(change, message):
    with refused(message):
        fp8_linear(**make(3) | change)
