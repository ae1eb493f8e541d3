import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ntops_quant import e5m6_decode, e5m6_encode
from tests.strategies import DTYPES, activations
from tests.support import (
    BF16,
    DEVICE,
    F16,
    F32,
    assert_matches_reference,
    assert_same_bits,
    every_finite_value,
    every_value,
    far_apart,
    padded,
    randn,
    random_bytes,
    refused,
    ties_and_neighbours,
)

GRID = every_value(F16)[:0x7C00:16]  # Every finite code without a sign.


def at_scale_one(values):
    """Lay `values` out in rows whose last element pins the scale to 1."""
    rows = torch.nn.functional.pad(values.float(), (0, -len(values) % 1023)).view(-1, 1023)

    return torch.nn.functional.pad(rows, (0, 1), value=65024)


def round_trip(values):
    packed, scale = assert_matches_reference("e5m6_encode", at_scale_one(values))

    return e5m6_decode(packed, scale, out_dtype=F32)[:, :-1].flatten()[: len(values)]


def test_byte_order():
    packed, scale = e5m6_encode(torch.tensor([1.0, 2, 3, 4, 5, 6, -7, 65024], device=DEVICE))

    assert (bytes(packed.tolist()).hex(), scale.tolist()) == ("4200043c04454004bf07c760", [1])


def test_every_code_survives():
    values = torch.cat([GRID, -GRID]).float()

    assert_same_bits(round_trip(values), values)


@pytest.mark.usefixtures("tall_tiles")
def test_normal_ties_go_to_even_and_their_neighbours_to_the_nearest():
    normal = GRID[64:].float()
    low, high = normal[:-1], normal[1:]
    even = torch.where(torch.arange(len(low), device=DEVICE) % 2 == 0, low, high)
    want = torch.cat([low, even, high])

    assert_same_bits(round_trip(ties_and_neighbours(normal)), torch.cat([want, -want]))


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.usefixtures("tall_tiles")
def test_every_input(dtype):
    x = every_finite_value(dtype)
    assert_matches_reference("e5m6_encode", x.view(128, 512))
    x = x.float().clamp(-65024, 65024)

    assert ((round_trip(x) - x).abs() <= (x.abs() * 2**-7).clamp(min=2**-20)).all()


def test_any_bytes_decode():
    assert_matches_reference(
        "e5m6_decode", padded(random_bytes(9, 6000), 4), randn(9, 1, dtype=F32)
    )


@given(activations(multiple=8), st.booleans(), DTYPES)
def test_any_input(x, pow2, dtype):
    packed, scale = assert_matches_reference("e5m6_encode", x, pow2_scale=pow2)
    assert_matches_reference("e5m6_decode", packed, scale, out_dtype=dtype)


def test_wide_and_far_rows():
    packed, scale = assert_matches_reference("e5m6_encode", far_apart(randn(2, 70008)))
    assert_matches_reference("e5m6_decode", packed, scale)


def test_no_rows():
    packed, scale = e5m6_encode(randn(0, 256))

    assert (packed.shape, scale.shape, e5m6_decode(packed, scale).shape) == (
        (0, 384),
        (0, 1),
        (0, 256),
    )


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (e5m6_encode, [randn(2, 12)], r"multiple of 8; got shape \(2, 12\)"),
        (e5m6_encode, [randn(2, 8).double()], "`x` must have dtype"),
        (e5m6_decode, [random_bytes(2, 16), randn(2, 1, dtype=F32)], "multiple of 12"),
        (
            e5m6_decode,
            [random_bytes(2, 12), randn(2, dtype=F32)],
            r"`scale` must have shape \(2, 1\)",
        ),
        (e5m6_decode, [random_bytes(2, 13)[:, 1:], randn(2, 1, dtype=F32)], "4-byte boundaries"),
    ],
)
def test_bad_input(function, arguments, message):
    with refused(message):
        function(*arguments)
