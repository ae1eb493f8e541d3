import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ntops_quant
from ntops_quant import fake_quant, fake_quant_fp8, reference
from tests.strategies import FORMATS, activations
from tests.support import BF16, DEVICE, F16, F32, every_value, randn, refused, ties_and_neighbours


def value_and_gradient(function, x, grad, *arguments, **options):
    x = x.detach().requires_grad_()
    y = function(x, *arguments, **options)

    return y.detach(), torch.autograd.grad(y, x, grad)[0]


def check(name, x, *arguments, **options):
    grad = torch.randn_like(x)
    got, want = (
        value_and_gradient(getattr(side, name), x, grad, *arguments, **options)
        for side in (ntops_quant, reference)
    )

    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def scalar(value, dtype=F32):
    return torch.tensor([value], dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.usefixtures("tall_tiles")
def test_every_input(dtype):
    check("fake_quant", every_value(dtype), scalar(0.37), scalar(3, torch.int32), qmin=0, qmax=255)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.usefixtures("tall_tiles")
def test_every_input_in_fp8(dtype, fmt):
    check("fake_quant_fp8", every_value(dtype), scalar(0.37), fmt=fmt)


def test_ties_against_torch():
    x = ties_and_neighbours(torch.arange(12)) * 0.3
    grad, scale = torch.randn_like(x), scalar(0.3)
    got = value_and_gradient(fake_quant, x, grad, scale)
    want = value_and_gradient(
        torch.fake_quantize_per_tensor_affine, x, grad, scale.item(), 0, -8, 7
    )

    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_the_gradient_follows_the_rounded_value_and_skips_the_scale():
    x = torch.tensor([7.4, -8.5, 7.5, -8.6], device=DEVICE, requires_grad=True)
    scale = scalar(1).requires_grad_()
    fake_quant(x, scale, 0).sum().backward()

    assert (x.grad.tolist(), scale.grad) == ([1, 1, 0, 0], None)


def test_the_fp8_gradient_stops_beyond_the_largest_value():
    x = torch.tensor([896, -896, 896.0001], device=DEVICE, requires_grad=True)
    fake_quant_fp8(x, 2.0).sum().backward()

    assert x.grad.tolist() == [1, 1, 0]


@given(activations(), st.sampled_from([0, 1, -1, -2]), st.booleans())
def test_per_channel(x, axis, shifted):
    channels = x.shape[axis]
    scale = (
        (torch.rand(2 * channels, device=DEVICE) + 0.1)[::2] * x.abs().max().clamp(1e-4, 1e4) / 8
    )
    zero_point = torch.randint(-3, 4, (channels,), device=DEVICE) if shifted else None

    check("fake_quant", x, scale, zero_point, axis=axis)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((5,), 0),
        ((1, 32), 0),
        ((3, 1), 1),
        ((3, 32), 0),
        ((3, 32), 1),
        ((2, 3, 32), 0),
        ((2, 3, 32), 1),
        ((2, 3, 2, 16), 1),
        ((2, 3, 2, 5), 1),
    ],
)
def test_each_way_to_lay_out_channels(shape, axis):
    scale = torch.rand(shape[axis], device=DEVICE) / 4 + 0.1
    zero_point = torch.randint(-3, 4, scale.shape, device=DEVICE)

    check("fake_quant", randn(*shape), scale, zero_point, axis=axis)


@given(activations(), FORMATS)
def test_any_layout_in_fp8(x, fmt):
    check("fake_quant_fp8", x, scalar(0.01), fmt=fmt)


def test_no_rows():
    y, grad = value_and_gradient(fake_quant, randn(0, 256), randn(0, 256), 1.0)

    assert y.shape == grad.shape == (0, 256)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fake_quant(randn(2, 3).int(), 1.0), "`x` must have dtype"),
        (lambda: fake_quant(randn(2, 3), randn(2, dtype=F32)), "`scale` must have one element"),
        (lambda: fake_quant(randn(2, 3), randn(2, dtype=F32), axis=1), r"shape \(3,\) for axis 1"),
        (lambda: fake_quant(randn(2, 3), 1.0, axis=2), "`axis` must be an axis of `x`"),
        (lambda: fake_quant(randn(2, 3), 1.0, 0.5), "`zero_point` must be a tensor or a number"),
        (lambda: fake_quant(randn(2, 3), 1.0, qmin=7, qmax=-8), "must be integers in order"),
        (lambda: fake_quant_fp8(randn(2, 3), 1.0, fmt="int"), "`fmt` must be one of"),
    ],
)
def test_bad_input(call, message):
    with refused(message):
        call()
