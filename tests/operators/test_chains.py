"""The casts feed the GEMMs directly, and cost the accuracy and memory that they should."""

import pytest
import torch

import ntops_quant as nq
from ntops_quant import reference
from tests.support import E8M0, F32, assert_close, randn

# Rounding to three mantissa bits leaves an error of 2.65% RMS in one operand.
FP8_ERROR = 0.0265


def error(got, want):
    got, want = got.cpu(), want.cpu()

    return float((got.double() - want.double()).norm() / want.double().norm())


def product(x, weight):
    return x.cpu().double() @ weight.cpu().double().mT


def test_activations_alone():
    x, weight = randn(40, 512), randn(96, 512)
    decoded = nq.fp8_dequant(*nq.fp8_quant_per_group(x), block=(1, 128), out_dtype=F32)

    assert error(product(decoded, weight), product(x, weight)) == pytest.approx(FP8_ERROR, rel=0.1)


@pytest.mark.parametrize(
    "options",
    [{}, {"scale_layout": "tma"}, {"pow2_scale": True, "scale_dtype": E8M0}],
    ids=str,
)
def test_w8a8(options):
    x, weight = randn(2, 20, 400), randn(200, 400)
    a, scale_a = nq.fp8_quant_per_group(x, **options)
    b, scale_b = nq.fp8_quant_per_block(weight, **options)
    y = nq.fp8_block_gemm(a, b, scale_a, scale_b)

    assert error(y, product(x, weight)) == pytest.approx(FP8_ERROR * 2**0.5, rel=0.1)


def test_w8a8_per_token_and_per_tensor():
    x, weight = randn(40, 400), randn(96, 400)
    (a, scale_a), (b, scale_b) = nq.fp8_quant_per_token(x), nq.fp8_quant_per_tensor(weight)
    y = nq.fp8_block_gemm(a, b, scale_a, scale_b, block_a=(1, -1), block_b=(-1, -1))

    assert error(y, product(x, weight)) == pytest.approx(FP8_ERROR * 2**0.5, rel=0.1)


@pytest.mark.parametrize("fusion", ["norm", "silu"])
def test_fusions_feed_the_gemm(fusion):
    x, gain, weight = randn(40, 768), randn(384), randn(96, 384)
    gate, up = x.chunk(2, -1)

    if fusion == "norm":
        (a, scale_a), want = (
            nq.rms_norm_gated_fp8(up, gain, gate),
            reference.rms_norm_gated(up, gain, gate),
        )
    else:
        (a, scale_a), want = nq.silu_mul_fp8(x), torch.nn.functional.silu(gate) * up

    b, scale_b = nq.fp8_quant_per_block(weight)

    assert error(nq.fp8_block_gemm(a, b, scale_a, scale_b), product(want, weight)) < 0.04


def test_w4a16():
    x, weight = randn(2, 9, 160), randn(2, 40, 160)
    checkpoint = nq.mxfp4_quant(weight)
    y = nq.mxfp4_grouped_gemm(x, nq.pack_mxfp4_weight(*checkpoint))

    assert_close(y.cpu(), product(x, nq.mxfp4_dequant(*checkpoint)), x.dtype)
    assert error(y, product(x, weight)) < 0.13


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [
        nq.fp8_quant_per_tensor,
        nq.fp8_quant_per_token,
        nq.fp8_quant_per_group,
        nq.fp8_quant_per_block,
        nq.silu_mul_fp8,
        nq.e5m6_encode,
        nq.mxfp4_quant,
        nq.int4_quant,
        lambda x: nq.rms_norm_gated_fp8(x, x[0], x),
        lambda x: (nq.fake_quant(x, 0.1),),
        lambda x: (nq.fake_quant(x, x[0].float(), axis=1),),
        lambda x: (nq.fake_quant_fp8(x, 0.1),),
    ],
)
def test_casts_neither_wait_for_the_gpu_nor_need_scratch_memory(call):
    x = randn(2048, 8192)[:, :4096]
    call(x)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")

    try:
        results = call(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert results
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 0.01 * x.nbytes
