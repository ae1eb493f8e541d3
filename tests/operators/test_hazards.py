"""Faults that users have met in other implementations, each held against every operator it fits.

Stalls on new sizes are in `test_warm_up.py`, and GPUs without FP8 in `test_portable.py`.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ntops_quant as nq
from ntops_quant import reference
from tests.calls import NAMES, assert_same_results, make, scales
from tests.support import (
    BF16,
    DEVICE,
    E4M3,
    E8M0,
    F16,
    F32,
    as_e8m0,
    assert_close,
    assert_same_bits,
    checkpoint,
    far_apart,
    padded,
    randn,
    random_bytes,
    refused,
    transposed,
)

EVERY_OPERATOR = pytest.mark.parametrize("name", NAMES)
INVARIANT_PRODUCTS = ["mxfp4_grouped_gemm", "mxfp4_moe", "fp8_block_gemm", "fp8_linear"]
INVARIANT_PRODUCTS += ["int4_linear", "int4_moe"]
MATRIX_PRODUCTS = [*INVARIANT_PRODUCTS, "fp8_grouped_gemm", "fp8_moe", "int4_grouped_gemm"]
WILD = [-(2**63), -(2**32), -(2**31), -1, 0, 1, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1]


def tensor(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def token_rows(call, results):
    """Leave out the results that have no row for each token."""
    return results[:2] if call.name == "mla_rope_cache" else [t for t in results if t.ndim > 1]


def fp8_operands(m, n, k):
    steps = -(-k // 128)

    return (
        randn(m, k, dtype=E4M3),
        randn(n, k, dtype=E4M3),
        scales(m, steps),
        scales(-(-n // 128), steps),
    )


@pytest.mark.parametrize("k", [96, 2880])
def test_mxfp4_scales_end_with_k(k):
    (blocks, exponents), x = checkpoint(2, 64, k), randn(2, 1, k)
    y = nq.mxfp4_grouped_gemm(x, nq.pack_mxfp4_weight(blocks, padded(exponents)))

    assert y.isfinite().all()
    assert_close(y, reference.mxfp4_grouped_gemm(x.float(), (blocks, exponents)), BF16)


@pytest.mark.parametrize("expert_map", [None, [0, 1, 2, 3]])
def test_expert_minus_one_adds_nothing(expert_map):
    weights = checkpoint(4, 64, 32), checkpoint(4, 32, 32)
    routes = (
        randn(3, 32),
        tensor([[0, -1], [-1, -1], [3, 1]]),
        torch.full((3, 2), 0.5, device=DEVICE),
    )
    options = {"gate_up_bias": randn(4, 64), "down_bias": randn(4, 32)}
    options["expert_map"] = expert_map and tensor(expert_map)
    y = nq.mxfp4_moe(*routes, *(nq.pack_mxfp4_weight(*w) for w in weights), **options)

    assert not y[1].any()
    assert_close(y, reference.mxfp4_moe(*routes, *weights, **options), BF16, atol=2**-6)


def test_idle_experts_may_hold_nan():
    weight, x, offs = checkpoint(6, 128, 128), randn(6, 128), tensor([0, 5, 5, 5, 6, 6])
    want = reference.mxfp4_grouped_gemm(x.float(), weight, offs)
    weight[1][[0, 2, 3, 5]] = 255

    assert_close(nq.mxfp4_grouped_gemm(x, nq.pack_mxfp4_weight(*weight), offs), want, BF16)


@EVERY_OPERATOR
def test_zero_tokens_and_then_some(name):
    call = make(name)
    empty, full = call.first(0).run(), call.run()

    for none, some in zip(token_rows(call, empty), token_rows(call, full), strict=True):
        assert (none.shape, none.dtype) == ((0, *some.shape[1:]), some.dtype)
        assert some.float().isfinite().all()

    if name == "mla_rope_cache":
        assert_same_bits(empty[2], call.fixed["kv_cache"])


@pytest.mark.parametrize(("n", "k"), [(576, 256), (256, 64), (192, 192)])
def test_a_partial_fp8_block_has_its_own_scale(n, k):
    operands = fp8_operands(3, n, k)
    want = reference.fp8_block_gemm(*operands, out_dtype=F32)

    assert_close(nq.fp8_block_gemm(*operands), want, BF16, atol=2**-8)


@pytest.mark.parametrize(
    ("name", "rows"),
    [*((name, 4) for name in MATRIX_PRODUCTS), ("fp8_block_gemm", 3), ("fp8_block_gemm", 128)],
)
def test_padded_rows_and_the_gaps_between_results(name, rows):
    call = make(name, rows)
    (want,) = call.run()
    buffer = torch.full((rows, want.shape[1] + 40), 7.0, dtype=BF16, device=DEVICE)
    out = buffer[:, 8:-32]

    assert call.mapped(lambda t: padded(t, 128)).run(out=out)[0] is out
    assert_same_bits(out, want)
    assert (out.fill_(7) == 7).all() and (buffer == 7).all()


@pytest.mark.parametrize("name", MATRIX_PRODUCTS)
def test_a_bad_out_is_refused_and_left_alone(name):
    call = make(name, 4)
    (y,) = call.run()
    y.fill_(7)

    for out, message in [
        (y[:2], "have shape"),
        (y.half(), "have dtype"),
        (y[:1].expand(4, -1), "not overlap itself"),
    ]:
        with refused(f"`out` must {message}"):
            call.run(out=out)

    first = next(iter(call.by_row.values()))

    with pytest.raises(ValueError, match="`out` must not overlap another argument"):
        call.run(out=first.view(BF16)[:, : y.shape[1]])

    assert (y == 7).all()


def test_an_out_with_uneven_rows_is_refused_and_not_copied():
    with pytest.raises(ValueError, match="`out` must have evenly spaced rows"):
        make("fp8_linear").run(x=randn(2, 3, 256), out=randn(3, 2, 24).transpose(0, 1))


def test_scale_layouts_come_from_strides():
    a, b, scale_a, scale_b = fp8_operands(4, 512, 512)

    assert_same_bits(
        nq.fp8_block_gemm(a, b, transposed(scale_a), transposed(scale_b)),
        nq.fp8_block_gemm(a, b, scale_a, scale_b),
    )

    with pytest.raises(ValueError, match=r"`scale_b` must have shape \(4, 4\)"):
        nq.fp8_block_gemm(a, b, scale_a, scale_b[:1])


@pytest.mark.parametrize(("scale", "dtype"), [(1.5, F32), (2, F32), (2, E8M0)])
def test_scales_are_not_cut_to_powers_of_two(scale, dtype):
    ones, one = torch.ones(1, 128, device=DEVICE).to(E4M3), torch.ones(1, 1, device=DEVICE)
    stored = one * scale if dtype == F32 else as_e8m0(one * scale)

    assert nq.fp8_block_gemm(ones, ones, stored, one).item() == 128 * scale
    assert (nq.fp8_dequant(ones, stored) == scale).all()


@pytest.mark.parametrize(
    ("encode", "decode"),
    [
        (nq.fp8_quant_per_tensor, nq.fp8_dequant),
        (nq.fp8_quant_per_token, lambda *r: nq.fp8_dequant(*r, block=(1, -1))),
        (nq.fp8_quant_per_group, lambda *r: nq.fp8_dequant(*r, block=(1, 128))),
        (nq.fp8_quant_per_block, lambda *r: nq.fp8_dequant(*r, block=(128, 128))),
        (nq.silu_mul_fp8, lambda *r: nq.fp8_dequant(*r, block=(1, 128))),
        (
            lambda x: nq.rms_norm_gated_fp8(x, x[1], x),
            lambda *r: nq.fp8_dequant(*r, block=(1, 128)),
        ),
        (nq.e5m6_encode, nq.e5m6_decode),
        (nq.mxfp4_quant, nq.mxfp4_dequant),
        (nq.int4_quant, lambda *r: nq.int4_dequant(*r, cols=256)),
    ],
    ids=["tensor", "token", "group", "block", "silu", "norm", "e5m6", "mxfp4", "int4"],
)
def test_zeros_stay_zeros(encode, decode):
    for x in (randn(2, 256), randn(2, 256).zero_()):
        x[0] = 0
        codes, scale = encode(x)
        y = decode(codes, scale)

        assert scale.float().isfinite().all() and y.isfinite().all()
        assert not y[0].any()


@EVERY_OPERATOR
def test_nan_in_padding_rows_leaves_the_real_rows_alone(name):
    call, results = make(name, 8), []

    for junk in (0, tensor([torch.nan, torch.inf, -torch.inf, torch.nan, torch.inf], F32)[:, None]):
        for value in call.by_row.values():
            if value.is_floating_point():
                value[3:].flatten(1)[:] = (
                    torch.zeros_like(value[3:].flatten(1), dtype=F32) + junk
                ).to(value.dtype)

        results.append([rows[:3] for rows in token_rows(call, call.run())])

    assert_same_results(*results)


@pytest.mark.parametrize(("norm_first", "want"), [(False, 1), (True, 1.762)])
def test_the_norm_honours_its_groups(norm_first, want):
    x = tensor([[1] * 128 + [100] * 128] * 2, BF16)
    options = {"group_size": 128, "norm_before_gate": norm_first}
    arguments = x, torch.ones_like(x[0]), torch.full_like(x, 2)
    fused = nq.fp8_dequant(*nq.rms_norm_gated_fp8(*arguments, **options), block=(1, 128))

    for y in (nq.rms_norm_gated(*arguments, **options), fused):
        assert (y.float() - want).abs().max() < 0.01


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(MATRIX_PRODUCTS)))
def test_a_rows_bits_ignore_its_batch(name):
    call = make(name, 5000 if DEVICE.type == "cuda" else 9)
    whole = token_rows(call, call.run())

    for rows in (1, 8, 300) if DEVICE.type == "cuda" else (1,):
        part = token_rows(call, call.first(rows).run())
        assert_same_results(part, [result[:rows] for result in whole])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_the_norms_bits_ignore_its_batch_for_many_seeds(dtype):
    for _ in range(16):
        (x, z), gain = randn(2, 5000, 128, dtype=dtype), randn(128)
        whole = nq.rms_norm_gated(x, gain, z)

        for rows in (1, 8, 300):
            assert_same_bits(nq.rms_norm_gated(x[-rows:], gain, z[-rows:]), whole[-rows:])


@pytest.mark.gpu
@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("name", INVARIANT_PRODUCTS)
def test_batch_invariant_products(name):
    a, b, scale_a, scale_b = fp8_operands(5000, 576, 2048)
    x, ids, weights = randn(5000, 2048), torch.randint(8, (5000, 2), device=DEVICE), scales(5000, 2)
    up, down = (nq.pack_mxfp4_weight(*checkpoint(8, n, 2048)) for n in (4096, 2048))
    offs, bias = tensor([0, 3, 3, 200, 900, 901, 4000, 5000]), randn(8, 2048)
    dense, *int4 = (
        nq.pack_int4_weight(random_bytes(*shape, 1024), randn(*shape, 16) / 64)
        for shape in ((576,), (8, 4096), (8, 2048))
    )
    arguments = {
        "int4_linear": lambda m: ((x[:m], dense), {}),
        "int4_moe": lambda m: ((x[:m], ids[:m], weights[:m], *int4), {}),
        "mxfp4_grouped_gemm": lambda m: ((x[:m], down, offs), {"bias": bias}),
        "mxfp4_moe": lambda m: ((x[:m], ids[:m], weights[:m], up, down), {"down_bias": bias}),
        "fp8_block_gemm": lambda m: ((a[:m], b, scale_a[:m], scale_b), {"bias": bias[0, :576]}),
        "fp8_linear": lambda m: ((x[:m], b, scale_b), {"bias": bias[0, :576]}),
    }[name]

    def run(rows):
        args, options = arguments(rows)

        return getattr(nq, name)(*args, **options, batch_invariant=True)

    whole = run(5000)

    for rows in (1, 8, 70, 300):
        assert_same_bits(run(rows), whole[:rows])


@pytest.mark.parametrize("name", INVARIANT_PRODUCTS)
def test_batch_invariant_products_are_right(name):
    call = make(name)

    assert_close(*call.run(batch_invariant=True), *call.run(), BF16, atol=2**-8)


@pytest.mark.parametrize("stray", [-1, 32, 2**32 + 3, -(2**63)])
def test_a_slot_outside_the_cache_is_skipped(stray):
    call = make("mla_rope_cache", 4)
    call.fixed["kv_cache"].fill_(7)
    cache = call.run(slot_mapping=tensor([5, stray, 16, stray]))[2]

    assert (cache != 7).any(2).flatten().nonzero().flatten().tolist() == [5, 16]


def test_tokens_beyond_the_slots_are_not_stored():
    call = make("mla_rope_cache", 8)
    call.fixed["kv_cache"].fill_(7)
    cache = call.run(slot_mapping=torch.arange(8, device=DEVICE)[:5])[2]

    assert (cache != 7).any(2).flatten().nonzero().flatten().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.gpu
def test_a_cache_beyond_32_bit_offsets():
    cache, small = (torch.zeros(n, 64, 576, dtype=torch.uint8, device=DEVICE) for n in (58300, 1))
    k_pe, inputs = randn(2, 64), (randn(2, 512), randn(9, 64))
    options = {"kv_cache_dtype": "fp8", "kv_cache_scale": scales(1)}

    for target, last in ((cache, 3731199), (small, 1)):
        slots = tensor([0, last], torch.int32)
        nq.mla_rope_cache(tensor([3, 4]), None, k_pe.clone(), *inputs, slots, target, **options)

    entries = cache.view(-1, 576)

    assert torch.equal(entries[[0, -1]], small[0, :2]) and small[0, :2].any(1).all()
    assert not entries[1:-1].amax()


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("mxfp4_grouped_gemm", "offs"),
        ("mxfp4_moe", "topk_ids"),
        ("mxfp4_moe", "expert_map"),
        ("fp8_grouped_gemm", "offs"),
        ("fp8_moe", "topk_ids"),
        ("fp8_moe", "expert_map"),
        ("mla_rope_cache", "positions"),
        ("mla_rope_cache", "slot_mapping"),
    ],
)
@pytest.mark.parametrize("rows", [3, 9])
def test_wild_indices_stay_within_the_tensors(name, argument, rows):
    """The views lie among NaN, which a stray read brings in and a stray write replaces."""
    call = make(name, rows)
    call = call._replace(
        fixed=call.fixed | {argument: tensor([0, 1])} if "map" in argument[-3:] else call.fixed
    )
    arguments = call.mapped(padded).arguments

    if name != "mla_rope_cache":
        arguments["out"] = padded(torch.zeros_like(call.run()[0]))

    written = [arguments[key] for key in ("out", "q_pe", "k_pe", "kv_cache") if key in arguments]

    for _ in range(2 if DEVICE.type == "cpu" else 20):
        arguments[argument].copy_(tensor(WILD)[torch.randint(len(WILD), arguments[argument].shape)])
        getattr(nq, name)(**arguments)

    for view in written:
        assert view.isfinite().all()
        assert view._base.view(BF16).isfinite().sum() == view.numel()


@EVERY_OPERATOR
def test_rows_beyond_32_bit_offsets(name):
    call = make(name)
    key = next(key for key, value in call.by_row.items() if value.ndim > 1)
    want, arguments = call.run(), call.arguments | {key: far_apart(call.by_row[key])}

    if name == "mla_rope_cache":
        nq.mla_rope_cache(**arguments)
        assert_same_bits(arguments[key], want[0])
    else:
        assert_same_results(call.run(**arguments), want)


def test_too_many_groups_for_32_bit_indices_are_refused():
    for shape, group in [((2**31 + 1,), 0), ((2**31, 8), -1), ((2**20, 2**12), 2)]:
        x = torch.empty(shape, dtype=BF16, device="meta")

        with pytest.raises(ValueError, match="rows, groups, and values in a row"):
            nq.fp8_quant_per_group(x, group_size=group) if group else nq.fp8_quant_per_tensor(x)


@pytest.mark.parametrize(
    ("written", "other"),
    [("q_pe", "k_pe"), ("k_pe", "kv_c"), ("kv_cache", "kv_c"), ("kv_cache", "cos_sin_cache")],
)
def test_overlapping_arguments_are_refused(written, other):
    arguments, buffer = make("mla_rope_cache").arguments, randn(4096)
    before = buffer.clone()

    for name, start in ((written, 0), (other, 8)):
        arguments[name] = buffer[start:][: arguments[name].numel()].view(arguments[name].shape)

    with pytest.raises(
        ValueError, match=f"`{written}` must not overlap another argument.*`{other}`"
    ):
        nq.mla_rope_cache(**arguments)

    assert_same_bits(buffer, before)


@EVERY_OPERATOR
def test_mixed_devices_are_refused(name):
    call = make(name)
    call.run()
    movable = [key for key, value in call.arguments.items() if hasattr(value, "device")]
    elsewhere = "cpu" if DEVICE.type == "cuda" else "meta"

    for key in movable * (len(movable) > 1):
        with pytest.raises(ValueError, match="must be on"):
            call.run(**{key: call.arguments[key].to(elsewhere)})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@EVERY_OPERATOR
def test_a_call_runs_on_its_tensors_gpu(name):
    call = make(name)
    moved = {
        key: value.to("cuda:1") for key, value in call.arguments.items() if hasattr(value, "device")
    }

    for _ in range(2):
        assert_same_results([result.to("cuda:0") for result in call.run(**moved)], call.run())
        assert torch.cuda.current_device() == 0


@EVERY_OPERATOR
@settings(max_examples=max(settings.default.max_examples // 6, 2))
@given(data=st.data())
def test_any_rows_and_strides_give_the_same_bits(name, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    call = make(name, data.draw(st.integers(2, 7)))
    dtype = data.draw(st.sampled_from([F16, BF16]))
    call = call.mapped(lambda t: t.to(dtype) if t.dtype == BF16 else t)
    strided = st.sampled_from([padded, lambda t: padded(t, 4), transposed])

    # Packed E5M6 rows are read as words, and the norm's sum has one order for each kind of load.
    if name == "e5m6_decode" or "norm" in name:
        strided = st.just(padded)

    views = call.mapped(
        lambda t: data.draw(strided)(t) if t.ndim > 1 else padded(t) if t.ndim else t
    )

    assert_same_results(views.run(), call.run())
