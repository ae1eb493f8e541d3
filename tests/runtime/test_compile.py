"""The interpreter accepts code that the compiler rejects, so each variant is compiled for sm_90."""

import pytest
import torch

import ntops_quant
from benchmarks.harness import ablations
from ntops_quant import tuning
from ntops_quant.layers import Rows
from ntops_quant.runtime.compiler import offline
from tests.machine_code import compiled, count, meta, overwritten_operands, product_loops
from tests.support import BF16, E4M3, E5M2, F16, F32

WIDE_LOAD, WIDE_STORE, SPILL = r"LDG\.E\.128", r"STG\.E\.128", r"STL"

pytestmark = [pytest.mark.hopper, pytest.mark.cpu]


@pytest.fixture(autouse=True)
def hoppers_own_path(monkeypatch):
    monkeypatch.delenv("NTOPS_QUANT_PORTABLE", raising=False)


def experts(rows, dtype=BF16, spread=0, uniform=False):
    weight = ntops_quant.pack_mxfp4_weight(
        meta(32, 5760, 1440, dtype=torch.uint8), meta(32, 5760, 90, dtype=torch.uint8)
    )
    weight.spread = spread
    x = meta(32, rows // 32, 2880, dtype=dtype) if uniform else meta(rows, 2880, dtype=dtype)
    offs = None if uniform else meta(32, dtype=torch.int32)

    return ntops_quant.mxfp4_grouped_gemm(x, weight, offs, bias=meta(32, 5760))


def linear(m, n=2112, k=7168, dtypes=(E4M3, E4M3), blocks=((1, 128), (128, 128)), scales=F32):
    grids = [(-(-rows // b[0]), -(-k // b[1])) for rows, b in zip((m, n), blocks, strict=True)]

    return ntops_quant.fp8_block_gemm(
        meta(m, k, dtype=dtypes[0]),
        meta(n, k, dtype=dtypes[1]),
        *(meta(*grid, dtype=scales) for grid in grids),
        block_a=blocks[0],
        block_b=blocks[1],
        bias=meta(n),
    )


def rope(cache, neox=False, heads=128):
    ntops_quant.mla_rope_cache(
        meta(9, dtype=torch.int64),
        meta(9, heads, 192)[..., 128:] if heads else None,
        meta(9, 576)[:, 512:],
        meta(9, 512),
        meta(99, 64),
        meta(9, dtype=torch.int64),
        meta(4, 64, 656 if "ds" in cache else 576, dtype=BF16 if cache == "auto" else torch.uint8),
        is_neox=neox,
        kv_cache_dtype=cache,
        kv_cache_scale=meta(1, dtype=F32),
    )


def layer(rows, dtype=BF16, **options):
    weights = [
        ntops_quant.pack_mxfp4_weight(
            *(meta(32, n, 2880 // per, dtype=torch.uint8) for per in (2, 32))
        )
        for n in (5760, 2880)
    ]
    routes = meta(rows // 4, 4, dtype=torch.int32), meta(rows // 4, 4, dtype=F32)
    biases = {"gate_up_bias": meta(32, 5760), "down_bias": meta(32, 2880)}

    return ntops_quant.mxfp4_moe(
        meta(rows // 4, 2880, dtype=dtype), *routes, *weights, **biases, **options
    )


def assert_weights_go_from_registers_to_wgmma(code):
    steps = product_loops(code)

    assert steps

    for step in steps:
        assert count(step, r"HGMMA\S+ R\d+, R\d+")
        assert not count(step, rf"\bSTS|SHFL|{SPILL}")

        # Short of registers, the assembler waits for each `wgmma`.
        assert count(step, r"DEPBAR.LE gsb0, 0x0") <= count(step, "HGMMA") // 4


# `test_decoding_code.py` compiles the kinds of pipeline.
@pytest.mark.parametrize(("rows", "dtype"), [(4, BF16), (4, F16), (1024, F16)])
def test_mxfp4_gemm(rows, dtype):
    assert_weights_go_from_registers_to_wgmma(compiled(lambda: experts(rows, dtype))[-1])


@pytest.mark.parametrize(
    ("rows", "options"),
    [(4, {}), (64, {"expert_map": meta(64, dtype=torch.int64)})],
    ids=["1", "16"],
)
def test_mxfp4_layer(rows, options):
    *sorting, gate_up, down, _ = compiled(lambda: layer(rows, **options))

    assert bool(sorting) == (rows > 16)
    assert_weights_go_from_registers_to_wgmma(gate_up)
    assert_weights_go_from_registers_to_wgmma(down)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(
    "options",
    [
        {"rows": 64, "uniform": True},
        {"rows": 999, "dtype": F16, "spread": 99},
        {"rows": 4, "spread": 99},
    ],
    ids=str,
)
def test_mxfp4_other_variants(options):
    assert count(compiled(lambda: experts(**options))[-1], "HGMMA")


# `test_ordering.py` compiles every kind of pipeline.
@pytest.mark.parametrize(("m", "n"), [(16, 2112), (128, 24576), (4096, 7168)])
def test_fp8_gemm_is_on_fp8_tensor_cores(m, n):
    code = compiled(lambda: linear(m, n))[0]

    assert count(code, "QGMMA") and count(code, "UTMALDG")
    assert_warpgroups_run_freely(code)


@pytest.mark.parametrize("m", [16, 32])
def test_few_rows_with_a_short_k_load_16_bytes_at_a_time_without_a_pipeline(m):
    (code,) = compiled(lambda: linear(m, k=384))

    assert count(code, "QGMMA") and count(code, r"LDGSTS\S*128") and not count(code, "UTMALDG")


def assert_warpgroups_run_freely(code):
    steps = product_loops(code)

    assert count(code, "USETMAXREG") and steps
    assert not any(count(step, r"\bBAR\.|STL|LDL") for step in steps)


def fp8_layer(tokens, **options):
    routes = meta(tokens, 8, dtype=torch.int32), meta(tokens, 8, dtype=F32)
    weights = meta(128, 1536, 2048, dtype=E4M3), meta(128, 2048, 768, dtype=E4M3)
    size = options.get("block", (128,))[0]
    scales = (meta(128, w.shape[1] // size, w.shape[2] // size, dtype=F32) for w in weights)

    return ntops_quant.fp8_moe(meta(tokens, 2048), *routes, *weights, *scales, **options)


@pytest.mark.parametrize("tokens", [16, 8192])
def test_fp8_experts_run_in_the_pipeline(tokens):
    *_, gate_up, down, _ = compiled(lambda: fp8_layer(tokens, activation="situ", pow2_scale=True))

    for code in (gate_up, down):
        assert_warpgroups_run_freely(code)


@pytest.mark.parametrize(("tokens", "size"), [(1, 128), (64, 128), (4096, 64), (4096, 32)])
def test_other_fp8_experts_are_on_the_tensor_cores(tokens, size):
    kernels = compiled(lambda: fp8_layer(tokens, block=(size, size)))

    assert sum(count(code, "MMA") > 0 for code in kernels) == 2


@pytest.mark.parametrize(
    ("view", "fetches"),
    [
        (lambda w: w, 2),
        (lambda w: w[..., :1024], 0),
        (lambda w: w.flatten()[8 : 8 + 2**20].view(128, 64, 128), 0),
    ],
    ids=["contiguous", "with gaps", "unaligned"],
)
def test_the_sort_prefetches_only_weights_that_lie_in_one_aligned_run(view, fetches):
    ids, weights = meta(16, 8, dtype=torch.int32), view(meta(128, 1536, 2048, dtype=E4M3))
    (code,) = compiled(lambda: Rows.of_routes(ids, ids.float(), None, 128).sort(False, weights))

    assert count(code, "UBLKPF") == fetches


def early_fetches(code):
    return [at for at, text in code.items() if "CCTL.E.PF2" in text or "LTC128B" in text]


@pytest.mark.parametrize("layer", ["linear", "experts"])
def test_a_layers_gemm_fetches_weights_before_it_waits(layer):
    if layer == "linear":
        weight = meta(5120, 2048, dtype=E4M3), meta(40, 16, dtype=F32)
        _, code = compiled(lambda: ntops_quant.fp8_linear(meta(16, 2048), *weight))
    else:
        *_, code, _ = compiled(lambda: fp8_layer(16))

    last_wait = max(at for at, text in code.items() if "ACQBULK" in text)

    assert max(early_fetches(code)) < last_wait


def test_no_gemm_reads_a_table_of_tiles_while_it_is_written():
    rule = tuning.fp8_experts

    def tiles(*sizes):
        return rule(*sizes)._replace(prefetch_steps=4, block_m=128 if "down" in sizes else 64)

    with ablations.replaced(tuning, "fp8_experts", tiles):
        _, _, _, gate_up, _, down, _ = compiled(lambda: fp8_layer(16))

    assert all(count(code, "UTMALDG") and not early_fetches(code) for code in (gate_up, down))


def test_a_down_projection_after_narrow_tiles_takes_a_cast_and_the_pipeline():
    with offline.compiling() as kernels:
        fp8_layer(4)

    *_, gate_up, cast, down, _ = kernels
    code = offline.machine_code(down)

    assert (gate_up.name, cast.name) == ("fp8_gated_gemm", "fp8_quant_per_group")
    assert count(code, "UTMALDG") and not early_fetches(code)


@pytest.mark.parametrize(("tokens", "then"), [(4, "int4_grouped_gemm"), (16, "list_tiles")])
def test_the_sort_lets_a_small_kernel_start_early_but_no_gemm(tokens, then):
    weights = int4_weight(384, 512, 7168, group=32), int4_weight(384, 7168, 256, group=32)
    routes = meta(tokens, 8, dtype=torch.int32), meta(tokens, 8, dtype=F32)

    with offline.compiling() as kernels:
        ntops_quant.int4_moe(meta(tokens, 7168), *routes, *weights)

    assert [kernel.name for kernel in kernels[:2]] == ["sort_routes", then]
    assert ("launch_dependents" in kernels[0].asm["ptx"]) == (then == "list_tiles")


@pytest.mark.parametrize("tokens", [1, 4, 8192])
def test_a_layers_kernels_are_dependent_launches_and_a_lone_cast_is_not(tokens):
    with offline.compiling() as kernels:
        ntops_quant.fp8_quant_per_group(meta(tokens, 2048))
        fp8_layer(tokens)

    launches = [(k.metadata.launch_pdl, "griddepcontrol.wait" in k.asm["ptx"]) for k in kernels]

    assert launches[0] == (False, False) and set(launches[1:]) == {(True, True)}


def int4_weight(*shape, group=128, zeros=False, dtype=BF16):
    *experts, n, k = shape

    return ntops_quant.pack_int4_weight(
        meta(*experts, n, k // 8, dtype=torch.int32),
        meta(*experts, n, k // group, dtype=dtype),
        meta(*experts, n // 8, k // group, dtype=torch.int32) if zeros else None,
        layout="compressed-tensors",
    )


@pytest.mark.parametrize(
    ("rows", "options"),
    [(9000, {}), (30, {"group": 4096, "dtype": F32}), (60, {"group": 32, "zeros": True})],
    ids=str,
)
def test_int4_gemm(rows, options):
    weight = int4_weight(28672, 4096, **options)
    code, *_ = compiled(lambda: ntops_quant.int4_linear(meta(rows, 4096), weight))
    assert_weights_go_from_registers_to_wgmma(code)


def nvfp4_weight(*shape):
    *rows, k = shape
    tensors = meta(*rows, k // 2, dtype=torch.uint8), meta(*rows, k // 16, dtype=E4M3)

    return ntops_quant.pack_nvfp4_weight(*tensors, meta(dtype=F32))


def channel_weight(*shape):
    scales = meta(*shape[:-1], 1, dtype=F32)

    return ntops_quant.pack_fp8_weight(meta(*shape, dtype=E4M3), scales, block=(1, -1))


def generic_linear(weight, rows, dtype=BF16, **options):
    return ntops_quant.linear(meta(rows, 4096, dtype=dtype), weight(28672, 4096), **options)


def generic_layer(weight, tokens, **options):
    routes = meta(tokens, 8, dtype=torch.int32), meta(tokens, 8, dtype=F32)
    n = 768 if options.get("activation") == "relu2" else 1536
    weights = weight(128, n, 2048), weight(128, 2048, 768)

    return ntops_quant.moe(meta(tokens, 2048), *routes, *weights, **options)


@pytest.mark.parametrize(("rows", "dtype"), [(1, F16), (9000, BF16)])
def test_nvfp4_gemm(rows, dtype):
    code, *_ = compiled(lambda: generic_linear(nvfp4_weight, rows, dtype))
    assert_weights_go_from_registers_to_wgmma(code)


@pytest.mark.parametrize(("rows", "dtype"), [(1, F16), (9000, BF16)])
def test_fp8_weights_with_16_bit_inputs_are_on_the_16_bit_tensor_cores(rows, dtype):
    code, *_ = compiled(lambda: generic_linear(channel_weight, rows, dtype))

    assert count(code, "HGMMA") and not count(code, SPILL)


@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_fp8_experts_with_16_bit_inputs(activation):
    options = {"activation": activation, "weights_on_input": True}
    kernels = compiled(lambda: generic_layer(channel_weight, 128, **options))

    assert sum(count(code, "HGMMA") > 0 for code in kernels) == 2


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(
    "options",
    [
        {"m": 7, "dtypes": (E5M2, E4M3), "scales": torch.uint8},
        {
            "m": 4000,
            "dtypes": (E4M3, E5M2),
            "scales": torch.uint8,
            "blocks": ((128, 128), (1, 128)),
        },
        {"m": 100, "k": 4104},
        {"m": 100, "blocks": ((1, 16), (32, 64))},
    ],
    ids=str,
)
def test_fp8_gemm_other_variants(options):
    assert any(count(code, "GMMA") for code in compiled(lambda: linear(**options)))


def test_a_linear_layer_with_a_short_k_casts_few_rows_inside_its_gemm():
    weight = meta(7168, 256, dtype=E4M3), meta(56, 2, dtype=F32)
    (gemm,) = compiled(lambda: ntops_quant.fp8_linear(meta(16, 256), *weight, pow2_scale=True))

    assert count(gemm, "GMMA")


@pytest.mark.parametrize(
    ("gate", "activation", "extras", "width"),
    [
        ("before", "swish", False, 128),
        ("before", "sigmoid", True, 128),
        ("after", "swish", True, 128),
        ("after", "sigmoid", False, 128),
        ("none", "swish", True, 7168),
        ("before", "swish", True, 7168),
        ("before", "swish", True, 65536),
    ],
)
def test_norm_moves_16_bytes_at_a_time(gate, activation, extras, width):
    x, weight = meta(9, width), meta(width)
    options = {"bias": weight, "residual": x} if extras else {}
    options |= {"activation": activation, "norm_before_gate": gate == "after"}
    z = None if gate == "none" else x
    (code,) = compiled(lambda: ntops_quant.rms_norm_gated(x, weight, z, **options))

    assert count(code, WIDE_LOAD) == count(code, "LDG") > 0
    assert count(code, WIDE_STORE) == count(code, "STG") > 0


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(
    ("cache", "neox"),
    [("auto", False), ("auto", True), ("fp8", True), ("fp8_e5m2", False), ("fp8_ds_mla", False)],
)
def test_rope_moves_queries_16_bytes_at_a_time(cache, neox):
    (code,) = compiled(lambda: rope(cache, neox))

    assert count(code, WIDE_LOAD) >= 2
    assert count(code, WIDE_STORE) >= 2


def test_rope_on_keys_alone_leaves_the_stand_in_alone():
    assert not count(compiled(lambda: rope("auto", heads=0))[0], WIDE_STORE)


def test_the_register_check_sees_a_race():
    step = ["LDS.128 R8, [R1]", "HGMMA.64x16x16 R24, R8, gdesc[UR8], R24, gsb0"]

    def race(pending):
        wait = f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}"

        return overwritten_operands(dict(enumerate([*step, wait, "@P0 BRA 0x0"])))

    assert (race(1), race(0)) == (step[:1], [])


def fake(x, scale, **options):
    y = ntops_quant.fake_quant(x.requires_grad_(), scale, scale.int(), **options)

    return y.backward(meta(*x.shape))


ROWS, WIDTH = 4096, 7168
GROUP_SCALES = meta(ROWS, WIDTH // 128, dtype=F32)
ONE = meta(1, dtype=F32)
E8M0_COLUMNS = {"pow2_scale": True, "scale_layout": "tma", "scale_dtype": torch.uint8}

# Each of these reads its input once.
ENCODERS = {
    "static": lambda x: ntops_quant.fp8_quant_per_tensor(x, ONE, fmt="e5m2"),
    "half away": lambda x: ntops_quant.fp8_quant_per_tensor(x, ONE, rounding="half_away"),
    "token": lambda x: ntops_quant.fp8_quant_per_token(x, fmt="e5m2"),
    "bounded token": lambda x: ntops_quant.fp8_quant_per_token(x, scale_ub=ONE),
    "group": ntops_quant.fp8_quant_per_group,
    "pow2 group": lambda x: ntops_quant.fp8_quant_per_group(x, **E8M0_COLUMNS),
    "block": ntops_quant.fp8_quant_per_block,
    "pow2 block": lambda x: ntops_quant.fp8_quant_per_block(x, **E8M0_COLUMNS),
    "e5m6": ntops_quant.e5m6_encode,
    "pow2 e5m6": lambda x: ntops_quant.e5m6_encode(x, pow2_scale=True),
    "mxfp4 floor": ntops_quant.mxfp4_quant,
    "mxfp4 ceil": lambda x: ntops_quant.mxfp4_quant(x, scale_mode="ceil"),
    "mxfp4 even": lambda x: ntops_quant.mxfp4_quant(x, scale_mode="even"),
    "int4": ntops_quant.int4_quant,
    "static int4": lambda x: ntops_quant.int4_quant(x, GROUP_SCALES, encoding="offset8"),
}
OTHER_CASTS = {
    "dynamic": ntops_quant.fp8_quant_per_tensor,
    "wide": lambda x: ntops_quant.fp8_quant_per_token(x.view(16, -1)),
    "silu": ntops_quant.silu_mul_fp8,
    "norm": lambda x: ntops_quant.rms_norm_gated_fp8(x, x[0], x),
    "pow2 norm": lambda x: ntops_quant.rms_norm_gated_fp8(x, x[0], residual=x, **E8M0_COLUMNS),
    "from tensor": lambda x: ntops_quant.fp8_dequant(x.to(E5M2), ONE),
    "from groups": lambda x: ntops_quant.fp8_dequant(x.to(E4M3), GROUP_SCALES, block=(1, 128)),
    "from blocks": lambda x: ntops_quant.fp8_dequant(
        x.to(E4M3), GROUP_SCALES[:32].byte(), block=(128, 128)
    ),
    "from e5m6": lambda x: ntops_quant.e5m6_decode(
        meta(ROWS, WIDTH // 2 * 3, dtype=torch.uint8), meta(ROWS, 1, dtype=F32)
    ),
    "from mxfp4": lambda x: ntops_quant.mxfp4_dequant(x.byte(), x[:, ::16].byte()),
    "from int4": lambda x: ntops_quant.int4_dequant(x[:, ::2].byte(), GROUP_SCALES, cols=WIDTH),
    "fake": lambda x: fake(x, ONE),
    "fake by row": lambda x: fake(x, meta(ROWS, dtype=F32), axis=0),
    "fake by column": lambda x: fake(x, meta(WIDTH, dtype=F32), axis=1),
    "fake fp8": lambda x: ntops_quant.fake_quant_fp8(x.requires_grad_(), ONE).backward(x.detach()),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_read_their_input_once_and_16_bytes_at_a_time(name):
    (code,) = compiled(lambda: ENCODERS[name](meta(ROWS, WIDTH)))
    whole_rows = "token" in name or "e5m6" in name
    tiles = tuning.cast(ROWS * WIDTH, WIDTH if whole_rows else 16, True, 4 if "4" in name else 8)
    tiles = tuning.block_cast(ROWS * WIDTH, 128, 128, True) if "block" in name else tiles

    assert 0 < count(code, WIDE_LOAD) <= tiles.block * tiles.chunk // (tiles.warps * 32 * 8)
    assert not count(code, SPILL)


@pytest.mark.parametrize("name", OTHER_CASTS)
def test_other_casts_move_16_bytes_at_a_time(name):
    for code in compiled(lambda: OTHER_CASTS[name](meta(ROWS, WIDTH))):
        assert count(code, WIDE_STORE if name.startswith("from") else WIDE_LOAD)
        assert not count(code, SPILL)
