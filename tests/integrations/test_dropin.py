import enum
import gc
import inspect
import runpy
import types
import weakref

import pytest
import torch
import torch.nn.functional as F

import ntops_quant
from ntops_quant import dropin, reference
from ntops_quant.dropin import packing, torch_ops
from tests.calls import make
from tests.support import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    assert_close,
    assert_same_bits,
    checkpoint,
    randn,
    signature,
)

# An old Torch has no `scaled_mm`. Ours reads only these names.
BESIDE_TORCHS = pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="needs a newer Torch")
BLOCKWISE = [f"BlockWise{block}" for block in ("1x16", "1x32", "1x128", "128x128")]
ScalingType = getattr(F, "ScalingType", enum.Enum("Recipe", ["TensorWise", "RowWise", *BLOCKWISE]))
SwizzleType = getattr(F, "SwizzleType", enum.Enum("Swizzle", ["NO_SWIZZLE", "SWIZZLE_32_4_4"]))

MX = ScalingType.BlockWise1x32
BLOCKS = {
    ScalingType.TensorWise: (-1, -1),
    ScalingType.RowWise: (1, -1),
    ScalingType.BlockWise1x128: (1, 128),
    ScalingType.BlockWise128x128: (128, 128),
}
PAIRS = [
    (ScalingType.TensorWise, ScalingType.TensorWise),
    (ScalingType.RowWise, ScalingType.RowWise),
    (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128),
    (ScalingType.BlockWise1x128, ScalingType.BlockWise1x128),
    (ScalingType.BlockWise128x128, ScalingType.BlockWise1x128),
]


def torchs_scales(scale, recipe, right):
    if recipe == ScalingType.BlockWise128x128:
        return F.pad(scale, (0, -scale.shape[1] % 4), value=torch.nan).T

    if recipe == ScalingType.RowWise and right:
        return scale.T

    return scale.T.contiguous().T


def fp8_call(recipe_a, recipe_b, m, n, k):
    """Return `scaled_mm`'s arguments, and the result."""
    blocks = {"block_a": BLOCKS[recipe_a], "block_b": BLOCKS[recipe_b]}
    a, scale_a = reference.fp8_quant_per_block(randn(m, k), block=blocks["block_a"])
    b, scale_b = reference.fp8_quant_per_block(randn(n, k), block=blocks["block_b"])
    scales = torchs_scales(scale_a, recipe_a, False), torchs_scales(scale_b, recipe_b, True)
    want = reference.fp8_block_gemm(a, b, scale_a, scale_b, out_dtype=F32, **blocks)

    return (a, b.T, scales[0], recipe_a, scales[1], recipe_b), want


def contest_layout(experts=3, n=24, k=64):
    blocks, scales = checkpoint(experts, n, k)

    return blocks.flatten(2).mT.contiguous(), scales.mT.contiguous(), (blocks, scales)


@BESIDE_TORCHS
@pytest.mark.parametrize("name", ["scaled_mm", "scaled_grouped_mm"])
def test_signatures_are_torchs(name):
    assert signature(getattr(dropin, name)) == signature(getattr(F, name))


@pytest.mark.parametrize("recipes", PAIRS, ids=str)
def test_scaled_mm_in_fp8(recipes):
    arguments, want = fp8_call(*recipes, 5, 130, 256)

    assert_close(dropin.scaled_mm(*arguments), want, BF16, atol=2**-9)


@BESIDE_TORCHS
@pytest.mark.gpu
@pytest.mark.parametrize("recipes", PAIRS, ids=str)
def test_scaled_mm_takes_what_torchs_takes(recipes):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("Torch has these recipes on Hopper alone")

    arguments, _ = fp8_call(*recipes, 256, 384, 768)

    assert_close(dropin.scaled_mm(*arguments), F.scaled_mm(*arguments), BF16, atol=2**-7)


@pytest.mark.parametrize(("asked", "dtype"), [(None, E4M3), (E4M3, E4M3), (E5M2, E5M2)])
def test_scaled_mm_gives_fp8_results_as_torch_does(asked, dtype):
    # Sums of small integers are exact, so that each result is rounded once.
    a, b = (torch.randint(-2, 3, (n, 32), device=DEVICE).to(E4M3) for n in (16, 32))
    scale, recipe = torch.tensor(0.5, device=DEVICE), ScalingType.TensorWise
    arguments = a, b.T, scale, recipe, scale, recipe
    got = dropin.scaled_mm(*arguments, output_dtype=asked)
    want = (a.cpu().float() @ b.cpu().float().T / 4).to(dtype)

    assert got.dtype == dtype
    assert torch.equal(got.cpu().float(), want.float())

    # Torch 2.11 has no such product on the CPU.
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

    if hasattr(F, "scaled_mm") and has_kernel("aten::_scaled_mm_v2", "CPU"):
        on_cpu = (x.cpu() if isinstance(x, torch.Tensor) else x for x in arguments)
        theirs = F.scaled_mm(*on_cpu, output_dtype=asked)

        assert theirs.dtype == dtype and torch.equal(theirs.float(), want.float())

    large = dropin.scaled_mm(a, b.T, scale * 2**20, recipe, scale, recipe, output_dtype=asked)

    assert torch.equal(large.float(), got.float().sign() * torch.finfo(dtype).max)


def test_contraction_dim_may_count_from_either_end():
    arguments, _ = fp8_call(*PAIRS[0], 32, 32, 32)
    want = dropin.scaled_mm(*arguments)

    for dims in ([1, 0], (-1, -2), (-1, 0), (1, -2)):
        assert_same_bits(dropin.scaled_mm(*arguments, contraction_dim=dims), want)

    with pytest.raises(ValueError, match=r"`contraction_dim`.*got \(1, 1\)"):
        dropin.scaled_mm(*arguments, contraction_dim=(1, 1))

    mat_b, scale_b, stored = contest_layout(1)
    x = randn(1, 2, 64)
    got = dropin.scaled_grouped_mm(x, mat_b, None, None, scale_b, MX, contraction_dim=(2, 1))

    assert_close(got, reference.mxfp4_grouped_gemm(x.float(), stored), BF16)


def test_a_torch_without_the_fp4_dtype_takes_bytes(monkeypatch):
    monkeypatch.delattr(torch, "float4_e2m1fn_x2", raising=False)
    grouped_mm = runpy.run_path(torch_ops.__file__)["scaled_grouped_mm"]
    mat_b, scale_b, stored = contest_layout(1)
    x = randn(1, 2, 64)
    got = grouped_mm(x, mat_b, None, None, scale_b, "BlockWise1x32")

    assert_close(got, reference.mxfp4_grouped_gemm(x.float(), stored), BF16)


def test_the_mxfp4_recipe():
    mat_b, scale_b, stored = contest_layout()
    x, bias, offs = randn(7, 64), randn(3, 24), torch.tensor([2, 2, 7], device=DEVICE).int()
    want = reference.mxfp4_grouped_gemm(x.float(), stored, offs, bias=bias)
    typed = mat_b.view(getattr(torch, "float4_e2m1fn_x2", torch.uint8)), [scale_b.view(E8M0)]

    for b, scales in ((mat_b, scale_b), typed, (ntops_quant.pack_mxfp4_weight(*stored), None)):
        got = dropin.scaled_grouped_mm(x, b, None, None, scales, MX, bias=bias, offs=offs)
        assert_close(got, want, BF16)

    alone = dropin.scaled_mm(x[2:], mat_b[2], None, None, scale_b[2], MX, bias=bias[2])
    assert_close(alone, want[2:], BF16)


@pytest.mark.parametrize("inference", [False, True])
def test_weights_are_packed_once_until_they_die(inference):
    with torch.inference_mode(inference):
        mat_b, scale_b, stored = contest_layout()
        kept = weakref.ref(packing.packed(mat_b, scale_b))

        assert packing.packed(mat_b.data[:], scale_b.clone()) is kept()

    del mat_b, stored
    gc.collect()

    assert kept() is None


WRITES = {
    "in place": lambda tensor: tensor.add_(1),
    "through data": lambda tensor: tensor.data[0, -1, -1].add_(1),
    "to data": lambda tensor: setattr(tensor, "data", tensor + 1),
    "through DLPack": lambda tensor: torch.from_dlpack(tensor.data).add_(1),
    "to the storage": lambda tensor: tensor.untyped_storage().fill_(120),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("written", [0, 1])
def test_a_packed_copy_follows_every_write(write, written):
    def served():
        return ntops_quant.unpack_mxfp4_weight(packing.packed(*(tensor.mT for tensor in held)))

    blocks, scales = checkpoint(1, 16, 64)
    held = [torch.nn.Parameter(tensor, False) for tensor in (blocks.flatten(2), scales)]
    before = served()
    WRITES[write](held[written])

    assert all(map(torch.equal, served(), held))
    assert not torch.equal(before[written], held[written])


@pytest.mark.cpu
def test_a_capture_asserts_that_the_weights_are_unchanged(monkeypatch):
    mat_b, scale_b = (tensor.cpu() for tensor in contest_layout()[:2])
    first = weakref.ref(packing.packed(mat_b, scale_b))

    with monkeypatch.context() as capture:
        capture.setattr(packing.runtime, "is_captured", lambda _: True)
        assert packing.packed(mat_b, scale_b) is first()

        mat_b.data.add_(1)

        with pytest.raises(RuntimeError, match="has changed since the capture"):
            packing.packed(mat_b, scale_b)

    assert packing.packed(mat_b, scale_b) is not first()
    assert first() is not None, "The graph still reads it."


@pytest.mark.gpu
def test_a_capture_takes_weights_only_once_they_are_packed():
    def call():
        return dropin.scaled_grouped_mm(x, mat_b[:], None, None, scale_b[:], MX)

    mat_b, scale_b, _ = contest_layout()
    x, graph = randn(3, 2, 64), torch.cuda.CUDAGraph()
    want = call()

    with torch.cuda.graph(graph):
        got = call()

        with pytest.raises(RuntimeError, match="cannot be packed while a CUDA graph is captured"):
            packing.packed(mat_b.clone(), scale_b)

    graph.replay()
    assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale_recipe_b": ScalingType.BlockWise1x128}, "`scale_recipe_b`.*got BlockWise1x128"),
        ({"scale_recipe_a": MX}, "`scale_recipe_a`.*got BlockWise1x32"),
        ({"scale_recipe_b": [ScalingType.BlockWise1x16, ScalingType.TensorWise]}, "BlockWise1x16"),
        ({"swizzle_b": SwizzleType.SWIZZLE_32_4_4}, "`swizzle_b`.*SWIZZLE_32_4_4"),
        ({"output_dtype": F32}, "`output_dtype`.*float32"),
        ({"contraction_dim": (0, 1)}, "`contraction_dim`"),
        ({"scale_b": torch.zeros(3, 24, 2, dtype=torch.uint8)}, r"`scale_b`.*\(3, 2, 24\)"),
    ],
)
def test_other_grouped_recipes_are_refused_by_name(changes, message):
    mat_b, scale_b, _ = contest_layout()
    arguments = {"scale_a": None, "scale_recipe_a": None, "scale_b": scale_b, "scale_recipe_b": MX}

    with pytest.raises(ValueError, match=message):
        dropin.scaled_grouped_mm(randn(3, 2, 64), mat_b, **arguments | changes)


def test_other_fp8_recipes_and_layouts_are_refused():
    (a, b, scale_a, recipe_a, scale_b, recipe_b), _ = fp8_call(*PAIRS[2], 2, 384, 256)

    with pytest.raises(ValueError, match=r"`scale_recipe_a`.*got 'BlockWise1x16'"):
        dropin.scaled_mm(a, b, scale_a, ScalingType.BlockWise1x16, scale_b, recipe_b)

    with pytest.raises(
        ValueError, match=r"`scale_b` must have shape \(4, 3\) for BlockWise128x128"
    ):
        dropin.scaled_mm(a, b, scale_a, recipe_a, scale_b.T, recipe_b)


def test_the_two_norms_keep_their_different_defaults():
    x, z, weight = randn(3, 64) / 100, randn(3, 64), randn(64)
    module = dropin.RMSNormGated(64, device=DEVICE, dtype=BF16).requires_grad_(False)
    module.weight.copy_(weight)
    grouped = dropin.rmsnorm_fn(x, weight.view(4, 16), None, z, group_size=16)

    assert_close(
        module(x, z), reference.rms_norm_gated(x, weight, z, eps=1e-5, norm_before_gate=False), BF16
    )
    assert_close(grouped, reference.rms_norm_gated(x, weight, z, group_size=16), BF16)


def test_block_scaled_mm():
    a, scale_a = reference.fp8_quant_per_group(randn(2, 3, 128), group_size=64)
    b, scale_b = reference.fp8_quant_per_block(randn(48, 128), block=(32, 64))
    want = reference.fp8_block_gemm(
        a, b, scale_a, scale_b, block_a=(1, 64), block_b=(32, 64), out_dtype=F32
    )
    got = dropin.w8a8_triton_block_scaled_mm(a, b, scale_a, scale_b, [32, 64])

    assert_close(got, want, F16, atol=2**-9)


def test_rope_and_cache():
    arguments = make("mla_rope_cache").arguments
    arguments |= {"is_neox": True, "kv_cache_dtype": "auto", "kv_cache_scale": None}
    copy = {k: v.clone() if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}
    order = inspect.signature(dropin.concat_and_cache_mla_rope_fused).parameters
    dropin.concat_and_cache_mla_rope_fused(*(arguments[name] for name in order))
    reference.mla_rope_cache(**copy)

    for name in ("q_pe", "k_pe", "kv_cache"):
        assert_same_bits(arguments[name], copy[name])


def test_an_fp8_cache_is_refused_where_vllm_reads_fnuz(monkeypatch):
    mi300 = types.SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-")
    cache = types.SimpleNamespace(is_cuda=True, device=0)

    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"fnuz codes; got 'fp8'"):
        patch.setattr(torch.version, "hip", "7.0")
        patch.setattr(torch.cuda, "get_device_properties", lambda _: mi300)
        dropin.concat_and_cache_mla_rope_fused(*[None] * 7, cache, "fp8", None)


def test_scaled_fp8_quant():
    x, scale = randn(3, 40), torch.tensor(0.02, device=DEVICE)
    output = torch.empty_like(x, dtype=E4M3)
    q, returned = dropin.scaled_fp8_quant(x, scale, output=output)

    assert q is output and returned is scale
    assert_same_bits(q, reference.fp8_quant_per_tensor(x, scale)[0])
    assert_same_bits(dropin.scaled_fp8_quant(x)[1], reference.fp8_quant_per_tensor(x)[1])

    padded = dropin.scaled_fp8_quant(x, None, 17, scale, True)

    for got, want in zip(padded, reference.fp8_quant_per_token(x, scale_ub=scale), strict=True):
        assert len(got) == 17
        assert_same_bits(got[:3], want)

    with pytest.raises(ValueError, match="static scales by group are not supported"):
        dropin.scaled_fp8_quant(x, scale.expand(40), group_shape=(-1, 1))

    with pytest.raises(TypeError, match="`output` must have dtype"):
        dropin.scaled_fp8_quant(x, output=x)


@pytest.mark.parametrize(
    ("column", "tma", "strides"),
    [(False, True, (2, 1)), (True, False, (1, 5)), (True, True, (1, 8))],
)
def test_per_token_group_quant_fp8(column, tma, strides):
    x = randn(5, 128)
    out = torch.empty_like(x, dtype=E5M2)
    q, scale = dropin.per_token_group_quant_fp8(x, 64, 1e-10, E5M2, column, tma, out, True)
    want = reference.fp8_quant_per_group(x, group_size=64, fmt="e5m2", pow2_scale=True)

    assert q is out and scale.stride() == strides
    assert_same_bits(q, want[0])
    assert_same_bits(scale, want[1])
