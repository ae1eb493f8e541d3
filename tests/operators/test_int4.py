import ml_dtypes
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ntops_quant import int4_dequant, int4_quant, tuning
from ntops_quant.reference.formats import unpack_nibbles
from tests.strategies import DTYPES, activations
from tests.support import (
    BF16,
    DEVICE,
    F16,
    F32,
    assert_matches_reference,
    assert_same_bits,
    every_value,
    far_apart,
    independent_values,
    randn,
    random_bytes,
    refused,
    ties_and_neighbours,
)

ENCODINGS = ["signed", "offset8"]


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


def test_every_code_against_ml_dtypes():
    packed = every_value(torch.uint8)
    want = independent_values(unpack_nibbles(packed).byte(), ml_dtypes.int4)

    assert_same_bits(int4_dequant(packed, ones(4), cols=512, out_dtype=F32), want)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("scale", [1, 0.37, 1e-40, 1e37])
@pytest.mark.usefixtures("tall_tiles")
def test_every_input(dtype, scale):
    assert_matches_reference("int4_quant", every_value(dtype).view(512, 128), ones(512, 1) * scale)


@pytest.mark.parametrize("size", [1e-42, 1e-20, 1, 1e37])
@pytest.mark.usefixtures("tall_tiles")
def test_division_is_exact_beside_ties(size):
    scale = (torch.rand(200, 1, device=DEVICE) + 0.5) * size

    assert_matches_reference("int4_quant", ties_and_neighbours(torch.arange(10)) * scale, scale)


@pytest.mark.parametrize(
    ("encoding", "payload"), [("signed", "208277000f"), ("offset8", "a80aff8807")]
)
def test_bytes_padding_and_alignment(encoding, payload):
    x = torch.tensor([0.5, 1.5, 2.5, -9, 7.5, torch.inf, torch.nan, 0, -1], device=DEVICE)
    packed, _ = int4_quant(x.expand(3, 9), ones(3, 1), encoding=encoding)

    assert (packed.shape, packed.stride(0), packed.data_ptr() % 64) == ((3, 64), 64, 0)
    assert bytes(packed[2].tolist()).hex() == payload.ljust(128, "0")


@given(
    activations(), st.sampled_from([-1, 2, 32, 96, 128, 256]), st.sampled_from(ENCODINGS), DTYPES
)
def test_any_input(x, size, encoding, dtype):
    options = {"group_size": size, "encoding": encoding}
    packed, scale = assert_matches_reference("int4_quant", x, **options)
    options |= {"cols": x.shape[-1], "out_dtype": dtype}

    for codes in (packed, packed[..., : -(-x.shape[-1] // 2)].contiguous()):
        assert_matches_reference("int4_dequant", codes, scale, **options)


@pytest.mark.parametrize("block", [1, 2, 4, 8])
def test_each_group_has_its_own_scale_in_any_tile(block, monkeypatch):
    monkeypatch.setattr(tuning, "cast", lambda *_: tuning.CastTiles(block, 128, warps=1))
    assert_matches_reference("int4_quant", randn(4, 1024))


def test_wide_and_far_rows():
    options = {"group_size": -1, "encoding": "offset8"}
    packed, scale = assert_matches_reference("int4_quant", far_apart(randn(2, 70001)), **options)
    assert_matches_reference("int4_dequant", packed, scale, cols=70001, **options)


def test_no_rows():
    assert int4_dequant(*int4_quant(randn(0, 255)), cols=255).shape == (0, 255)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: int4_quant(randn(2, 64), group_size=3), "`group_size` must be even"),
        (lambda: int4_quant(randn(2, 64), encoding="unsigned"), "`encoding` must be one of"),
        (lambda: int4_quant(randn(2, 200), ones(2, 1)), r"`scale` must have shape \(2, 2\)"),
        (lambda: int4_dequant(random_bytes(2, 64), ones(2, 2), cols=200), "have 100 bytes a row"),
        (lambda: int4_dequant(random_bytes(2, 128), ones(2, 1), cols=100), "have 50 bytes a row"),
        (
            lambda: int4_dequant(random_bytes(2, 64), ones(2, 1), cols=0),
            "`cols` must be a positive",
        ),
        (lambda: int4_dequant(random_bytes(2, 64), ones(2), cols=128), "`scale` must have shape"),
    ],
)
def test_bad_input(call, message):
    with refused(message):
        call()
