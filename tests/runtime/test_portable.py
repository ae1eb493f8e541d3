"""Each GPU's path compiles and fits its shared memory. CI adds the other Tritons."""

import collections
import itertools
import os
import re
from pathlib import Path

import pytest

import ntops_quant
from ntops_quant import tuning
from ntops_quant.runtime.compat import TRITON
from ntops_quant.runtime.compiler import offline
from tests.calls import NAMES, make
from tests.machine_code import meta, mixes_rows
from tests.runtime.test_compile import (
    channel_weight,
    fp8_layer,
    generic_linear,
    int4_weight,
    layer,
    linear,
    nvfp4_weight,
    rope,
)

pytestmark = pytest.mark.cpu

# Between them, these use every device function that depends on the GPU, and the largest tiles.
CALLS = {
    "experts": lambda: layer(32768),
    "few rows": lambda: make("fp8_linear").on_meta().run(),
    "deepest pipeline": lambda: linear(64, 7168),
    "words": lambda: linear(128, 7168),
    "widened": lambda: linear(4096, 7168),
    "fp8 experts": lambda: fp8_layer(4096),
    "int4": lambda: ntops_quant.int4_linear(meta(999, 4096), int4_weight(4096, 4096, zeros=True)),
    "nvfp4": lambda: generic_linear(nvfp4_weight, 999),
    "fp8 by channel": lambda: generic_linear(channel_weight, 999, input_quant="fp8_per_token"),
    "16-bit inputs": lambda: generic_linear(channel_weight, 999),
    "rope": lambda: rope("fp8_ds_mla"),
    **{
        name: lambda name=name: make(name).on_meta().run()
        for name in ("rms_norm_gated_fp8", "silu_mul_fp8", "fp8_dequant", "e5m6_encode")
    },
}

# An older Triton does not know Blackwell, and brings no linker for AMD's GPUs.
OLD_GPUS = ["sm_80", "sm_89", "sm_90", *["gfx942"] * ("TRITON_HIP_LLD_PATH" in os.environ)]
GPUS = offline.GPUS if TRITON >= (3, 6) else OLD_GPUS

# For each size of warp, the GPU with the least shared memory.
LEAST_MEMORY = [gpu for gpu in ("sm_89", "gfx942") if gpu in GPUS]


def assert_fits(call, gpu):
    with offline.compiling(gpu) as kernels:
        call()

    assert kernels

    for kernel in kernels:
        assert kernel.metadata.shared <= offline.GPUS[gpu].shared_bytes
        assert not mixes_rows(kernel)

        # The casts' scales may be subnormal.
        assert "div.rn.ftz" not in kernel.asm.get("ptx", "")

        if not offline.GPUS[gpu].ptx:
            assert not any(
                word in kernel.asm["ttir"] for word in ("inline_asm", "tensordesc", "f8E")
            )


def calls_and_gpus():
    """The GPUs with the least memory take every call. The others take them in turn.

    On the newer Tritons, all take them in turn.
    """
    roomy = [gpu for gpu in GPUS if gpu not in LEAST_MEMORY]

    for (i, name), gpu in itertools.product(enumerate(CALLS), GPUS):
        newer = gpu == list(GPUS)[i % len(GPUS)]

        # "experts" gets a larger layer there, in a test of its own.
        if newer or (name != "experts" if gpu in LEAST_MEMORY else gpu == roomy[i % len(roomy)]):
            yield pytest.param(name, gpu, marks=[pytest.mark.every_triton] * newer)


@pytest.mark.parametrize(("name", "gpu"), list(calls_and_gpus()))
def test_it_compiles_and_fits(name, gpu):
    assert_fits(CALLS[name], gpu)


@pytest.mark.parametrize("gpu", LEAST_MEMORY)
def test_a_layer_with_tiles_of_several_heights_fits(gpu):
    assert_fits(lambda: layer(8192), gpu)


@pytest.mark.skipif(TRITON >= (3, 3), reason="A newer Triton takes another decoder.")
def test_mxfp4_words_stay_in_the_threads_that_load_them():
    with offline.compiling("sm_90") as kernels:
        make("mxfp4_grouped_gemm", n=256).on_meta().run()

    loop = kernels[0].asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]

    assert "tt.join" in loop and "convert_layout" not in loop


@pytest.mark.parametrize(("gpu", "height"), [("sm_80", 256), ("sm_89", 128), ("gfx942", 128)])
def test_only_a_gpu_with_room_gets_tall_tiles(gpu, height):
    tiles = tuning.mxfp4_grouped_gemm(32768, 32, 5760, 2880, "plain", True, offline.GPUS[gpu], True)

    assert tiles.height == height


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(CALLS)))
def test_every_other_operator_compiles_without_fp8_hardware(name):
    assert_fits(make(name).on_meta().run, "sm_80")


@pytest.mark.parametrize(
    "name", ["fp8_block_gemm", "fp8_dequant", "fp8_quant_per_group", "fake_quant_fp8"]
)
def test_e5m2_compiles_without_fp8_hardware(name):
    assert_fits(make(name, fmt="e5m2").on_meta().run, "sm_80")


@pytest.mark.parametrize("gpu", LEAST_MEMORY)
@pytest.mark.parametrize("name", ["mxfp4_grouped_gemm", "mxfp4_moe", "fp8_grouped_gemm"])
def test_no_scan_is_shorter_than_a_warp(name, gpu):
    """Before Triton 3.2, the lanes beyond such a scan's end get wrong sums."""
    with offline.compiling(gpu) as kernels:
        make(name, 20).on_meta().run()

    pattern = r'"tt\.scan".*?\}\) : \(tensor<(?:\d+x)?(\d+)x'
    lengths = [int(n) for k in kernels for n in re.findall(pattern, k.asm["ttir"], re.DOTALL)]

    assert lengths and min(lengths) >= offline.GPUS[gpu].warp_size


@pytest.mark.every_triton
@pytest.mark.parametrize("gpu", GPUS)
def test_no_reduction_mixes_rows_in_a_tile_of_fewer_groups_than_lanes(gpu, monkeypatch):
    monkeypatch.setattr(tuning, "cast", lambda *_: tuning.CastTiles(4, 128, warps=1))
    assert_fits(lambda: ntops_quant.int4_quant(meta(64, 4096)), gpu)


def test_device_functions_that_may_meet_in_a_kernel_have_different_names():
    """Triton 3.1 knows a function by its name and its arguments' types, whatever its module."""
    files = collections.defaultdict(list)

    for file in Path(ntops_quant.__file__).parent.rglob("*.py"):
        for name in re.findall(r"@triton.jit\ndef (\w+)", file.read_text(encoding="utf-8")):
            files[name].append(file.name)

    # A kernel has one format's decoder.
    shared = [name for name, found in files.items() if found[1:] and {*found} != {"tile.py"}]

    assert files and shared == []
