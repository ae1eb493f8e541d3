import copy

import pytest
import torch

from ntops_quant import mla_rope_cache, reference
from tests.support import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    F16,
    F32,
    assert_same_bits,
    every_value,
    far_apart,
    padded,
    randn,
    random_bytes,
    refused,
)

WRITTEN = ("q_pe", "k_pe", "kv_cache")


def indices(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def make(cache="auto", *, tokens=4, heads=3, rotary=64, latent=512, dtype=BF16, page=5, **changes):
    entry = 656 if cache == "fp8_ds_mla" else latent + rotary
    shape = (-(-tokens // page) + 2, page, entry)

    return {
        "positions": torch.randint(20, (tokens,), device=DEVICE),
        "q_pe": randn(tokens, heads, 3 * rotary, dtype=dtype)[..., -rotary:],
        "k_pe": randn(tokens, latent + rotary, dtype=dtype)[:, -rotary:],
        "kv_c": randn(tokens, latent, dtype=dtype),
        "cos_sin_cache": randn(20, rotary, dtype=dtype),
        "slot_mapping": torch.randperm(shape[0] * page, device=DEVICE)[:tokens],
        "kv_cache": randn(*shape, dtype=dtype) if cache == "auto" else random_bytes(*shape),
        "kv_cache_dtype": cache,
        "kv_cache_scale": torch.tensor([0.37], device=DEVICE),
    } | changes


def whole_buffer(tensor):
    """Return all the memory behind a view, to see that the gaps in it stay as they were."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def check(arguments):
    wanted = copy.deepcopy(arguments)
    reference.mla_rope_cache(**wanted)

    assert mla_rope_cache(**arguments) is None

    for name in (*WRITTEN, "kv_c"):
        if arguments[name] is not None:
            assert_same_bits(whole_buffer(arguments[name]), whole_buffer(wanted[name]))


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("is_neox", [False, True])
@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_e5m2", "fp8_ds_mla"])
def test_layouts(cache, is_neox):
    check(make(cache, is_neox=is_neox))


@pytest.mark.parametrize("is_neox", [False, True])
@pytest.mark.parametrize(("heads", "rotary", "latent"), [(1, 2, 1), (20, 48, 100), (130, 64, 512)])
def test_sizes(heads, rotary, latent, is_neox):
    check(make(heads=heads, rotary=rotary, latent=latent, dtype=F16, is_neox=is_neox))


def test_fp16_in_a_ds_mla_cache_with_tiny_and_zero_groups():
    arguments = make("fp8_ds_mla", dtype=F16, kv_cache_scale=None)
    arguments["kv_c"][:, :128] = 0
    arguments["kv_c"][:, 128:256] *= 1e-3
    arguments["kv_c"][:, 256] = 448

    check(arguments)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_fp32_table(dtype):
    arguments = make(dtype=dtype, cos_sin_cache=randn(20, 64, dtype=F32))
    wanted = copy.deepcopy(arguments)
    reference.mla_rope_cache(**wanted)
    mla_rope_cache(**arguments)

    for name in WRITTEN:
        torch.testing.assert_close(arguments[name], wanted[name])


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(("cache", "fp8"), [("fp8_e4m3", E4M3), ("fp8_e5m2", E5M2)])
@pytest.mark.parametrize(("dtype", "scale"), [(BF16, 1.0), (F16, 0.37)])
def test_every_value_is_encoded_exactly(cache, fp8, dtype, scale):
    arguments = make(cache, tokens=16, latent=4096, dtype=dtype, q_pe=None)
    arguments["kv_c"] = every_value(dtype).view(16, 4096)
    arguments["kv_cache"] = arguments["kv_cache"].view(fp8)
    arguments["kv_cache_scale"].fill_(scale)
    wanted = {name: t.clone() if torch.is_tensor(t) else t for name, t in arguments.items()}
    reference.mla_rope_cache(**wanted)
    mla_rope_cache(**arguments)

    assert_same_bits(arguments["kv_cache"], wanted["kv_cache"])


def test_keys_alone_with_a_head_axis():
    check(make(q_pe=None, k_pe=randn(4, 1, 64)))


@pytest.mark.parametrize(
    "slots",
    [(5, -1, 14, -1), (3, 15, -5, 2**40), (7, 2), ()],
    ids=["padding", "outside", "short", "none"],
)
def test_tokens_without_a_slot_are_rotated_and_not_stored(slots):
    check(make(slot_mapping=indices(*slots)))


def test_position_outside_the_table_gives_zeros():
    arguments = make(positions=indices(-1, 20, 2**40, 3))
    mla_rope_cache(**arguments)

    assert [bool(row.any()) for row in arguments["q_pe"]] == [False, False, False, True]


def test_strided_cache_and_int32_indices():
    arguments = make(positions=indices(*range(8), dtype=torch.int32)[::2])
    arguments["slot_mapping"] = arguments["slot_mapping"].int()
    arguments["kv_cache"] = padded(arguments["kv_cache"], 3)
    arguments["q_pe"] = randn(3, 4, 64).transpose(0, 1)

    check(arguments)


def test_cache_beyond_32_bit_offsets():
    arguments = make("fp8", slot_mapping=indices(0, 14, 7, 10, dtype=torch.int32))
    wanted = copy.deepcopy(arguments)
    arguments["kv_cache"] = far_apart(arguments["kv_cache"])
    reference.mla_rope_cache(**wanted)
    mla_rope_cache(**arguments)

    assert_same_bits(arguments["kv_cache"], wanted["kv_cache"])


def test_no_tokens():
    check(make(tokens=0))


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["auto", "fp8_ds_mla"])
def test_many_tokens(cache):
    check(make(cache, tokens=5000, heads=128, page=64))


@pytest.mark.parametrize(
    ("cache", "change", "message"),
    [
        ("int8", {}, "`kv_cache_dtype` must be one of"),
        ("auto", {"positions": indices(1, 2)}, r"`positions` must have shape \(4,\); got \(2,\)"),
        ("auto", {"positions": randn(4)}, "`positions` must have dtype"),
        ("auto", {"q_pe": randn(4, 3, 32)}, r"`q_pe` must have shape \(4, heads, 64\)"),
        ("auto", {"q_pe": randn(4, 1, 64).expand(4, 3, 64)}, "`q_pe` must not overlap itself"),
        ("auto", {"k_pe": randn(4, 2, 64)}, "`k_pe` must have shape"),
        ("auto", {"k_pe": randn(4, 63)}, "`k_pe` must have a positive, even width; got 63"),
        ("auto", {"kv_c": randn(4, 512, dtype=F16)}, "`kv_c` must have dtype torch.bfloat16"),
        ("auto", {"cos_sin_cache": randn(20, 32)}, "`cos_sin_cache` must have shape"),
        ("auto", {"slot_mapping": indices(*range(5))}, "`slot_mapping` must have at most 4"),
        ("auto", {"kv_cache": randn(2, 4, 512)}, r"shape \(blocks, block_size, 576\)"),
        ("auto", {"kv_cache": random_bytes(2, 4, 576)}, "`kv_cache` must have dtype"),
        ("fp8", {"kv_cache": random_bytes(2, 4, 576).view(E5M2)}, "`kv_cache` must have dtype"),
        ("fp8", {"kv_cache_scale": None}, "`kv_cache_scale` must be given"),
        ("fp8", {"kv_cache_scale": randn(2, dtype=F32)}, "`kv_cache_scale` must have one"),
        ("fp8_ds_mla", {"kv_c": randn(4, 256)}, "must have widths 512 and 64"),
        ("fp8_ds_mla", {"kv_cache": padded(random_bytes(2, 4, 656), 1)}, "4-byte boundaries"),
    ],
)
def test_bad_input_overwrites_nothing(cache, change, message):
    arguments = make(cache) | change
    before = {name: arguments[name].clone() for name in WRITTEN}

    with refused(message):
        mla_rope_cache(**arguments)

    for name in WRITTEN:
        assert_same_bits(arguments[name], before[name])
