"""Few kernels serve a layer, `warm_up` finds them all, and Triton's cache keeps them safely."""

import concurrent.futures
import os
import random
import subprocess
import sys
from unittest import mock

import pytest
import torch
import triton

import ntops_quant as nq
from benchmarks.options import ROOT
from ntops_quant.runtime.compiler import launch, offline
from tests.calls import NAMES, assert_same_results, make
from tests.machine_code import meta
from tests.runtime.test_compile import fp8_layer, int4_weight
from tests.support import DEVICE, E4M3, F32

BYTES, INT32 = torch.uint8, torch.int32

# It prints how many kernels it compiled. A GPU also runs them, from eight threads.
PROCESS = """
import concurrent.futures, sys, torch, triton
import ntops_quant as nq
from ntops_quant.runtime.compiler import offline

compiled, backend = [], triton.backends.backends["nvidia"].compiler
add_stages = backend.add_stages  # Triton asks for them unless it finds the kernel on disk.
backend.add_stages = lambda *arguments: compiled.append(1) or add_stages(*arguments)

def norm(width, device="cuda"):
    ones = torch.ones(2, width, device=device)

    return nq.rms_norm_gated(3 * ones, ones[0], eps=0)

if torch.cuda.is_available():
    for y in concurrent.futures.ThreadPoolExecutor(8).map(norm, [64, 128] * 4):
        assert (y - 1).abs().max() < 1e-5
else:
    with offline.compiling() as kernels:
        norm(64, "meta"), norm(128, "meta")

    assert all(map(offline.machine_code, kernels))

print(sum(compiled))
"""


def process(**environment):
    environment = {"PYTHONPATH": ""} | os.environ | {k: str(v) for k, v in environment.items()}
    environment["PYTHONPATH"] += f":{ROOT}"

    return subprocess.run(
        [sys.executable, "-c", PROCESS], env=environment, capture_output=True, text=True
    )


def compilations(**environment):
    done = process(**environment)

    assert done.returncode == 0, done.stderr

    return int(done.stdout)


def experts(count, n, k):
    return nq.pack_mxfp4_weight(
        meta(count, n, k // 2, dtype=BYTES), meta(count, n, k // 32, dtype=BYTES)
    )


def linear(n, k):
    weight = meta(n, k, dtype=E4M3), meta(-(-n // 128), k // 128, dtype=F32)

    return lambda m: nq.fp8_linear(meta(m, k), *weight)


def moe(count, inner):
    weights = experts(count, 2 * inner, 2880), experts(count, 2880, inner)

    return lambda m: nq.mxfp4_moe(meta(m, 2880), meta(m, 4, dtype=INT32), meta(m, 4), *weights)


def int4(n, k):
    weight = int4_weight(n, k)

    return lambda m: nq.int4_linear(meta(m, k), weight)


def small(name):
    call = make(name).on_meta()

    def run(m):
        rows = {key: meta(m, *t.shape[1:], dtype=t.dtype) for key, t in call.by_row.items()}
        getattr(nq, name)(**call.fixed, **rows)

    return run


# With each layer, the most kernels that it may take; `docs/serving.md` states these.
LAYERS = {
    "gpt-oss-120b": (lambda: moe(128, 2880), 45),
    "fp8 experts": (lambda: fp8_layer, 30),
    "int4": (lambda: int4(4096, 14336), 15),
    "o_proj": (lambda: linear(7168, 16384), 16),
    "kv_a": (lambda: linear(576, 7168), 21),
    **{
        name: (lambda name=name: small(name), most)
        for name, most in {
            "rms_norm_gated": 1,
            "rms_norm_gated_fp8": 3,
            "mla_rope_cache": 1,
            "fp8_quant_per_group": 4,
            "mxfp4_quant": 2,
        }.items()
    },
}


@pytest.mark.cpu
@pytest.mark.hopper
@pytest.mark.parametrize("layer", LAYERS)
def test_no_token_count_compiles_after_the_warm_up(layer):
    build, most = LAYERS[layer]
    call, compiled = build(), []

    def note(function, key, signature, device, *_):
        compiled.append(key)
        function.device_caches[device][0][key] = "compiled"

    launch.kernel.cache_clear()

    with offline.compiling(), mock.patch.object(triton.JITFunction, "_do_compile", note):
        # If a part of the large counts is enough, then so are all of them.
        nq.warm_up(lambda m: (m < 4096 or m % 1024 < 64 or m > 99_900) and call(m), 100_000)
        warm, draw = len(compiled), random.Random(0)

        for _ in range(300):
            call(draw.randint(1, draw.choice([3000, 10_000, 100_000])))

    launch.kernel.cache_clear()

    assert 0 < warm == len(compiled) <= most


@pytest.mark.parametrize("name", ["mla_rope_cache", "fp8_linear"])
def test_the_warm_up_launches_nothing(name):
    call = make(name)
    arguments = call.arguments | ({"out": call.run()[0].zero_()} if name == "fp8_linear" else {})
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    getattr(nq, name)(**arguments)
    before = [tensor.copy_(tensor.float().flip(0)).clone() for tensor in tensors]
    nq.warm_up(lambda _: getattr(nq, name)(**arguments), 2)

    assert_same_results(tensors, before)


def test_a_bad_limit_is_refused():
    with pytest.raises(ValueError, match="`max_tokens` must be a positive integer; got 0"):
        nq.warm_up(print, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_warm_operator_loads_nothing_on_a_gpu(name):
    call = make(name, 80)
    nq.warm_up(lambda rows: call.first(rows).run(), 80)

    with mock.patch.object(triton.JITFunction, "_call_hook", return_value=None) as compile_:
        for rows in (1, 2, 16, 33, 79):
            call.first(rows).run()

    assert not compile_.called


def test_processes_share_a_cache_that_heals(tmp_path):
    count = 8 if DEVICE.type == "cuda" else 2

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        racing = list(pool.map(lambda _: compilations(TRITON_CACHE_DIR=tmp_path), range(count)))

    assert sum(racing) >= 2
    assert compilations(TRITON_CACHE_DIR=tmp_path) == 0

    # One kernel loses half of its code and the other of its index; launchers are cut too.
    first, second = (path.parent for path in tmp_path.glob("*/rms_norm_gated.cubin"))

    for path in (*first.glob("*.cubin"), *second.glob("*.json"), *tmp_path.glob("*/*.so")):
        os.truncate(path, path.stat().st_size // 2)

    assert compilations(TRITON_CACHE_DIR=tmp_path) == 2


@pytest.mark.cpu
def test_a_home_that_cannot_be_written_names_the_remedy(tmp_path, monkeypatch):
    # Nothing can be made under a file, even by root.
    (home := tmp_path / "file").touch()
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.delenv("TRITON_HOME", raising=False)

    assert "Set TRITON_CACHE_DIR to a folder" in process(HOME=home).stderr.splitlines()[-1]
    assert compilations(HOME=home, TRITON_CACHE_DIR=tmp_path / "cache") == 2
