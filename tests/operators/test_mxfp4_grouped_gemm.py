import itertools

import pytest
import torch

from ntops_quant import mxfp4_grouped_gemm, pack_mxfp4_weight, reference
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
    random_bytes,
    refused,
    transposed,
)

DTYPES = pytest.mark.parametrize("dtype", [BF16, F16])


def ends(*counts):
    return torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device=DEVICE)


def check(x, weight, offs=None, bias=None):
    got = mxfp4_grouped_gemm(x, pack_mxfp4_weight(*weight), offs, bias=bias)
    want = reference.mxfp4_grouped_gemm(x.float(), weight, offs, bias=bias)
    assert_close(got, want, x.dtype)

    return got


@DTYPES
@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(("n", "k"), [(1, 32), (50, 96), (136, 320)])
def test_uneven_experts(n, k, dtype):
    check(
        randn(24, k, dtype=dtype), checkpoint(5, n, k), ends(5, 0, 17, 2, 0), randn(5, n, dtype=F32)
    )


@pytest.mark.parametrize(
    "counts",
    [(1, 0), (16, 17), (33, 31), (15, 49), (65, 64), (81, 30), (129, 97), (145, 144), (200, 513)],
    ids=str,
)
def test_every_tile_height(counts):
    check(randn(sum(counts), 160), checkpoint(2, 24, 160), ends(*counts), randn(2, 24))


@pytest.mark.parametrize("m", [1, 37, 70, 140, 300])
def test_uniform_form(m):
    check(padded(randn(3, m, 96)), checkpoint(3, 40, 96), bias=randn(3, 40))


def test_many_experts_and_int64_offs():
    counts = [0] * 300
    counts[7], counts[255], counts[299] = 2, 1, 3

    check(randn(6, 32), checkpoint(300, 16, 32), ends(*counts).long())


@DTYPES
@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("drop", [0, 24, 25, 64, 65, 200])
def test_every_scale_byte_is_exact(dtype, drop):
    """Row `n` has scale byte `n` on one block, and one `drop` below it on the others."""
    blocks, scales = checkpoint(1, 256, 96)
    scales[0, :, 0] = torch.arange(256)
    scales[0, :, 1:] = (torch.arange(256)[:, None] - drop).clamp(min=0)
    blocks[0, 253:] &= 0x99  # Larger codes would overflow fp32 under these scales.
    weight = pack_mxfp4_weight(blocks, scales)

    # Large activations bring the low blocks into fp16's range.
    x = torch.eye(96, dtype=dtype, device=DEVICE)[None]
    x[0, 32:] *= 2**15 if dtype == F16 else 1
    want = reference.mxfp4_grouped_gemm(x, (blocks, scales))

    assert weight.spread == drop
    torch.testing.assert_close(mxfp4_grouped_gemm(x, weight), want, rtol=0, atol=0, equal_nan=True)


@DTYPES
def test_zero_blocks_and_idle_nan_experts_keep_the_fast_path(dtype):
    blocks, scales = checkpoint(6, 32, 128, 127, 133)
    blocks[:, :, 1], scales[:, :, 1] = 0x80, 0
    scales[[0, 2, 3, 5], :, 2:] = 255

    assert pack_mxfp4_weight(blocks, scales).spread == 5
    assert (
        check(randn(6, 128, dtype=dtype), (blocks, scales), ends(0, 5, 0, 0, 1, 0)).isfinite().all()
    )


def test_strides_and_nan_beside_the_views():
    blocks, scales = checkpoint(2, 40, 96)
    x, offs, bias = randn(7, 96), ends(3, 4), randn(2, 40)
    want = check(x, (blocks, scales), offs, bias)
    offs = offs.repeat_interleave(2)[::2]

    for view in (padded, transposed):
        assert_same_bits(check(view(x), (view(blocks), view(scales)), offs, view(bias)), want)


def test_rows_beyond_32_bit_offsets():
    check(far_apart(randn(3, 64)), checkpoint(2, 16, 64), ends(1, 2))


def test_rows_after_the_last_expert_are_left_alone():
    weight, x = checkpoint(2, 16, 64), randn(9, 64)
    y = mxfp4_grouped_gemm(x, pack_mxfp4_weight(*weight), ends(2, 3))

    assert_close(y[:5], reference.mxfp4_grouped_gemm(x[:5].float(), weight, ends(2, 3)), BF16)
    assert y[5:].isnan().all()  # The tests fill fresh outputs with NaN.


def test_offs_outside_the_rows_are_clamped():
    weight, x = checkpoint(3, 16, 64), randn(4, 64)
    offs = torch.tensor([-5, 2**40, 1], device=DEVICE)
    want = reference.mxfp4_grouped_gemm(x.float(), weight, ends(0, 4, 0))

    assert_close(mxfp4_grouped_gemm(x, pack_mxfp4_weight(*weight), offs), want, BF16)


def test_no_rows():
    weight = pack_mxfp4_weight(*checkpoint(2, 24, 256))

    assert mxfp4_grouped_gemm(randn(0, 256), weight, ends(0, 0)).shape == (0, 24)
    assert mxfp4_grouped_gemm(randn(2, 0, 256), weight).shape == (2, 0, 24)


@pytest.mark.gpu
@DTYPES
@pytest.mark.parametrize("rows", [4, 60, 200, 400, 1000, 5000])
def test_model_sizes_are_right_and_repeatable(rows, dtype):
    counts = torch.randint(8, (rows,)).bincount(minlength=8).tolist()
    arguments = randn(rows, 2880, dtype=dtype), checkpoint(8, 2880, 2880), ends(*counts)

    assert_same_bits(check(*arguments), check(*arguments))


@pytest.mark.gpu
@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("per_expert", [4, 16, 64, 100, 250])
def test_results_hold_while_programs_compete_for_the_tensor_cores(per_expert):
    counts = torch.randint(64, (64 * per_expert,)).bincount(minlength=64).tolist()
    x, weight, offs = randn(sum(counts), 2048), checkpoint(64, 1536, 2048), ends(*counts)
    want, packed = check(x, weight, offs), pack_mxfp4_weight(*weight)

    for _ in range(30):
        assert_same_bits(mxfp4_grouped_gemm(x, packed, offs), want)


@pytest.mark.gpu
def test_one_graph_serves_any_routing():
    weight, x, offs = checkpoint(4, 64, 128), randn(40, 128), ends(10, 10, 10, 10)
    packed = pack_mxfp4_weight(*weight)
    mxfp4_grouped_gemm(x, packed, offs)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = mxfp4_grouped_gemm(x, packed, offs)

    for counts in [(0, 0, 40, 0), (1, 1, 1, 37)]:
        offs.copy_(ends(*counts))
        graph.replay()

        assert_close(y, reference.mxfp4_grouped_gemm(x.float(), weight, offs), BF16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": random_bytes(2, 8, 32)}, "`weight` must come from `pack_mxfp4_weight`"),
        ({"x": randn(4, 64, dtype=F32)}, "`x` must have dtype"),
        ({"x": randn(4, 32)}, r"`x` must have shape \(M, 64\) with `offs`; got \(4, 32\)"),
        ({"x": randn(4, 64).to("meta")}, "`x` must be on"),
        ({"offs": None}, r"`x` must have shape \(2, M, 64\) without `offs`"),
        ({"offs": ends(0, 1, 3)}, r"`offs` must have shape \(2,\); got \(3,\)"),
        ({"offs": [1, 4]}, "`offs` must be a tensor"),
        ({"bias": randn(8)}, r"`bias` must have shape \(2, 8\)"),
    ],
)
def test_bad_input(change, message):
    weight = pack_mxfp4_weight(*checkpoint(2, 8, 64))

    with refused(message):
        mxfp4_grouped_gemm(**{"x": randn(4, 64), "weight": weight, "offs": ends(1, 3)} | change)
