import pytest
import torch

import ntops_quant as nq
from ntops_quant import reference
from ntops_quant.reference.formats import E2M1
from tests.support import (
    BF16,
    DEVICE,
    E4M3,
    F16,
    F32,
    assert_matches_reference,
    assert_same_bits,
    padded,
    randn,
    random_bytes,
    refused,
    ties_and_neighbours,
    transposed,
)


def checkpoint(*shape, parts=()):
    *rows, k = shape
    scales = random_bytes(*rows, k // 16).view(E4M3)

    return random_bytes(*rows, k // 2), scales, torch.rand(parts, device=DEVICE) + 0.5


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_quant_finds_the_global_scale(dtype):
    x = randn(2, 5, 48, dtype=dtype) * torch.logspace(-7, 0, 5, device=DEVICE)[:, None].to(dtype)
    x[0, 0, :16] = 0

    assert_matches_reference("nvfp4_quant", padded(x))
    assert assert_matches_reference("nvfp4_quant", x[0, 0, :16])[2] == 1


@pytest.mark.parametrize("shape", [(), (2,), (2, 3)])
def test_each_run_of_rows_has_its_global_scale(shape):
    given = torch.rand(shape, device=DEVICE) / 1000
    tensors = assert_matches_reference("nvfp4_quant", randn(2, 6, 32), given)

    assert_matches_reference("nvfp4_dequant", *tensors, out_dtype=F32)


def test_ties_go_to_the_even_code():
    values = ties_and_neighbours(torch.tensor(E2M1))[:, None].expand(-1, 16).clone()
    values[:, 0] = 6

    assert_matches_reference("nvfp4_quant", values, torch.ones((), device=DEVICE))


def test_a_nan_is_kept():
    x = randn(2, 32)
    x[1, 3] = torch.nan
    tensors = nq.nvfp4_quant(x)
    y = nq.linear(randn(1, 32), nq.pack_nvfp4_weight(*tensors))

    assert nq.nvfp4_dequant(*tensors).isnan().sum(1).tolist() == [0, 16]
    assert y.isnan().tolist() == [[False, True]]


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("rows", [16, pytest.param(256, marks=pytest.mark.gpu)])
def test_the_gemm_decodes_every_code_under_every_scale_exactly(dtype, rows):
    bytes_ = torch.arange(256, device=DEVICE).byte()
    scales = bytes_[bytes_ & 0x7F != 0x7F][:, None].repeat(1, rows // 16).view(E4M3)
    packed = (torch.arange(0, 16, 2, device=DEVICE) * 17 + 16).byte().repeat(254, rows // 16)
    tensors = packed, scales, torch.ones((), device=DEVICE)
    y = nq.linear(torch.eye(rows, dtype=dtype, device=DEVICE), nq.pack_nvfp4_weight(*tensors))

    assert torch.equal(y.T.float(), reference.nvfp4_dequant(*tensors, out_dtype=F32))


@pytest.mark.parametrize(
    ("shape", "parts"),
    [((1, 16), ()), ((18, 80), (3,)), ((3, 20, 64), (3,)), ((2, 32, 144), (2, 2))],
)
def test_unpack_returns_the_checkpoint(shape, parts):
    tensors = checkpoint(*shape, parts=parts)
    weight = nq.pack_nvfp4_weight(*map(transposed, tensors[:2]), tensors[2])
    blank = nq.pack_nvfp4_weight(*checkpoint(*shape, parts=parts))
    blank.load_state_dict(weight.state_dict())

    assert weight.shape == shape

    for twin in (weight, blank, nq.PackedWeight.from_tensors(*weight.as_tensors())):
        for got, want in zip(nq.unpack_nvfp4_weight(twin), tensors, strict=True):
            assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (checkpoint(4, 32, parts=(3,)), r"`global_scale` must have no axis.*got shape \(3,\)"),
        (checkpoint(2, 4, 32, parts=(4,)), r"the axes \(2,\)"),
        (checkpoint(4, 24), "`packed` must have a width that is a positive multiple of 8"),
        ((*checkpoint(4, 32)[:2], 1.0), "`global_scale` must be a tensor"),
        ((random_bytes(4, 16), random_bytes(4, 2), None), "`scales` must have dtype"),
    ],
)
@pytest.mark.parametrize("function", [nq.pack_nvfp4_weight, nq.nvfp4_dequant])
def test_bad_checkpoint(function, tensors, message):
    with refused(message):
        function(*tensors)
