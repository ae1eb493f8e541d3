"""What vendors' forks of Triton may do, tried with stand-ins. See `test_target.py` too."""

import contextlib
import re
from types import SimpleNamespace as Namespace

import pytest
import torch
import triton

import ntops_quant
from ntops_quant import reference, runtime, tuning
from ntops_quant.runtime import fallbacks, target
from ntops_quant.runtime.compiler import interpreter, launch, offline
from tests.machine_code import meta
from tests.support import BF16, E4M3, E5M2, F32, assert_close

pytestmark = pytest.mark.cpu


@pytest.fixture
def fork(monkeypatch):
    """Take CPU tensors the way of a GPU's, through a compiler that `refuses` some kernels."""
    fork = Namespace(refuses=None, compiled=[])

    def run(function, *arguments, grid, warmup, num_warps, num_stages, **options):
        in_loop = re.findall(r"num_stages=(\d+)", function.src)
        kernel = Namespace(warps=num_warps, stages=max([num_stages, *map(int, in_loop)]))
        fork.compiled.append((kernel.warps, kernel.stages))

        if fork.refuses(kernel):
            raise RuntimeError(f"no pass for {kernel.stages} stages")

        return Namespace(_init_handles=lambda: None)

    def interpret(function, compiled, grid, arguments, options):
        interpreter.run(function, grid, arguments)

    tiles = tuning.Fp8Tiles(16, 64, 1, stages=3, warps=8, swap=True)
    monkeypatch.setattr(tuning, "fp8_block_gemm", lambda *_: tiles)
    monkeypatch.setattr(target, "_detect", lambda _: target.Target(16, 131072, warp_size=64))
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr(launch, "launch", interpret)
    monkeypatch.setattr(fallbacks, "reported", [])
    runtime.kernel.cache_clear()
    yield fork
    runtime.kernel.cache_clear()


def operands():
    return *(torch.randn(n, 256).to(E4M3) for n in (5, 64)), torch.rand(5, 2), torch.rand(1, 2)


@pytest.mark.parametrize(
    ("refuses", "tried", "said"),
    [
        (lambda kernel: False, [(8, 3)], None),
        (lambda kernel: kernel.stages > 1, [(8, 3), (8, 1)], "num_warps=8, num_stages=1."),
        (lambda kernel: kernel.warps > 4, [(8, 3), (8, 1), (4, 1)], "and the plain loop."),
    ],
    ids=["nothing", "stages", "warps"],
)
def test_a_refused_schedule_gives_way_to_a_plainer_one(refuses, tried, said, fork, caplog):
    fork.refuses = refuses

    for arguments in (operands(), operands()):
        want = reference.fp8_block_gemm(*arguments, out_dtype=F32)
        assert_close(ntops_quant.fp8_block_gemm(*arguments), want, BF16)

    # The second call goes straight to what worked.
    assert fork.compiled == [*tried, tried[-1]]
    assert len(caplog.messages) == bool(said)
    assert not said or (said in caplog.text and "no pass for 3 stages" in caplog.text)


def test_if_no_schedule_compiles_the_first_error_is_raised_and_nothing_written(fork, caplog):
    fork.refuses, out = lambda kernel: True, torch.ones(5, 64, dtype=BF16)

    with pytest.raises(RuntimeError, match=r"refused `fp8_block_gemm`.*no pass for 3 stages"):
        ntops_quant.fp8_block_gemm(*operands(), out=out)

    assert (out == 1).all() and not caplog.messages


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has Triton's own launcher")
@pytest.mark.parametrize(("divisibility", "plans"), [(None, 1), (64, 3)])
def test_a_plan_keeps_to_the_alignment_that_was_compiled_for(
    divisibility, plans, recordings, monkeypatch
):
    if divisibility:
        monkeypatch.setattr(triton.JITFunction, "corex_divisibility", divisibility, raising=False)

    values, gain = torch.randn(256).to(BF16), torch.randn(64).to(BF16)

    for offset in (0, 64, 16, 80, 32, 128):  # In bytes.
        x = values[offset // 2 :][:64].view(1, 64)
        want = reference.rms_norm_gated(x.float(), gain)
        assert_close(ntops_quant.rms_norm_gated(x, gain), want, BF16)

    assert len(recordings) == plans


@pytest.mark.parametrize(("rows", "dtype"), [(1, E4M3), (128, E5M2)])
def test_other_chips_multiply_fp8_in_fp16_with_fp32_sums(rows, dtype):
    codes = (meta(n, 512, dtype=dtype) for n in (rows, 256))

    with offline.compiling("sm_80") as kernels:
        ntops_quant.fp8_block_gemm(*codes, meta(rows, 4, dtype=F32), meta(2, 4, dtype=F32))

    text = "".join(kernel.asm["ttir"] for kernel in kernels)
    dots = re.findall(
        r"tt\.dot.*: tensor<\S*x(\w+)> \* tensor<\S*x(\w+)> -> tensor<\S*x(\w+)>", text
    )

    assert set(dots) == {("f16", "f16", "f32")} and "f8E" not in text
