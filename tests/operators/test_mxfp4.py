import ml_dtypes
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ntops_quant import mxfp4_dequant, mxfp4_quant
from ntops_quant.reference.formats import E2M1, pack_nibbles, unpack_nibbles
from tests.strategies import DTYPES, activations
from tests.support import (
    BF16,
    DEVICE,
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
    random_bytes,
    refused,
    ties_and_neighbours,
    transposed,
)

MODES = ["floor", "ceil", "even"]


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.usefixtures("tall_tiles")
def test_every_input_and_tie_against_ml_dtypes(dtype):
    x = ties_and_neighbours(torch.tensor(E2M1)) if dtype == F32 else every_finite_value(dtype)
    x = torch.nn.functional.pad(x[x.abs() < 8], (0, -int((x.abs() < 8).sum()) % 31)).view(-1, 31)
    x = torch.nn.functional.pad(x, (0, 1), value=4)  # This pins the scale to 1.
    packed, scales = mxfp4_quant(x)

    assert (scales == 127).all()
    assert_same_bits(packed, pack_nibbles(independent_codes(x, ml_dtypes.float4_e2m1fn)))


def test_every_code_under_every_scale_against_ml_dtypes():
    packed = pack_nibbles(torch.arange(32, device=DEVICE) % 16).expand(256, 16)
    scales = every_value(torch.uint8)[:, None]
    codes = independent_values(unpack_nibbles(packed).byte(), ml_dtypes.float4_e2m1fn)
    want = codes * independent_values(scales, ml_dtypes.float8_e8m0fnu)

    assert_same_bits(mxfp4_dequant(packed, scales.view(E8M0), out_dtype=F32), want)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.usefixtures("tall_tiles")
def test_every_input_under_each_scale_rule(dtype, mode):
    # The rules change at multiples of 32 in the bits, so the blocks end before, at and after those.
    x = torch.stack([every_finite_value(dtype).roll(-shift) for shift in range(3)])

    assert_matches_reference("mxfp4_quant", x, scale_mode=mode)


@pytest.mark.parametrize(
    ("mode", "want"), [("floor", [127] * 3), ("ceil", [127, 128, 128]), ("even", [127, 127, 128])]
)
def test_scale_rules(mode, want):
    x = torch.tensor([6, 6.5, 7, 0, torch.nan], device=DEVICE)[:, None].repeat(1, 32)
    x[-1, 1:] = 1

    assert mxfp4_quant(x, scale_mode=mode)[1].flatten().tolist() == [*want, 0, 255]


@given(activations(multiple=32), st.sampled_from(MODES), DTYPES)
def test_any_input(x, mode, dtype):
    packed, scales = assert_matches_reference("mxfp4_quant", x, scale_mode=mode)
    assert_matches_reference("mxfp4_dequant", transposed(packed), scales, out_dtype=dtype)


def test_far_rows():
    assert_matches_reference("mxfp4_quant", far_apart(randn(3, 64)))


def test_no_rows():
    assert mxfp4_dequant(*mxfp4_quant(randn(0, 256))).shape == (0, 256)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mxfp4_quant(randn(2, 48)), r"multiple of 32; got shape \(2, 48\)"),
        (lambda: mxfp4_quant(randn(2, 32), scale_mode="up"), "`scale_mode` must be one of"),
        (lambda: mxfp4_dequant(random_bytes(2, 24), random_bytes(2, 1)), "multiple of 16"),
        (lambda: mxfp4_dequant(random_bytes(2, 32), random_bytes(2, 1)), r"shape \(2, 2\)"),
        (lambda: mxfp4_dequant(random_bytes(2, 16), randn(2, 1)), "`scales` must have dtype"),
    ],
)
def test_bad_input(call, message):
    with refused(message):
        call()
