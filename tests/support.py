"""Inputs and comparisons that the tests share."""

import functools
import inspect
import re

import ml_dtypes
import numpy as np
import pytest
import torch

import ntops_quant
from benchmarks.harness import float64
from ntops_quant import reference
from ntops_quant.runtime import compat

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E8M0 = compat.E8M0 or torch.uint8  # An old Torch has only the bytes.

_RTOL = {BF16: 2**-7, F16: 2**-10, F32: 1e-5}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def move_references_to_the_cpu(replace=setattr):
    """Only the products need this, and they write to none of their arguments."""
    for name in filter(re.compile("(gemm|linear|moe)$").search, reference.__all__):
        function = getattr(reference, name)
        moved = functools.partial(float64.on_cpu, function, DEVICE)
        replace(reference, name, functools.update_wrapper(moved, function))


if not (FLOAT64 := float64.works(torch.empty(0, device=DEVICE))):
    move_references_to_the_cpu()


def randn(*shape, dtype=BF16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE)


def checkpoint(experts, n, k, low=118, high=126):
    return random_bytes(experts, n, k // 32, 16), random_bytes(
        experts, n, k // 32, low=low, high=high
    )


def every_value(dtype):
    """Return each bit pattern of an 8- or 16-bit float."""
    patterns = torch.arange(256**dtype.itemsize, device=DEVICE)

    return patterns.to(_BITS[dtype.itemsize]).view(dtype)


def padded(tensor, extra=16):
    """Copy `tensor` into a view of a larger buffer whose other bytes are all ones: NaN."""
    shape = [size + 1 for size in tensor.shape[:-1]] + [tensor.shape[-1] + extra]
    buffer = torch.full(shape, -1, device=DEVICE).to(_BITS[tensor.itemsize]).view(tensor.dtype)

    return buffer[tuple(map(slice, tensor.shape))].copy_(tensor)


def transposed(tensor):
    """Return the same values with the last two axes swapped in memory."""
    return padded(tensor.mT, 3).mT


def far_apart(tensor):
    """Copy a tensor into a view whose last row starts beyond element 2^31."""
    stride = -(-(2**31) // (len(tensor) - 1) // 16) * 16 + 16
    row = tensor[0].contiguous()
    buffer = torch.empty(stride * (len(tensor) - 1) + row.numel(), dtype=row.dtype, device=DEVICE)

    return buffer.as_strided(tensor.shape, (stride, *row.stride())).copy_(tensor)


def signature(function):
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]


def refused(message):
    """Expect `TypeError` for a wrong type or dtype, and `ValueError` for anything else."""
    of_type = re.search("have dtype|be a tensor|be a number; got|come from", message)

    return pytest.raises(TypeError if of_type else ValueError, match=message)


def as_e8m0(powers_of_two):
    return (powers_of_two.log2() + 127).byte().view(E8M0)


def assert_close(got, want, dtype, atol=2**-12):
    """Allow each element one rounding, and `atol` of the result's RMS."""
    assert got.dtype == dtype

    if not float64.works(got):
        got, want = got.cpu(), want.cpu()

    rms = want.double().square().nanmean().sqrt().item()
    torch.testing.assert_close(
        got.double(), want.double(), rtol=_RTOL[dtype], atol=atol * rms, equal_nan=True
    )


def assert_same_bits(got, want):
    """Any NaN matches any NaN."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)

    bits = _BITS[got.itemsize]
    wrong = (got.view(bits) != want.view(bits)) & ~(got.float().isnan() & want.float().isnan())

    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} differ, first at {wrong.nonzero()[0].tolist()}:"
        f" {got.float()[wrong][0]} against {want.float()[wrong][0]}"
    )


def assert_matches_reference(name, *arguments, **options):
    """Hold a cast to its reference bit for bit, and return its results."""
    got, want = (getattr(side, name)(*arguments, **options) for side in (ntops_quant, reference))

    for ours, theirs in zip(
        *((r if isinstance(r, tuple) else (r,)) for r in (got, want)), strict=True
    ):
        assert_same_bits(ours, theirs)

    return got


def every_finite_value(dtype):
    """Return all 65,536 patterns, with zeros in place of the infinities and NaNs."""
    return every_value(dtype).nan_to_num(0, 0, 0)


def ties_and_neighbours(grid):
    """Return the midpoints of the sorted `grid` in fp32, with the numbers next to them, ± each."""
    ties = (grid[:-1].float() + grid[1:].float()) / 2
    values = torch.cat([ties.nextafter(ties * 0), ties, ties.nextafter(ties * 2)])

    return torch.cat([values, -values]).to(DEVICE)


def independent_codes(values, dtype):
    """Encode with `ml_dtypes`, which shares nothing with Torch or with us, after saturating."""
    largest = float(ml_dtypes.finfo(dtype).max)

    with np.errstate(invalid="ignore"):
        codes = values.float().clamp(-largest, largest).cpu().numpy().astype(dtype)

    return torch.from_numpy(codes.view(np.uint8)).to(DEVICE)


def independent_values(codes, dtype):
    values = codes.view(torch.uint8).cpu().numpy().view(dtype).astype(np.float32)

    return torch.from_numpy(values).to(DEVICE)
