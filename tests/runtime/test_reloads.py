"""A load of MXFP4 weights in place reaches all that hold them, though it may change the kernel."""

import pytest
import torch

import ntops_quant as nq
from ntops_quant import nn, reference
from ntops_quant.runtime.dispatch import recording
from tests.support import F16, assert_close, checkpoint, randn

pytestmark = pytest.mark.usefixtures("recordings")


def linear():
    return nn.Mxfp4Linear(nq.pack_mxfp4_weight(*checkpoint(1, 16, 64, 120, 124)))


def state(spread):
    """Each row's first block has the largest scale, and `inputs` give it no part in the result."""
    blocks, scales = checkpoint(1, 16, 64, 120, 124)
    scales[..., 0] += spread

    return {"blocks": blocks, "scales": scales}


def inputs():
    x = randn(2, 64, dtype=F16)
    x[..., :32] = 0

    return x


def assert_multiplies(y, x, stored):
    assert_close(y, reference.mxfp4_grouped_gemm(x.float()[None], tuple(stored.values()))[0], F16)


@pytest.mark.parametrize("holder", ["a plan", "the original of `to`", "an exported module"])
def test_a_wider_spread_reaches(holder, monkeypatch):
    layer, x, wide = linear(), inputs(), state(40)
    call, weight = layer, layer.weight

    if holder == "an exported module":
        monkeypatch.undo()  # The filling of outputs with NaN would be traced.
        call = torch.export.export(layer, (x,)).module()
    elif holder == "the original of `to`":
        weight = weight.to(weight.device)

    call(x)
    weight.load_state_dict(wide)

    assert_multiplies(call(x), x, wide)


def test_a_load_that_a_captured_kernel_cannot_decode_is_refused(monkeypatch):
    layer, x, narrow = linear(), inputs(), state(0)
    layer(x)

    if x.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x)
    else:
        monkeypatch.setattr(nq.runtime, "is_captured", lambda _: True)

        with recording.record():
            layer(x)

    layer.weight.load_state_dict(narrow)

    with pytest.raises(RuntimeError, match="spread of at most 24, since a CUDA graph"):
        layer.weight.load_state_dict(state(40))

    if x.is_cuda:
        graph.replay()

    assert_multiplies(y if x.is_cuda else layer(x), x, narrow)
