import ast
import concurrent.futures
import os
import subprocess
import sys

import ninetoothed.language as ntl
import pytest
import torch
from ninetoothed import Tensor

from ntops_quant import (
    fake_quant,
    fp8_dequant,
    fp8_linear,
    fp8_quant_per_block,
    reference,
    rms_norm_gated,
    runtime,
)
from ntops_quant.runtime.compiler import masks, offline
from ntops_quant.runtime.target import HOPPER
from tests.machine_code import meta
from tests.support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    assert_close,
    assert_same_bits,
    every_value,
    randn,
)

UNTOUCHED = """
import inspect, os
import triton, triton.language as tl
from triton.runtime import interpreter

def state():
    owners = tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction, interpreter
    owners += interpreter.interpreter_builder, interpreter.InterpreterBuilder, triton.runtime.driver

    names = [(owner, name) for owner in owners for name in dir(owner) if name != "__annotations__"]
    found = {(id(owner), name): inspect.getattr_static(owner, name, None) for owner, name in names}

    return found | {"mode": os.environ.get("TRITON_INTERPRET")}

before = state()

import torch, ntops_quant

y = ntops_quant.rms_norm_gated(torch.full((2, 8), 3.0).bfloat16(), torch.ones(8))
assert y.tolist() == [[1.0] * 8] * 2, y
assert before.items() <= state().items()
"""


FORKED = """
import os, signal, threading, torch, ntops_quant
from ntops_quant.runtime.compiler import interpreter

def norm():
    return ntops_quant.rms_norm_gated(torch.full((2, 8), 3.0), torch.ones(8), eps=0).tolist()

def announcing(*arguments, call=interpreter._call, **keywords):
    inside.set()

    return call(*arguments, **keywords)

torch.set_num_threads(1)
inside, interpreter._call = threading.Event(), announcing
threading.Thread(target=norm).start()
inside.wait()

if not (child := os.fork()):
    signal.alarm(60)
    os._exit(norm() != [[1.0] * 8] * 2)

assert os.waitpid(child, 0)[1] == 0
"""


def arrangement(*tensors):
    return tuple(tensor.tile((4096,)) for tensor in tensors)


def application_convert(y, x):
    y = ntl.cast(x, ntl.float32)  # noqa: F841


def application_product(y, x, z):
    y = x * z  # noqa: F841


def premake(application, names):
    return arrangement, application, tuple(Tensor(1, name=name) for name in names)


def launch(application, **tensors):
    target = runtime.target_of(tensors["y"].device)
    runtime.kernel(premake, target, warps=4, application=application, names=tuple(tensors))(
        **tensors
    )

    return tensors["y"]


@pytest.mark.parametrize("dtype", [BF16, F16, E4M3, E5M2])
def test_every_value_widens_exactly(dtype):
    x = every_value(dtype)

    assert_same_bits(launch(application_convert, y=torch.empty_like(x, dtype=F32), x=x), x.float())


@pytest.mark.parametrize("dtype", [BF16, E4M3, E5M2])
def test_narrowing_rounds_to_even_and_fp8_saturates(dtype):
    x = every_value(F16).float()
    largest = torch.inf if dtype == BF16 else torch.finfo(dtype).max
    y = launch(application_convert, y=torch.empty_like(x, dtype=dtype), x=x)

    assert_same_bits(y, x.clamp(-largest, largest).to(dtype))


def test_bf16_arithmetic():
    x, z = randn(2, 5000)

    assert_same_bits(launch(application_product, y=torch.empty_like(x), x=x, z=z), x * z)


def arrangement_first(y, x):
    x = x.tile((1,))

    return y.tile((1,)).pad(((0, x.shape[0] - 1),)), x


def test_a_store_of_one_element_keeps_its_mask():
    x = randn(4, dtype=F32)
    memory = torch.zeros_like(x)
    tensors = Tensor(shape=(1,), name="y"), Tensor(1, name="x")
    pair = arrangement_first, application_convert, tensors
    runtime.kernel(lambda: pair, runtime.target_of(x.device), warps=1)(y=memory[:1], x=x)

    assert memory.tolist() == [x[0].item(), 0, 0, 0]


@pytest.mark.cpu
def test_triton_imported_first_works_and_is_left_as_it_was():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    assert subprocess.run([sys.executable, "-c", UNTOUCHED], env=environment).returncode == 0


@pytest.mark.cpu
def test_a_user_who_set_triton_interpret_gets_the_same():
    script = UNTOUCHED.rpartition("assert")[0]
    environment = os.environ | {"TRITON_INTERPRET": "1"}

    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


@pytest.mark.cpu
def test_a_child_forked_during_a_call_can_call():
    assert subprocess.run([sys.executable, "-c", FORKED]).returncode == 0


@pytest.mark.parametrize(
    ("value", "portable"),
    [("1", True), ("On", True), ("0", False), ("false", False), ("off", False), ("NO ", False)],
)
def test_the_portable_switch(value, portable, monkeypatch):
    monkeypatch.setenv("NTOPS_QUANT_PORTABLE", value)

    assert runtime.target_of(torch.device("meta")) == (HOPPER.portable() if portable else HOPPER)


def test_an_unclear_portable_switch_is_refused(monkeypatch):
    monkeypatch.setenv("NTOPS_QUANT_PORTABLE", "maybe")

    with pytest.raises(ValueError, match=r"NTOPS_QUANT_PORTABLE must be one of.*'maybe'"):
        rms_norm_gated(randn(2, 8), randn(8))


def test_a_string_is_no_flag():
    with pytest.raises(TypeError, match="`norm_before_gate` must be True or False"):
        rms_norm_gated(randn(2, 8), randn(8), norm_before_gate="False")


def test_threads_get_their_own_kernels():
    inputs = [(randn(2, width), randn(width)) for width in range(41, 49)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda pair: rms_norm_gated(*pair), inputs))

    for got, (x, weight) in zip(results, inputs, strict=True):
        assert_close(got, reference.rms_norm_gated(x.float(), weight), BF16)


@pytest.mark.parametrize(
    ("condition", "needed"),
    [
        ("k * 64 + tl.arange(0, 64)[None, :] < 192", False),
        ("k * 64 + tl.arange(0, 64)[None, :] < 191", True),
        ("column * 8 >= 0", False),
        ("column < 4", True),
        ("k - 1 >= 0", True),
        ("k < size", True),
        ("changed < 1", True),
        ("tl.program_id(0) * 2 >= 0", True),
    ],
)
def test_only_masks_that_must_hold_are_dropped(condition, needed):
    (kernel,) = ast.parse(f"""def kernel(size):
        column = tl.program_id(0) % 5
        changed = 0

        for k in range(3):
            tl.load(x, mask=True & ({condition}))
            changed += 1
    """).body
    masks.simplify_masks(kernel)

    assert (condition in ast.unparse(kernel)) == needed


@pytest.mark.parametrize(
    "call",
    [
        lambda x: rms_norm_gated(x, meta(256)),
        lambda x: fake_quant(x, meta(len(x), dtype=F32), axis=0),
        lambda x: fp8_quant_per_block(x, block=(-1, 128)),
        lambda x: fp8_dequant(x.to(E4M3), meta(1, 2, dtype=F32), block=(-1, 128)),
    ],
    ids=["norm", "a scale for each row", "one row of blocks", "its decoder"],
)
@pytest.mark.cpu
def test_one_compiled_kernel_serves_every_row_count(call):
    with offline.compiling() as kernels:
        for rows in (2, 16, 999):
            call(meta(rows, 256))

    assert len(kernels) == 3
    assert len(set(map(id, kernels))) == 1


@pytest.mark.gpu
def test_a_dependent_launch_sees_the_last_kernel_whole(monkeypatch):
    monkeypatch.undo()  # Filling each output with NaN would put another kernel in between.
    weight = fp8_quant_per_block(randn(1024, 1024) / 32)
    chained = stepwise = randn(20000, 1024)

    for _ in range(8):
        stepwise = fp8_linear(stepwise, *weight)
        torch.cuda.synchronize()

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(8):
            chained = fp8_linear(chained, *weight)

    graph.replay()

    assert_same_bits(chained, stepwise)
