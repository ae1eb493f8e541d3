import ml_dtypes
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ntops_quant
from ntops_quant import reference, runtime
from ntops_quant.reference import formats
from tests.strategies import DTYPES, FORMATS, activations
from tests.support import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    assert_matches_reference,
    assert_same_bits,
    every_finite_value,
    every_value,
    far_apart,
    independent_codes,
    independent_values,
    randn,
    refused,
    ties_and_neighbours,
    transposed,
)

INDEPENDENT = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
TORCH = {"e4m3": E4M3, "e5m2": E5M2}
EACH_FORMAT = pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
CASTS = [f"fp8_quant_per_{unit}" for unit in ("tensor", "token", "group", "block")]
SIZES = st.sampled_from([-1, 1, 3, 32, 100, 128])


def scalar(value):
    return torch.tensor([value], dtype=F32, device=DEVICE)


def ties(fmt):
    grid = every_value(TORCH[fmt])[:128].float()

    return ties_and_neighbours(grid[grid.isfinite()])


@EACH_FORMAT
@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.usefixtures("tall_tiles")
def test_every_input_and_tie_against_ml_dtypes(fmt, dtype):
    x = ties(fmt) if dtype == F32 else every_value(dtype)
    q, _ = ntops_quant.fp8_quant_per_tensor(x, 1.0, fmt=fmt)

    assert_same_bits(q, independent_codes(x, INDEPENDENT[fmt]).view(TORCH[fmt]))


@EACH_FORMAT
@pytest.mark.usefixtures("both_paths")
def test_every_code_against_ml_dtypes(fmt):
    q = every_value(TORCH[fmt])
    y = ntops_quant.fp8_dequant(q, scalar(1), out_dtype=F32)

    assert_same_bits(y, independent_values(q, INDEPENDENT[fmt]))


@pytest.mark.usefixtures("both_paths")
@pytest.mark.usefixtures("tall_tiles")
def test_half_away():
    x = torch.cat([every_finite_value(BF16).float(), ties("e4m3"), scalar(torch.inf)])
    assert_matches_reference("fp8_quant_per_tensor", x, scalar(1), rounding="half_away")

    x = torch.tensor([1.0625, -1.0625, 1.9 * 2**-10, 7.9 * 2**-9, -0.0, -1e-9, 1e9], device=DEVICE)
    q, _ = ntops_quant.fp8_quant_per_tensor(x, 1, rounding="half_away")

    assert q.view(torch.uint8).tolist() == [0x39, 0xB9, 0x00, 0x07, 0x00, 0x80, 0x7E]


@EACH_FORMAT
@pytest.mark.parametrize("cast", CASTS[1:])
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.usefixtures("tall_tiles")
def test_every_input_under_dynamic_scales(cast, dtype, fmt):
    assert_matches_reference(cast, every_finite_value(dtype).view(128, 512), fmt=fmt)


@EACH_FORMAT
@pytest.mark.parametrize("size", [1e-21, 1e-3, 1, 1e33])
@pytest.mark.usefixtures("tall_tiles")
def test_division_is_exact_beside_ties(fmt, size):
    x = ties(fmt)
    x = torch.cat([x, scalar(torch.finfo(TORCH[fmt]).max)]) * (randn(64, 1, dtype=F32) * size)

    assert_matches_reference("fp8_quant_per_group", x, group_size=-1, fmt=fmt, eps=1e-18)


@given(activations(), FORMATS, st.sampled_from([None, 0.013, 7.0]))
def test_per_tensor(x, fmt, scale):
    q, scale = assert_matches_reference("fp8_quant_per_tensor", x, scale and scalar(scale), fmt=fmt)
    assert_matches_reference("fp8_dequant", q, scale)


@given(activations(), FORMATS, st.sampled_from([None, 1e-9, 2.5]), DTYPES)
def test_per_token(x, fmt, bound, dtype):
    bound = bound and scalar(bound)
    q, scale = assert_matches_reference("fp8_quant_per_token", x, fmt=fmt, scale_ub=bound)
    assert_matches_reference("fp8_dequant", q, scale, block=(1, -1), out_dtype=dtype)


@given(activations(), FORMATS, SIZES, st.booleans())
def test_per_group(x, fmt, size, pow2):
    options = {"fmt": fmt, "group_size": size, "pow2_scale": pow2}
    q, scale = assert_matches_reference("fp8_quant_per_group", x, **options)
    assert_matches_reference("fp8_dequant", transposed(q), transposed(scale), block=(1, size))


@given(
    activations(),
    FORMATS,
    st.sampled_from([-1, 2, 3, 128]),
    SIZES.filter(lambda s: s not in (1, 3)),
    st.booleans(),
)
def test_per_block(x, fmt, height, width, pow2):
    options = {"fmt": fmt, "block": (height, width), "pow2_scale": pow2}
    q, scale = assert_matches_reference("fp8_quant_per_block", x, **options)
    assert_matches_reference("fp8_dequant", q, scale, block=(height, width))


@pytest.mark.parametrize("cast", CASTS)
def test_rows_and_blocks_wider_than_a_tile(cast):
    x = randn(2, 70001)
    x[1, -1] = 9
    options = {"group": {"group_size": 40000}, "block": {"block": (-1, 40000)}}

    assert_matches_reference(cast, x, **options.get(cast.rpartition("_")[2], {}))


def test_more_tiles_than_searching_programs(monkeypatch):
    monkeypatch.setattr("ntops_quant.layers.cast.MOST_MAXIMA", 4)
    x = randn(19, 1024)
    x[-1, -1] = -50

    assert_matches_reference("fp8_quant_per_tensor", x)


def test_more_than_a_few_maxima(monkeypatch):
    monkeypatch.setattr("ntops_quant.tuning.FEW_MAXIMA", 2)
    x = randn(9, 1024)
    x[-1, -1] = -50

    assert_matches_reference("fp8_quant_per_tensor", x)


@pytest.mark.parametrize("cast", CASTS)
def test_zeros_and_far_rows(cast):
    x = randn(3, 256)
    x[0] = 0

    for values in (far_apart(x), x * 0):
        q, scale = assert_matches_reference(cast, values)

        assert (scale > 0).all()
        assert not q[0].float().any()


def test_a_zero_static_scale_gives_zero_bytes_and_is_not_overwritten():
    zero = scalar(0)
    q, scale = ntops_quant.fp8_quant_per_tensor(randn(5), zero)

    assert (q.view(torch.uint8).tolist(), scale.item(), zero.item()) == ([0] * 5, 1, 0)


@pytest.mark.parametrize("cast", [*CASTS[1:3], "silu_mul_fp8"])
def test_nan_rows_leave_the_others_alone(cast):
    x = randn(8, 256)
    x[3:6], x[6:] = torch.nan, torch.inf
    function = getattr(ntops_quant, cast)

    for got, want in zip(function(x), function(x[:3]), strict=True):
        assert_same_bits(got[:3], want)


@pytest.mark.parametrize("cast", [*CASTS, "silu_mul_fp8"])
def test_no_rows(cast):
    q, scale = getattr(ntops_quant, cast)(randn(0, 256))
    block = {"tensor": (-1, -1), "token": (1, -1), "block": (128, 128)}.get(cast[14:], (1, 128))

    assert (q.dtype, scale.dtype) == (E4M3, F32)
    assert ntops_quant.fp8_dequant(q, scale, block=block).shape == (
        0,
        128 if "silu" in cast else 256,
    )


@pytest.mark.parametrize(("rows", "height"), [(3, 2**31), (130, -1), (130, 200), (130, 130)])
def test_a_block_as_tall_as_the_matrix_or_taller(rows, height):
    x = randn(2, rows, 40)
    q, scale = ntops_quant.fp8_quant_per_block(x, block=(height, 32))
    y = ntops_quant.fp8_dequant(q, scale, block=(height, 32))

    for got, want in zip((q, scale), reference.fp8_quant_per_block(x, block=(-1, 32)), strict=True):
        assert_same_bits(got, want)

    assert_same_bits(y, reference.fp8_dequant(q, scale, block=(-1, 32)))


def test_one_axis_and_none():
    assert_matches_reference("fp8_quant_per_tensor", randn())
    q, scale = assert_matches_reference("fp8_quant_per_group", randn(200))
    assert_matches_reference("fp8_dequant", q, scale, block=(1, 128))


@pytest.mark.parametrize(
    ("layout", "dtype", "strides"),
    [
        ("column", F32, (1, 5)),
        ("tma", F32, (1, 8)),
        ("row", torch.uint8, (2, 1)),
        ("tma", E8M0, (1, 16)),
    ],
)
@pytest.mark.parametrize(("cast", "block"), [(CASTS[2], (1, 128)), (CASTS[3], (128, 128))])
def test_scale_layouts(cast, block, layout, dtype, strides):
    x, function = randn(4 * block[0] + 1, 136), getattr(ntops_quant, cast)
    q, scale = function(x, pow2_scale=True, scale_layout=layout, scale_dtype=dtype)
    want = getattr(reference, cast)(x, pow2_scale=True)

    assert (scale.dtype, scale.stride()) == (dtype, strides)
    assert_same_bits(q, want[0])
    assert_same_bits(
        ntops_quant.fp8_dequant(q, scale, block=block), reference.fp8_dequant(*want, block=block)
    )


@pytest.mark.parametrize(
    ("shape", "size", "pow2"), [((2, 3, 600), 128, False), ((5, 256), 64, True)]
)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_silu_mul_gives_the_unfused_bytes(shape, size, pow2, dtype):
    x = randn(*shape, dtype=dtype) * 3

    assert_matches_reference("silu_mul_fp8", x, group_size=size, pow2_scale=pow2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_silu_is_torchs_for_every_input(dtype):
    """With groups of one, each scale carries all the bits of its product."""
    gate = every_finite_value(dtype).view(256, 256)
    x = torch.cat([gate, torch.ones_like(gate)], 1)

    if runtime.target_of(x.device).ptx:
        assert_matches_reference("silu_mul_fp8", x, group_size=1)
    else:
        # The portable exponential is approximate, so a rare SiLU rounds to its neighbour.
        got, want = (side.silu_mul_fp8(x, group_size=1)[1] for side in (ntops_quant, reference))

        assert (got != want).sum() <= 16
        torch.testing.assert_close(got, want, rtol=torch.finfo(dtype).eps, atol=2**-24 / 448)


def cast_by_reciprocal(x, scale):
    """The per-group cast of vLLM 0.35 and 0.36."""
    inverse = formats.per_element(formats.divide(1.0, scale), x.shape, (1, 128))

    return formats.to_fp8(x.float() * inverse, "e4m3")


def test_a_group_is_divided_and_so_rarely_one_step_from_vllms():
    x = randn(16, 4096)
    q, scale = assert_matches_reference("fp8_quant_per_group", x)
    steps = q.view(torch.uint8).int() - cast_by_reciprocal(x, scale).view(torch.uint8).int()

    assert steps.abs().max() == 1
    assert steps.count_nonzero() < 0.001 * x.numel()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_bytes_equal_vllms(dtype):
    ops = pytest.importorskip("vllm._custom_ops")
    utils = pytest.importorskip("vllm.model_executor.layers.quantization.utils.fp8_utils")
    x = randn(2048, 7168, dtype=dtype) * randn(2048, 1, dtype=dtype).exp()
    x[7] = 0
    scale, bound = scalar(0.0137), scalar(3)
    pairs = [
        (ntops_quant.fp8_quant_per_tensor(x), ops.scaled_fp8_quant(x)),
        (ntops_quant.fp8_quant_per_tensor(x, scale), ops.scaled_fp8_quant(x, scale)),
        *(
            (
                ntops_quant.fp8_quant_per_token(x, scale_ub=ub),
                ops.scaled_fp8_quant(x, scale_ub=ub, use_per_token_if_dynamic=True),
            )
            for ub in (None, bound)
        ),
        (
            ntops_quant.fp8_quant_per_group(x, pow2_scale=True),
            utils.per_token_group_quant_fp8(x, 128, use_ue8m0=True),
        ),
    ]

    product = x.new_empty(2048, 3584)
    torch.ops._C.silu_and_mul(product, x)
    pairs += [(ntops_quant.silu_mul_fp8(x), ntops_quant.fp8_quant_per_group(product))]

    for (q, scale), (their_q, their_scale) in pairs:
        assert_same_bits(scale, their_scale)
        assert_same_bits(q, their_q)

    # By group, vLLM multiplies by the scale's reciprocal. That alone sets the codes apart.
    _, scale = assert_matches_reference("fp8_quant_per_group", x)
    their_q, their_scale = utils.per_token_group_quant_fp8(x, 128, use_ue8m0=False)
    assert_same_bits(scale, their_scale)
    assert_same_bits(their_q, cast_by_reciprocal(x, scale))


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        (CASTS[0], [randn(4).int()], {}, "`x` must have dtype"),
        (CASTS[0], [randn(4), randn(2, dtype=F32)], {}, "`scale` must have one element"),
        (CASTS[0], [randn(4), randn(1)], {}, "`scale` must have dtype torch.float32"),
        (CASTS[0], [randn(4), "1"], {}, "`scale` must be a tensor or a number"),
        (CASTS[0], [randn(4)], {"fmt": "e3m4"}, "`fmt` must be one of 'e4m3', 'e5m2'"),
        (CASTS[0], [randn(4)], {"fmt": "e5m2", "rounding": "half_away"}, "`fmt` must be 'e4m3'"),
        (CASTS[0], [randn(4)], {"rounding": "up"}, "`rounding` must be one of"),
        (CASTS[1], [randn(4, 0)], {}, "`x` must have a positive width"),
        (CASTS[1], [randn(4)], {"scale_ub": randn(2, dtype=F32)}, "`scale_ub` must have one"),
        (CASTS[2], [randn(4)], {"group_size": 0}, "`group_size` must be a positive integer"),
        (CASTS[2], [randn(4)], {"eps": 0}, "`eps` must be a number"),
        (CASTS[2], [randn(4)], {"scale_layout": "col"}, "`scale_layout` must be one of"),
        (CASTS[2], [randn(4)], {"scale_dtype": torch.uint8}, "unless `pow2_scale` is set"),
        (CASTS[3], [randn(4)], {}, "`x` must have two axes"),
        (CASTS[3], [randn(4, 4)], {"block": (128,)}, "`block` must be two integers"),
        ("silu_mul_fp8", [randn(4, 7)], {}, "multiple of 2; got shape .4, 7"),
        ("fp8_dequant", [randn(4), scalar(1)], {}, "`q` must have dtype"),
        ("fp8_dequant", [randn(4, 8, dtype=E4M3), randn(4, 1, dtype=F32)], {}, r"shape \(1, 1\)"),
        ("fp8_dequant", [randn(4, 8, dtype=E4M3), scalar(1)], {"block": (1, 4)}, r"shape \(4, 2\)"),
    ],
)
def test_bad_input(name, arguments, options, message):
    with refused(message):
        getattr(ntops_quant, name)(*arguments, **options)
