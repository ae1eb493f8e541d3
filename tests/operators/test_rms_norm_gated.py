import pytest
import torch

from ntops_quant import reference, rms_norm_gated
from tests.support import (
    BF16,
    F16,
    F32,
    FLOAT64,
    assert_close,
    assert_same_bits,
    far_apart,
    padded,
    randn,
    transposed,
)


def check(x, weight, z=None, **options):
    before = x.clone()
    got = rms_norm_gated(x, weight, z, **options)
    want = reference.rms_norm_gated(x.float(), weight, z, **options)

    if options.get("residual") is not None:
        (got, residual_out), (want, summed) = got, want
        assert_same_bits(residual_out, summed)

    assert_close(got, want, x.dtype, atol=1e-5)
    assert_same_bits(x, before)


@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
@pytest.mark.parametrize("norm_before_gate", [True, False])
@pytest.mark.parametrize("extras", [False, True])
def test_variants(activation, norm_before_gate, extras):
    options = {"bias": randn(192), "residual": randn(19, 192), "group_size": 96} if extras else {}
    options |= {"activation": activation, "norm_before_gate": norm_before_gate}

    check(randn(19, 192), randn(192), randn(19, 192), **options)


@pytest.mark.parametrize(
    ("dtype", "other", "parameters"),
    [(F16, F32, BF16), (F32, BF16, torch.float64 if FLOAT64 else F32), (BF16, F16, F32)],
)
def test_dtypes_mix(dtype, other, parameters):
    weight, bias = randn(2, 128, dtype=parameters)
    z, residual = randn(2, 5, 128, dtype=other)

    check(randn(5, 128, dtype=dtype), weight, z, bias=bias, residual=residual, activation="silu")


@pytest.mark.parametrize("width", [1, 7, 128, 1025, 7168])
def test_no_gate(width):
    check(randn(3, width), randn(width), eps=1e-2)


@pytest.mark.parametrize("norm_before_gate", [True, False])
def test_group_wider_than_a_tile(norm_before_gate):
    x, z, residual = randn(3, 2, 80000)

    check(
        x, randn(80000), z, residual=residual, group_size=40000, norm_before_gate=norm_before_gate
    )


@pytest.mark.parametrize(("norm_before_gate", "value"), [(False, 1.0), (True, 1.7616)])
def test_groups_are_normalised_apart(norm_before_gate, value):
    x = torch.ones_like(randn(2, 256))
    weight, z = x[0].clone(), x * 2
    x[:, 128:] = 100
    y = rms_norm_gated(x, weight, z, group_size=128, norm_before_gate=norm_before_gate)

    assert_close(y, torch.full_like(x, value, dtype=F32), BF16)


def test_extreme_gates_and_a_zero_row():
    x, z = randn(2, 3, 8, dtype=F32)
    x[1] = 0
    z[:] = torch.tensor([-1e30, -200, -80, -20, 0, 20, 200, 1e30])
    y = rms_norm_gated(x, x[0], z)

    torch.testing.assert_close(y, reference.rms_norm_gated(x, x[0], z), rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (2, 1, 3, 2, 64)])
@pytest.mark.parametrize("layout", [torch.clone, padded])
def test_leading_axes(shape, layout):
    check(randn(*shape), randn(64), layout(randn(*shape)), residual=randn(*shape))


def test_any_strides():
    x, z = transposed(randn(9, 40)), randn(1, 40).expand(9, 40)

    check(x, randn(80)[::2], z, residual=padded(randn(9, 40), 5))


def test_rows_beyond_32_bit_offsets():
    check(far_apart(randn(3, 64)), randn(64), randn(3, 64))


def test_a_row_does_not_depend_on_its_batch():
    x, z, weight = randn(300, 128), randn(300, 128), randn(128)
    x[6:20] = torch.nan

    assert_same_bits(rms_norm_gated(x[5:6], weight, z[5:6]), rms_norm_gated(x, weight, z)[5:6])


def test_no_rows():
    y, residual_out = rms_norm_gated(randn(0, 256), randn(256), residual=randn(0, 256, dtype=F32))

    assert (y.shape, y.dtype) == ((0, 256), BF16)
    assert (residual_out.shape, residual_out.dtype) == ((0, 256), F32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "`x` must be a tensor; got list"),
        ({"x": randn(2, 8).int()}, TypeError, "`x` must have dtype .*; got torch.int32"),
        ({"x": randn()}, ValueError, "`x` must have at least one axis"),
        ({"weight": randn(7)}, ValueError, r"`weight` must have shape \(8,\); got \(7,\)"),
        ({"weight": randn(8).to("meta")}, ValueError, "`weight` must be on .*; got meta"),
        ({"z": randn(1, 8)}, ValueError, r"`z` must have shape \(2, 8\)"),
        ({"bias": randn(1, 8)}, ValueError, "`bias` must have shape"),
        ({"residual": randn(2, 4)}, ValueError, "`residual` must have shape"),
        ({"group_size": 3}, ValueError, "`group_size` must be a positive divisor of .* 8; got 3"),
        ({"group_size": 0}, ValueError, "`group_size`"),
        ({"activation": "gelu"}, ValueError, "`activation` must be one of .*; got 'gelu'"),
        ({"eps": -1.0}, ValueError, "`eps`"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        rms_norm_gated(**{"x": randn(2, 8), "weight": randn(8)} | change)


def test_a_norm_needs_no_weight():
    x, z = randn(2, 5, 96)
    want = rms_norm_gated(x, torch.ones_like(x[0]), z)
    compiled = torch.compile(
        lambda: rms_norm_gated(x, None, z), fullgraph=True, backend="aot_eager"
    )

    check(x, None, z, bias=randn(96))
    assert_same_bits(rms_norm_gated(x, None, z), want)
    assert_same_bits(compiled(), want)
