"""A launch plan gives what the wrapper would, and serves only the calls that it fits."""

import concurrent.futures

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import ntops_quant
from ntops_quant import fp8_quant_per_block, mla_rope_cache, reference, rms_norm_gated, runtime
from ntops_quant.runtime.dispatch import recording
from tests.calls import NAMES, assert_same_results, make
from tests.support import BF16, DEVICE, F32, assert_close, padded, randn, transposed

pytestmark = pytest.mark.usefixtures("recordings")


def shifted(tensor):
    """Return the same values and strides, one element further on."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    ("name", "rows"), [*((name, 3) for name in NAMES), ("fp8_linear", 40), ("mxfp4_moe", 9)]
)
def test_a_plan_serves_other_tensors_of_the_same_kind(name, rows, recordings):
    first, second = make(name, rows), make(name, rows)
    want = second.run()
    runtime.forget_plans()
    first.run()
    got = second.run()

    assert len(recordings) == 2
    assert_same_results(got, want)
    assert [tensor.stride() for tensor in got] == [tensor.stride() for tensor in want]


@pytest.mark.parametrize("name", NAMES)
def test_a_wrapper_computes_nothing_that_its_plan_would_skip(name):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            used.add("view" if op.is_view else op.overloadpacket.__name__)

            return op(*args, **kwargs or {})

    arguments, used = make(name).on_meta().arguments, set()

    with Spy(), recording.record():
        getattr(ntops_quant, name).__wrapped__(**arguments)

    assert used and used <= {"view", "new_empty"}


@pytest.mark.parametrize(
    "change", [shifted, padded, transposed, torch.Tensor.half, lambda x: x[:2]]
)
def test_another_layout_gets_a_plan_of_its_own(change, recordings):
    x, gain = randn(3, 256), randn(256)
    rms_norm_gated(x, gain)
    x = change(x)

    assert_close(rms_norm_gated(x, gain), reference.rms_norm_gated(x.float(), gain), x.dtype)
    assert len(recordings) == 2


def test_options_and_the_portable_switch_are_part_of_the_key(recordings, monkeypatch):
    x, gain = randn(3, 256), randn(256)
    rms_norm_gated(x, gain, group_size=128)
    rms_norm_gated(x, gain, eps=128)
    monkeypatch.setenv("NTOPS_QUANT_PORTABLE", "yes")
    rms_norm_gated(x, gain, eps=128)

    assert len(recordings) == 3

    with pytest.raises(ValueError, match="`group_size`"):
        rms_norm_gated(x, gain, group_size=128.0)

    with pytest.raises(ValueError, match="`weight` must be on"):
        rms_norm_gated(x, gain.to("meta"), eps=128)


def test_an_equal_option_of_another_type_is_still_refused():
    x = randn(3, 256)
    fp8_quant_per_block(x, block=(128, 128))

    with pytest.raises(ValueError, match="`block` must be two integers"):
        fp8_quant_per_block(x, block=(128.0, 128.0))


def test_a_subclass_gets_the_same_kind_of_result_each_time():
    class Tagged(torch.Tensor):
        pass

    x, gain = randn(3, 256), randn(256)
    kinds = [type(rms_norm_gated(value, gain)) for value in (x, x.as_subclass(Tagged)) * 2]

    assert kinds == [torch.Tensor, Tagged] * 2


def test_a_wrapper_subclass_is_unwrapped_and_does_not_meet_a_plan():
    x, other, gain = randn(3, 256), randn(3, 256), randn(256)
    want = [rms_norm_gated(value, gain) for value in (x, other)]
    got = rms_norm_gated(TwoTensor(x, other), gain)

    assert_same_results([got.a, got.b], want)


def test_a_lazily_negated_tensor_does_not_meet_a_plan():
    pairs, gain = torch.randn(3, 256, dtype=torch.complex64, device=DEVICE), randn(256)

    for x in (pairs.imag, pairs.conj().imag):
        assert_close(rms_norm_gated(x, gain), reference.rms_norm_gated(x, gain), F32)


def test_results_are_inference_tensors_only_in_inference_mode():
    x, gain = randn(3, 256), randn(256)

    for inference in (True, False, True, False):
        with torch.inference_mode(inference):
            assert rms_norm_gated(x, gain).is_inference() == inference


@pytest.mark.parametrize("planned", [False, True])
def test_a_new_threads_first_work_is_a_gemm(planned):
    call = make("fp8_block_gemm", 64)
    (want,) = call.run(batch_invariant=True)
    out = torch.zeros_like(want)

    if planned:
        call.run(out=out.clone(), batch_invariant=True)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        got = pool.submit(call.run, out=out, batch_invariant=True).result()

    assert_same_results(got, [want])


def test_arguments_that_shared_memory_may_part_later():
    x, z = randn(3, 512).chunk(2, 1)
    gain, other = randn(256), randn(3, 512)[:, :256]

    for gate in (x, z, other, x):
        want = reference.rms_norm_gated(x.float(), gain, gate)

        assert_close(rms_norm_gated(x, gain, gate), want, BF16)


def test_a_call_that_copies_is_not_replayed(recordings):
    call = make("fp8_linear", 4)

    for _ in range(2):
        x = randn(2, 2, 256).transpose(0, 1)
        (got,) = call.run(x=x)

        assert_same_results([got], call.run(x=x.contiguous()))

    assert len(recordings) == 3


def test_a_plan_does_not_hide_an_overlap(recordings):
    arguments = make("mla_rope_cache").arguments

    for row in (randn(3, 48), randn(3, 48)):
        mla_rope_cache(**arguments | {"kv_c": row[:, :32], "k_pe": row[:, 32:]})

    assert len(recordings) == 1

    with pytest.raises(ValueError, match=r"`k_pe` must not overlap.*`kv_c`"):
        mla_rope_cache(**arguments | {"kv_c": row[:, :32], "k_pe": row[:, 16:32]})


@pytest.mark.gpu
def test_a_plan_launches_on_the_current_stream():
    x, gain, stream = randn(3, 256), randn(256), torch.cuda.Stream()
    rms_norm_gated(x, gain)
    torch.cuda.synchronize()

    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        y = rms_norm_gated(x.zero_(), gain)

        assert not y.any()
