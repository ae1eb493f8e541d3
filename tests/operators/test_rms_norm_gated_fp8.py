import pytest
import torch

from ntops_quant import reference, rms_norm_gated, rms_norm_gated_fp8
from tests.support import BF16, E4M3, E8M0, F16, F32, as_e8m0, assert_same_bits, padded, randn


def check(x, weight, z=None, *, quant_group_size=128, pow2_scale=False, **options):
    cast = {"quant_group_size": quant_group_size, "pow2_scale": pow2_scale}
    got = rms_norm_gated_fp8(x, weight, z, **cast, **options)
    norm = rms_norm_gated(x, weight, z, **options)
    y, *rest = norm if isinstance(norm, tuple) else (norm,)
    want = reference.fp8_quant_per_group(y, group_size=quant_group_size, pow2_scale=pow2_scale)

    for ours, theirs in zip(got, (*want, *rest), strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize(
    ("width", "group", "quant"),
    [(128, None, 128), (64, None, 128), (300, None, 128), (768, 384, 64), (200, None, -1),
     (40000, None, 128), (256, 64, 128), (192, None, 96)],
)  # fmt: skip
def test_fusing_changes_no_byte(width, group, quant):
    x, z = randn(2, 3, width)
    x[0] = 0

    check(x, randn(width), z, group_size=group, quant_group_size=quant)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("dtype", [F16, F32])
def test_all_options(dtype):
    x, z, residual = randn(3, 2, 5, 320, dtype=dtype)
    options = {"bias": randn(320) * 9, "residual": residual, "activation": "sigmoid"}

    check(padded(x), randn(320), z, norm_before_gate=False, pow2_scale=True, **options)


def test_the_reference_agrees():
    arguments = randn(4, 256), randn(256), randn(4, 256)
    got, want = (
        reference.fp8_dequant(*function(*arguments), block=(1, 128))
        for function in (rms_norm_gated_fp8, reference.rms_norm_gated_fp8)
    )

    torch.testing.assert_close(got, want, rtol=2**-3, atol=1e-4)


def test_scale_layout():
    x, weight = randn(5, 256), randn(256)
    options = {"scale_layout": "tma", "scale_dtype": E8M0}
    _, scale = rms_norm_gated_fp8(x, weight, pow2_scale=True, **options)

    assert scale.stride() == (1, 16)
    assert_same_bits(scale, as_e8m0(rms_norm_gated_fp8(x, weight, pow2_scale=True)[1]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize(
    ("width", "group"), [(128, None), (8192, 1024), (4096, None), (7168, None)]
)
def test_fusing_changes_no_byte_of_millions(width, group, dtype):
    x, z = randn(2, 2**24 // width, width, dtype=dtype)

    check(x, randn(width), z, group_size=group, norm_before_gate=group is None)


def test_no_rows():
    q, scale = rms_norm_gated_fp8(randn(0, 256), randn(256))

    assert (q.shape, q.dtype, scale.shape) == ((0, 256), E4M3, (0, 2))


@pytest.mark.parametrize(
    "options", [{"quant_group_size": 0}, {"scale_layout": "x"}, {"group_size": 3}]
)
def test_bad_input(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must"):
        rms_norm_gated_fp8(randn(2, 256), randn(256), **options)
