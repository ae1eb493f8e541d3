"""A plan repeats what Triton passed to its launcher, whichever release or fork that is."""

import gc
import types
import weakref

import pytest
import torch

from ntops_quant import reference, rms_norm_gated, runtime
from ntops_quant.runtime.compiler import interpreter
from ntops_quant.runtime.dispatch import entry
from ntops_quant.runtime.target import HOPPER
from tests import launchers
from tests.calls import make
from tests.support import BF16, assert_close, assert_same_bits, randn

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has Triton's own launcher")
KINDS = pytest.mark.parametrize("kind", [launchers.Flat, launchers.Nested, launchers.Bare])


@KINDS
def test_a_replay_gets_new_addresses_and_the_current_stream(kind, recordings, monkeypatch):
    seen, gain = launchers.install(monkeypatch, kind), randn(64)

    for seen.stream in (7000, 0, 8000):
        x = randn(2, 64)

        assert_close(rms_norm_gated(x, gain), reference.rms_norm_gated(x.float(), gain), BF16)

    assert (len(recordings), seen.streams) == (1, [7000, 0, 8000])


def test_a_replay_gives_its_scratch_back_even_if_a_launch_fails(recordings, monkeypatch):
    seen, call = launchers.install(monkeypatch), make("mxfp4_moe", 20)
    assert_same_bits(*call.run(), *call.run())

    assert (len(recordings), seen.held) == (1, {})

    def fail(*_):
        raise RuntimeError(f"{len(seen.held)} blocks")

    monkeypatch.setattr(launchers, "INTERPRET", fail)

    # Hopper's tiles need one more, for their list.
    with pytest.raises(RuntimeError, match=f"{4 + HOPPER.fp8_dot} blocks"):
        call.run()

    assert not seen.held


def test_a_launcher_that_hides_its_addresses_gets_no_plan(recordings, monkeypatch):
    launchers.install(monkeypatch, launchers.Opaque)
    gain = randn(64)

    for x in (randn(2, 64), randn(2, 64)):
        assert_close(rms_norm_gated(x, gain), reference.rms_norm_gated(x.float(), gain), BF16)

    assert len(recordings) == 2


@pytest.mark.parametrize("kind", [launchers.Flat, launchers.Nested])
def test_a_descriptor_is_encoded_once_for_each_address(kind, recordings, monkeypatch):
    seen, read = launchers.install(monkeypatch, kind), []
    monkeypatch.setattr(launchers, "INTERPRET", lambda _, __, values: read.append(values[0].base))

    def described(x: torch.Tensor) -> None:
        interpreter.run(None, (1,), [launchers.Descriptor(x[1:], [1, 64]), x])

    monkeypatch.setattr(entry.library, "Op", lambda *_: types.SimpleNamespace())
    operator, (first, second) = runtime.public(described), (randn(3, 64), randn(3, 64))

    for x in (first, second, second):
        operator(x)

        assert torch.equal(read[-1], x[1:])

    assert (len(recordings), seen.encoded) == (1, [first[1:].data_ptr(), second[1:].data_ptr()])


def test_a_first_launch_keeps_no_tensor_until_the_next_collection(monkeypatch, request):
    launchers.install(monkeypatch)
    monkeypatch.setattr(launchers, "INTERPRET", lambda *_: None)
    request.addfinalizer(gc.enable)
    gc.disable()
    held = weakref.ref(x := randn(3, 64))
    interpreter.run(None, (1,), [launchers.Descriptor(x, [1, 64])])
    del x

    assert held() is None
