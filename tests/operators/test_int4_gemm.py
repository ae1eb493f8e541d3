import copy
import io

import pytest
import torch

import ntops_quant as nq
from ntops_quant import reference
from tests.support import (
    BF16,
    DEVICE,
    F16,
    F32,
    assert_close,
    assert_same_bits,
    padded,
    randn,
    random_bytes,
    refused,
    transposed,
)

PLAIN = "compressed-tensors"
LAYOUTS = ["ntops", PLAIN, "gptq", "awq"]


def words(nibbles, order=range(8)):
    """Pack the last axis, so that nibble `j` of a word holds the `order[j]`th of its eight."""
    nibbles = torch.nn.functional.pad(nibbles, (0, -nibbles.shape[-1] % 8)).unflatten(-1, (-1, 8))

    return sum(nibbles[..., i].long() << 4 * j for j, i in enumerate(order)).int()


def stored(layout, codes, scales, zeros):
    """Write weights as each format defines them, without the package's own converters."""
    awq = 0, 2, 4, 6, 1, 3, 5, 7
    packed, by_group, points = {
        "ntops": lambda: ((codes ^ 8)[..., 0::2] | (codes ^ 8)[..., 1::2] << 4, scales, None),
        PLAIN: lambda: (words(codes), scales, lambda: words(zeros.mT).mT),
        "gptq": lambda: (words(codes).mT, scales.mT, lambda: words((zeros.mT + 15) % 16)),
        "awq": lambda: (words(codes.mT, awq), scales.mT, lambda: words(zeros.mT, awq)),
    }[layout]()

    return packed, by_group, None if zeros is None else points()


def weights(*shape, group=32, zeros=False, dtype=BF16):
    grid = *shape[:-1], shape[-1] // group
    points = random_bytes(*grid, high=16) if zeros else None

    return random_bytes(*shape, high=16), (randn(*grid, dtype=F32) / 32).to(dtype), points


def checkpoint(*shape, **options):
    return stored(PLAIN, *weights(*shape, **options))


def pack(tensors):
    return nq.pack_int4_weight(*tensors, layout=PLAIN)


def assert_same_tensors(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours is None) == (theirs is None)
        assert ours is None or (ours.dtype == theirs.dtype and torch.equal(ours, theirs))


def check_linear(x, tensors, **options):
    got = nq.int4_linear(x, pack(tensors), **options)
    options.pop("batch_invariant", None)
    assert_close(got, reference.int4_linear(x, tensors, **options), x.dtype)

    return got


@pytest.mark.parametrize("shape", [(24, 96), (3, 40, 128)], ids=str)
@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.parametrize("target", LAYOUTS)
def test_layouts_convert_exactly(shape, source, target):
    symmetric = "ntops" in (source, target)
    codes, scales, zeros = weights(*shape, zeros=not symmetric, dtype=F32 if symmetric else F16)
    given = (t if t is None else transposed(t) for t in stored(source, codes, scales, zeros))
    weight = nq.pack_int4_weight(*given, layout=source)

    if source == "ntops" and target in ("gptq", "awq"):
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)

    assert weight.shape == shape and weight.group_size == 32
    assert_same_tensors(
        nq.unpack_int4_weight(weight, layout=target), stored(target, codes, scales, zeros)
    )


def test_a_layout_that_cannot_hold_the_weights_is_refused():
    for layout, options, message in [
        ("ntops", {"zeros": True}, "zero points"),
        ("awq", {}, "whole words"),
    ]:
        with refused(f"`layout` must hold .*{message}"):
            nq.unpack_int4_weight(pack(checkpoint(20, 64, **options)), layout=layout)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("scales", [BF16, F16, F32])
def test_every_code_with_every_zero_point(dtype, scales):
    codes, factors, _ = weights(16, 32, dtype=scales)
    codes[:] = torch.arange(32) % 16
    zeros = torch.arange(16, dtype=torch.uint8, device=DEVICE)[:, None]
    y = nq.int4_linear(
        torch.eye(32, dtype=dtype, device=DEVICE), pack(stored(PLAIN, codes, factors, zeros))
    )

    assert torch.equal(y.T, ((codes.float() - zeros) * factors.float()).to(dtype))


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(
    ("m", "k", "group"), [(1, 384, 128), (20, 192, 64), (70, 96, 32), (140, 72, 72), (3, 768, 256)]
)
@pytest.mark.parametrize("zeros", [False, True])
def test_linear(m, k, group, zeros):
    check_linear(
        randn(m, k), checkpoint(84, k, group=group, zeros=zeros), bias=randn(84, dtype=F32)
    )


@pytest.mark.parametrize("invariant", [False, True])
def test_a_linear_layer_split_along_k(invariant):
    x, tensors = padded(randn(2, 3, 1408, dtype=F16)), checkpoint(24, 1408, group=128, dtype=F16)

    check_linear(x, tensors, bias=randn(24), batch_invariant=invariant)


def test_what_int4_quant_gives_multiplies():
    packed, scales = nq.int4_quant(randn(24, 192), group_size=64)
    values, x = nq.int4_dequant(packed, scales, cols=192, group_size=64), randn(3, 192)
    y = nq.int4_linear(x, nq.pack_int4_weight(packed[:, :96], scales))

    assert_close(y.cpu(), x.cpu().double() @ values.cpu().double().T, BF16)

    with refused("`scales` must cut an even K into groups .* got 3 groups for K = 256"):
        nq.pack_int4_weight(packed, scales)


@pytest.mark.usefixtures("both_paths")
def test_grouped_gemm():
    tensors, bias = checkpoint(3, 40, 128, group=64, zeros=True), randn(3, 40)

    for x, offs in (
        (randn(30, 128), torch.tensor([4, 4, 30], device=DEVICE)),
        (randn(3, 2, 128), None),
    ):
        want = reference.int4_grouped_gemm(x, tensors, offs, bias=bias)
        assert_close(nq.int4_grouped_gemm(x, pack(tensors), offs, bias=bias), want, BF16)


def check_layer(tokens, experts, hidden, inner, top, dtype=BF16, group=32, **options):
    ids = torch.randint(-1, experts, (tokens, top), device=DEVICE)
    routes = randn(tokens, hidden, dtype=dtype), ids, torch.rand(tokens, top, device=DEVICE)
    tensors = (
        checkpoint(experts, 2 * inner, hidden, group=group, dtype=dtype),
        checkpoint(
            experts, hidden, inner, group=inner if inner % group else group, zeros=True, dtype=dtype
        ),
    )
    got = nq.int4_moe(*routes, *map(pack, tensors), **options)
    want = reference.int4_moe(*routes, *tensors, **options)
    assert_close(got, want, dtype, atol=6 * torch.finfo(dtype).eps)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("tokens", [3, 11, 100])
def test_layer(tokens):
    check_layer(tokens, 3, 96, 48, 2)


@pytest.mark.parametrize(
    "options", [{"activation": "clamped_silu", "limit": 0.5}, {"activation": "situ"}], ids=str
)
def test_activations(options):
    check_layer(4, 3, 64, 64, 2, F16, expert_map=torch.tensor([2, -1, 0], device=DEVICE), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 30, 64, 130, 1100])
def test_model_sizes_are_right_and_repeatable(tokens):
    x, tensors = randn(tokens, 4096), checkpoint(4104, 4096, group=128, zeros=tokens % 4 == 2)
    want, weight = check_linear(x, tensors), pack(tensors)

    for _ in range(20):
        assert_same_bits(nq.int4_linear(x, weight), want)

    check_layer(tokens, 16, 2048, 256, 8)


def test_a_weight_is_stored_as_its_checkpoint():
    first, second = (checkpoint(24, 64, zeros=True) for _ in range(2))
    module = torch.nn.ModuleDict({"weight": pack(first)}).half()
    address = module.weight.words.data_ptr()
    assert_same_tensors(module.state_dict().values(), first)

    module.load_state_dict(torch.nn.ModuleDict({"weight": pack(second)}).state_dict())
    torch.save(module, file := io.BytesIO())
    file.seek(0)

    assert module.weight.words.data_ptr() == address

    for twin in (copy.deepcopy(module), torch.load(file, weights_only=False)):
        assert_same_tensors(nq.unpack_int4_weight(twin.weight, layout=PLAIN), second)

    with pytest.raises(RuntimeError, match=r"groups of 32.*; got \(24, 64\) in groups of 64"):
        module.weight.load_state_dict(pack(checkpoint(24, 64, group=64, zeros=True)).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": "marlin"}, "`layout` must be one of"),
        ({"layout": "ntops"}, "`packed` must have dtype torch.uint8"),
        ({"layout": "gptq"}, r"`scales` must have shape \(groups, 8\) .* layout 'gptq'"),
        ({"packed": torch.zeros(8, dtype=torch.int32)}, "`packed` must have two or three axes"),
        ({"scales": randn(24, 4)}, "`scales` must cut .* got 4 groups for K = 64"),
        ({"zeros": random_bytes(24, 2).int()}, r"`zeros` must have shape \(3, 2\)"),
    ],
)
def test_a_bad_checkpoint(change, message):
    packed, scales, _ = checkpoint(24, 64)

    with refused(message):
        nq.pack_int4_weight(**{"packed": packed, "scales": scales, "layout": PLAIN} | change)


def test_bad_calls():
    dense, experts = pack(checkpoint(24, 64)), pack(checkpoint(2, 48, 64))
    routes = randn(1, 64), torch.zeros(1, 1, dtype=torch.int32, device=DEVICE), randn(1, 1)

    for call, message in [
        (lambda: nq.int4_linear(randn(1, 64), experts), r"`weight` must have shape \(N, K\)"),
        (lambda: nq.int4_linear(randn(1, 32), dense), r"`x` must have shape \(1, 64\)"),
        (lambda: nq.int4_linear(randn(1, 64), randn(24, 64)), "must come from `pack_int4_weight`"),
        (lambda: nq.int4_grouped_gemm(randn(1, 1, 64), dense), r"must have shape \(E, N, K\)"),
        (
            lambda: nq.int4_moe(*routes, experts, pack(checkpoint(2, 64, 24, group=24))),
            "`down` must have a multiple of 16 columns",
        ),
    ]:
        with refused(message):
            call()


def test_many_experts_with_a_short_k_have_their_tiles_listed():
    check_layer(33, 80, 32, 32, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 280, 700, 2000])
def test_a_small_share_of_many_experts(tokens):
    check_layer(tokens, 260, 4096, 64, 8)


def test_a_plan_tells_weights_with_and_without_zero_points_apart(recordings):
    x = randn(2, 64)

    for zeros in (True, False, True, False):
        check_linear(x, checkpoint(24, 64, zeros=zeros))

    assert len(recordings) == 2
