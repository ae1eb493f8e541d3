"""The back ends read the pair: here, ones that the package does not have."""

import functools
import subprocess
import sys
from types import SimpleNamespace as Namespace

import ninetoothed.language as ntl
import pytest
from ninetoothed import Tensor

from benchmarks.options import ROOT
from ntops_quant import runtime
from ntops_quant.runtime import Loop, Pipeline, fallbacks
from ntops_quant.runtime.compiler import launch, offline
from ntops_quant.runtime.compiler.hopper import assembler
from ntops_quant.runtime.target import HOPPER
from tests import gluon
from tests.machine_code import compiled, count, meta
from tests.support import BF16, assert_close, padded, randn

N, K = 200, 320
NEEDS_GLUON = pytest.mark.skipif(not HOPPER.tma, reason="needs a Triton for the Hopper back end")


def arrangement(y, a, b, bias, *, height):
    y = y.tile((height, 64))
    a, b = (matrix.tile((rows, 64)).tile((1, -1)) for matrix, rows in ((a, height), (b, 64)))
    a, b = a.expand((-1, y.shape[1])), b.permute((1, 0)).expand((y.shape[0], -1))
    a.dtype, b.dtype = a.dtype.squeeze(0), b.dtype.squeeze(0)

    return y, a, b, bias.tile((1, 64)).expand((y.shape[0], -1))


def relu(y, a, b, bias):
    total = ntl.zeros(y.shape, dtype=ntl.float32)

    for k in range(a.shape[0]):
        total += ntl.dot(a[k], b[k].T)

    y = ntl.maximum(total + bias, 0.0)


def halved(y, a, b, bias):
    total = ntl.zeros(y.shape, dtype=ntl.float32)

    for k in range(a.shape[0]):
        total += ntl.dot(a[k], b[k].T) * 0.5

    y = ntl.abs(total) - bias


def respelled(y, a, b, bias):
    total = ntl.zeros(y.shape, dtype=ntl.float32)

    for k in range(a.shape[0]):
        total = total + 0.125 * ntl.dot(a[k], b[k].T)

    y = ntl.sigmoid(total).to(ntl.float32) + ntl.floor(ntl.cast(bias, ntl.float32))


def accumulated(y, a, b, bias):
    total = ntl.zeros(y.shape, dtype=ntl.float32)

    for k in range(a.shape[0]):
        total = ntl.dot(a[k], b[k].T, total)

    y = ntl.clamp(total, -9.0, 9.0) + bias


def doubled(y, a, b, bias):
    """This is no product loop."""
    total = ntl.zeros(y.shape, dtype=ntl.float32)

    for k in range(a.shape[0]):
        total = 2 * total + ntl.dot(a[k], b[k].T)

    y = total + bias


def centred(y, a, b, bias):
    """Its epilogue mixes rows, so no back end may cut the tile into parts."""
    total = ntl.zeros(y.shape, dtype=ntl.float32)

    for k in range(a.shape[0]):
        total += ntl.dot(a[k], b[k].T)

    y = total - ntl.sum(total, 0)[None, :] / 128 + bias


EXPECTED = {
    relu: lambda product, bias: (product + bias).relu(),
    halved: lambda product, bias: product.abs() / 2 - bias,
    centred: lambda product, bias: product - product.sum(0) / 128 + bias,
}
RESPELLED = {
    respelled: lambda product, bias: (product / 8).sigmoid() + bias.floor(),
    accumulated: lambda product, bias: product.clamp(-9, 9) + bias,
}


def premake(*, application, height):
    shapes = {"y": (None, N), "a": (None, K), "b": (N, K), "bias": (1, N)}
    tensors = tuple(Tensor(shape=shape, other=0, name=name) for name, shape in shapes.items())

    return functools.partial(arrangement, height=height), application, tensors


def multiply(application, a, b, bias, height=128, **schedule):
    y, target = a.new_empty(len(a), N), runtime.target_of(a.device)
    options = {"application": application, "height": height, "warps": 4, "stages": 2, **schedule}
    runtime.kernel(premake, target, **options)(y=y, a=a, b=b, bias=bias)

    return y


@pytest.mark.parametrize("application", EXPECTED)
@pytest.mark.parametrize(
    "schedule",
    [
        {"schedule": Loop(swap=True, band=2)},
        {"pipeline": Pipeline(groups=2, steps=1, stages=3, band=2)},
        {"pipeline": Pipeline(groups=1, steps=5, stages=1, band=1, evict_first=True)},
        {"pipeline": Pipeline(groups=2, steps=1, stages=3, band=2, prefetch_steps=99)},
    ],
    ids=["swapped", "two warpgroups", "two parts", "fetched early"],
)
def test_the_application_decides_the_result(application, schedule):
    a, b, bias = randn(100 if application is centred else 150, K), randn(N, K), randn(1, N)
    want = EXPECTED[application](a.double() @ b.double().T, bias.double())

    for view in (lambda a: a, lambda a: padded(a, 3)):
        assert_close(multiply(application, view(a), b, bias, **schedule), want, BF16)


@pytest.mark.parametrize("application", RESPELLED)
@pytest.mark.parametrize("back_end", ["Triton", pytest.param("Hopper", marks=NEEDS_GLUON)])
def test_other_spellings_are_product_loops(application, back_end, monkeypatch):
    a, b, bias = (randn(*shape).cpu() for shape in ((70, K), (N, K), (1, N)))
    sources = gluon.emulate(monkeypatch) if back_end == "Hopper" else [None]
    got = multiply(application, a, b, bias, pipeline=Pipeline(2, 1, 3, 2))

    assert sources
    assert_close(got, RESPELLED[application](a.double() @ b.double().T, bias.double()), BF16)


@NEEDS_GLUON
@pytest.mark.cpu
@pytest.mark.every_triton
def test_each_elementwise_function_compiles_in_a_pipeline(monkeypatch):
    monkeypatch.delenv("NTOPS_QUANT_PORTABLE", raising=False)

    def application(y, a, b, bias):
        total = ntl.zeros(y.shape, dtype=ntl.float32)

        for k in range(a.shape[0]):
            total = ntl.dot(a[k], b[k].T) + total

        x = ntl.clamp(ntl.sigmoid(ntl.erf(ntl.ceil(ntl.floor(total)))), 0.0, 1.0)
        y = ntl.sqrt_rn(ntl.sin(x) + ntl.cos(x)).to(ntl.bfloat16) + bias

    arguments, pipeline = (meta(64, K), meta(N, K), meta(1, N)), Pipeline(1, 1, 3, 1)

    with offline.compiling() as kernels:
        multiply(application, *arguments, height=64, pipeline=pipeline)

    assert "setmaxnreg" in kernels[0].asm["ptx"]


def machine_code(application, a):
    pipeline = Pipeline(groups=2, steps=1, stages=3, band=2)

    return compiled(lambda: multiply(application, a, meta(N, K), meta(1, N), pipeline=pipeline))[0]


@NEEDS_GLUON
def test_the_hopper_back_end_lowers_another_pair(monkeypatch):
    monkeypatch.delenv("NTOPS_QUANT_PORTABLE", raising=False)
    first, second = (machine_code(application, meta(999, K)) for application in (relu, halved))

    for code in (first, second):
        assert all(
            count(code, name) for name in ("USETMAXREG", "UTMALDG", "HGMMA.*BF16", "UTMASTG")
        )

    assert count(first, "FMNMX") and not count(second, "FMNMX")


@NEEDS_GLUON
@pytest.mark.parametrize(
    ("application", "a", "need"),
    [
        (centred, meta(999, K), "only elementwise and `@rowwise` functions"),
        (doubled, meta(999, K), "a loop that ends with `total += dot(left, right) * factor`"),
        (relu, meta(999, K + 1)[:, 1:], "start on 16-byte boundaries"),
    ],
    ids=["epilogue", "loop", "tensor"],
)
def test_what_it_cannot_take_goes_to_the_triton_back_end_with_one_warning(
    application, a, need, monkeypatch, caplog
):
    monkeypatch.delenv("NTOPS_QUANT_PORTABLE", raising=False)
    monkeypatch.setattr(fallbacks, "reported", [])
    runtime.kernel.cache_clear()
    _, code = (machine_code(application, a) for _ in range(2))
    (warning,) = caplog.records

    assert count(code, "HGMMA") and not count(code, "USETMAXREG|UTMALDG")
    assert warning.levelname == "WARNING" and need in warning.message


def test_a_target_without_tma_goes_to_the_triton_back_end():
    with offline.compiling("sm_80") as kernels:
        multiply(relu, meta(9, K), meta(N, K), meta(1, N), pipeline=Pipeline(2, 1, 3, 1))

    assert "mma.sync" in kernels[0].asm["ptx"]


@NEEDS_GLUON
@pytest.mark.cpu
@pytest.mark.every_triton
def test_the_assembler_keeps_both_totals_of_a_warpgroup():
    arguments = meta(150, K), meta(N, K), meta(1, N)
    (code,) = compiled(lambda: multiply(relu, *arguments, pipeline=Pipeline(1, 5, 1, 1)))

    # Five steps of two parts, of which each thread has 32 values.
    assert count(code, r"FFMA R\d+, R\d+, 1,") == 5 * 2 * 32


@NEEDS_GLUON
@pytest.mark.parametrize("evict_first", [False, True])
@pytest.mark.cpu
@pytest.mark.every_triton
def test_only_a_right_operand_that_is_read_once_gets_a_cache_hint(evict_first):
    arguments, pipeline = (
        (meta(150, K), meta(N, K), meta(1, N)),
        Pipeline(2, 1, 3, 1, evict_first=evict_first),
    )
    (code,) = compiled(lambda: multiply(relu, *arguments, pipeline=pipeline))

    assert count(code, "UTMALDG.*desc") / count(code, "UTMALDG") == (0.5 if evict_first else 0)


@NEEDS_GLUON
def test_a_call_on_the_cpu_leaves_the_compiler_whole():
    program = """
import torch, ntops_quant
ntops_quant.rms_norm_gated(torch.ones(2, 8), torch.ones(8))

from tests.runtime.test_compile import compiled, linear
compiled(lambda: linear(999))
"""

    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@NEEDS_GLUON
@pytest.mark.parametrize(
    ("own", "other", "want"),
    [("12.8", "12.9", "12.9"), ("12.9", "13.3", "12.9"), ("13.0", "12.9", "13.0")],
)
def test_the_assembler_is_the_newest_that_needs_no_newer_driver(monkeypatch, own, other, want):
    """`torch.compile` may give Triton a newer one, whose PTX the others cannot read."""
    tools = Namespace(ptxas=Namespace(version=own), ptxas_blackwell=Namespace(version=other))
    monkeypatch.setattr(assembler, "triton", Namespace(knobs=Namespace(nvidia=tools)))

    assert assembler.ptxas().version == want
    assert assembler.ptx_version() == {"12.8": 87, "12.9": 88, "13.0": 90}[own]


@NEEDS_GLUON
@pytest.mark.cpu
def test_a_pipeline_that_does_not_compile_is_tried_once(monkeypatch):
    tried, stock = [], launch._Dispatcher.launch

    def refuse(self, *arguments, **options):
        if "ptx_version" not in options:
            return stock(self, *arguments, **options)

        tried.append(options)
        raise launch._RefusedError("no such layout")

    gluon.emulate(monkeypatch)
    monkeypatch.setattr(runtime, "kernel", functools.cache(runtime.kernel))
    monkeypatch.setattr(launch._Dispatcher, "launch", refuse)
    monkeypatch.setattr(fallbacks, "reported", [])

    for rows in (130, 140):
        a, b, bias = (randn(*shape).cpu() for shape in ((rows, K), (N, K), (1, N)))
        got = multiply(relu, a, b, bias, pipeline=Pipeline(2, 1, 3, 2))
        assert_close(got, EXPECTED[relu](a.double() @ b.double().T, bias.double()), BF16)

    assert len(tried) == 1 and "no such layout" in fallbacks.reported[0]
