import pytest
import torch

from ntops_quant import fp8_block_gemm, reference, runtime, tuning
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
    every_value,
    far_apart,
    padded,
    randn,
    random_bytes,
    refused,
    transposed,
)

# One row count for the few-rows kernel, and one for the many-rows kernel.
ROWS = pytest.mark.parametrize("m", [5, 130])


def make(m, n, k, block_a=(1, 128), block_b=(128, 128), dtypes=(E4M3, E4M3), **changes):
    def scales(shape, block):
        grid = [1 if b == -1 else -(-size // b) for size, b in zip(shape, block, strict=True)]

        return torch.rand(grid, device=DEVICE) + 0.25

    return {
        "a": randn(m, k, dtype=dtypes[0]),
        "b": randn(n, k, dtype=dtypes[1]),
        "scale_a": scales((m, k), block_a),
        "scale_b": scales((n, k), block_b),
        "block_a": block_a,
        "block_b": block_b,
    } | changes


def check(arguments):
    got = fp8_block_gemm(**arguments)
    want = reference.fp8_block_gemm(**arguments | {"out_dtype": F32})

    # Hopper's FP8 tensor cores keep about 14 bits within a K block.
    assert_close(got, want, arguments.get("out_dtype", BF16), atol=2**-8 if got.is_cuda else 2**-16)

    return got


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (3, 576, 256), (3, 256, 64), (33, 70, 1300), (129, 192, 336)]
)
def test_ragged_sizes(m, n, k):
    check(make(m, n, k, bias=randn(n)))


@pytest.mark.parametrize(
    ("m", "n", "k", "processors", "tile"),
    [
        (16, 64, 384, 132, (16, 64, 1)),
        (16, 64, 2176, 132, (64, 32, 1)),
        (70, 40, 3584, 16, (64, 64, 7)),
        (5, 100, 4096, 4, (64, 64, 2)),
        (20, 100, 4096, 4, (64, 128, 4)),
        (100, 250, 400, 4, (64, 128, 1)),
        (250, 128, 144, 4, (128, 64, 1)),
        (380, 256, 144, 4, (192, 128, 1)),
        (500, 200, 528, 2, (256, 128, 1)),
    ],
)
def test_tile_rules(m, n, k, processors, tile, monkeypatch):
    """A GPU with few SMs takes the large tiles for sizes that the interpreter can afford."""
    target = runtime.target_of(torch.empty(0, device=DEVICE).device)._replace(processors=processors)
    monkeypatch.setattr(runtime, "target_of", lambda _: target)
    check(make(m, n, k, bias=randn(n, dtype=F32), out_dtype=F16))

    if target.tma:
        assert tuning.fp8_block_gemm(m, n, k, 128, 128, True, False, target)[:3] == tile


def test_few_rows_split_a_long_k_that_tma_cannot_load():
    check(make(16, 64, 2180, bias=randn(64, dtype=F32)))


@pytest.mark.gpu
@pytest.mark.parametrize("k", [640, 2048])
@pytest.mark.parametrize("block", [(-1, -1), (256, 128)], ids=str)
def test_two_parts_of_a_tile_that_share_their_scales(k, block):
    check(make(1024, 4096, k, block, block))


@pytest.mark.usefixtures("both_paths")
def test_many_rows():
    check(make(200, 40, 1040, dtypes=(E4M3, E5M2), bias=randn(40)))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 24, 48, 100, 129, 200, 700, 3001])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2120, 1168)])
@pytest.mark.parametrize("layout", [padded, transposed, lambda t: padded(t.T, -len(t) % 4).T])
def test_both_back_ends_agree_to_the_bit(m, n, k, layout, monkeypatch):
    arguments = make(m, n, k, bias=randn(n))
    arguments["scale_a"] = layout(arguments["scale_a"])
    check(arguments)
    want = fp8_block_gemm(**arguments, batch_invariant=True)
    monkeypatch.setattr(tuning, "fp8_block_gemm", lambda *_: tuning.Fp8Tiles(64, 128, 1, 2))
    runtime.forget_plans()

    if runtime.target_of(want.device).tma:
        assert_same_bits(fp8_block_gemm(**arguments), want)


@ROWS
@pytest.mark.parametrize(
    ("block_a", "block_b"),
    [
        ((1, 128), (1, 128)),
        ((128, 128), (1, 256)),
        ((1, 64), (32, 128)),
        ((1, -1), (1, -1)),
        ((-1, -1), (-1, -1)),
        ((3, 100), (48, 200)),
    ],
)
def test_block_shapes(m, block_a, block_b):
    check(make(m, 72, 272, block_a, block_b, out_dtype=F32))


@pytest.mark.usefixtures("both_paths")
def test_blocks_narrower_than_the_tensor_core():
    check(make(4, 20, 40, (2, 8), (1, 12)))


@ROWS
@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("dtypes", [(E5M2, E5M2), (E4M3, E5M2), (E5M2, E4M3)])
def test_formats(m, dtypes):
    check(make(m, 40, 256, dtypes=dtypes))


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_code(dtype):
    codes, one = every_value(dtype)[:, None], torch.ones(1, 1, device=DEVICE)
    y = fp8_block_gemm(one.to(dtype), codes, one, one, block_b=(-1, -1), out_dtype=F32)

    torch.testing.assert_close(y, codes.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_code_in_every_byte_of_a_word(dtype):
    codes, one = every_value(dtype), torch.ones(1, 1, device=DEVICE)
    b = torch.zeros(4, 256, 16, dtype=torch.uint8, device=DEVICE)
    b.diagonal(dim1=0, dim2=2).copy_(codes.view(torch.uint8)[:, None])
    a = (2.0 ** torch.arange(16, device=DEVICE).clamp(max=4))[None].to(dtype)
    y = fp8_block_gemm(a, b.view(dtype).flatten(0, 1), one, one, block_b=(-1, -1), out_dtype=F32)
    want = a[0, :4, None].float() * codes.float()

    torch.testing.assert_close(y.view(4, 256), want, rtol=0, atol=0, equal_nan=True)


@ROWS
def test_e8m0_scales(m):
    scale_a = random_bytes(m, 3, low=124, high=130).view(E8M0)

    check(make(m, 136, 384, scale_a=scale_a, scale_b=random_bytes(2, 3, low=124, high=130)))


def test_every_e8m0_byte():
    scales, one = every_value(torch.uint8)[:, None], torch.ones(1, 1, device=DEVICE)
    ones = one.expand(256, 1).to(E4M3)
    y = fp8_block_gemm(ones[:1], ones, one, scales, block_b=(1, 128), out_dtype=F32)

    assert_same_bits(y[0].cpu(), torch.tensor([2.0 ** (b - 127) for b in range(255)] + [torch.nan]))


def test_fp32_scales_are_not_cut_to_powers_of_two():
    ones, one = torch.ones(1, 128, device=DEVICE).to(E4M3), torch.ones(1, 1, device=DEVICE)

    assert fp8_block_gemm(ones, ones, one * 1.5, one).item() == 192


def test_k_blocks_add_up_in_fp32():
    ones = torch.ones(130, 512, device=DEVICE).to(E4M3)
    scale_a = torch.tensor([2.0**20, 1, 1, -(2.0**20)], device=DEVICE).expand(130, 4)

    assert (fp8_block_gemm(ones, ones, scale_a, torch.ones_like(scale_a[:2])) == 256).all()


@ROWS
def test_layouts_give_the_same_bits(m):
    arguments = make(m, 136, 400)
    views = {"a": padded, "b": padded, "scale_a": transposed, "scale_b": transposed}
    strided = {name: view(arguments[name]) for name, view in views.items()}

    assert_same_bits(fp8_block_gemm(**arguments | strided), check(arguments))


@pytest.mark.parametrize("view", [transposed, lambda tensor: padded(tensor, 3)])
def test_strides_that_tma_cannot_take(view):
    arguments = make(130, 40, 256)

    check(arguments | {name: view(arguments[name]) for name in ("a", "b")})


@ROWS
def test_weights_beyond_32_bit_offsets(m):
    arguments = make(m, 3, 128)

    check(arguments | {"b": far_apart(arguments["b"])})


@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_leading_axes(leading):
    arguments = make(6, 24, 256)

    for name in ("a", "scale_a"):
        arguments[name] = arguments[name].unflatten(0, leading) if leading else arguments[name][0]

    assert check(arguments).shape == (*leading, 24)


@pytest.mark.parametrize(("m", "n"), [(0, 24), (3, 0)])
def test_empty_result(m, n):
    y = fp8_block_gemm(**make(m, n, 256))

    assert (y.shape, y.dtype) == ((m, n), BF16)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 17, 64, 100, 257, 777, 4099, 9001])
@pytest.mark.parametrize(("n", "k"), [(576, 7168), (7168, 2048)])
def test_model_sizes_are_right_and_repeatable(m, n, k):
    arguments = make(m, n, k, bias=randn(n))

    assert_same_bits(check(arguments), fp8_block_gemm(**arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": randn(4, 256)}, "`a` must have dtype torch.float8_e4m3fn or .*; got torch.bfloat16"),
        ({"b": randn(256, 576, dtype=E4M3)}, r"`b` must have shape \(N, 256\); got \(256, 576\)"),
        ({"scale_a": randn(2, 4, dtype=F32)}, r"`scale_a` must have shape \(4, 2\)"),
        ({"scale_b": randn(4, 2, dtype=F32)}, r"`scale_b` must have shape \(5, 2\) .*got \(4, 2\)"),
        ({"scale_b": randn(5, 2).double()}, "`scale_b` must have dtype"),
        ({"scale_b": randn(5, 2, dtype=F32).to("meta")}, "`scale_b` must be on"),
        ({"block_a": (0, 128)}, "`block_a` must be two integers"),
        ({"block_b": 128}, "`block_b` must be two integers"),
        ({"a": randn(2, 2, 256, dtype=E4M3), "block_a": (2, 128)}, "`block_a` must be one row"),
        ({"bias": randn(4)}, r"`bias` must have shape \(576,\)"),
        ({"out_dtype": torch.int8}, "`out_dtype` must be one of"),
    ],
)
def test_bad_input(change, message):
    with refused(message):
        fp8_block_gemm(**make(4, 576, 256) | change)
