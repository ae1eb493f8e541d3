"""To autograd, a write is a write, and a derivative that we lack is an error."""

import pytest
import torch
from torch.autograd import forward_ad

import ntops_quant
from ntops_quant import fake_quant, mla_rope_cache
from tests.calls import make
from tests.support import F32, randn

NO_BACKWARD = r"`ntops_quant\.mla_rope_cache` has no backward pass"


@pytest.mark.parametrize(
    "part", [lambda q: q[..., 8:], lambda q: q.split([8, 16], -1)[1]], ids=["slice", "split"]
)
def test_rotating_part_of_a_tensor_stops_the_gradient_of_the_whole(part):
    leaf = randn(3, 2, 24).requires_grad_()
    q = leaf * 1
    mla_rope_cache(**make("mla_rope_cache").arguments | {"q_pe": part(q)})

    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        q.sum().backward()

    assert leaf.grad is None


def test_the_cache_depends_on_what_is_written_to_it():
    arguments = make("mla_rope_cache").arguments
    arguments["kv_c"].requires_grad_()
    mla_rope_cache(**arguments)

    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        arguments["kv_cache"].sum().backward()


@pytest.mark.parametrize(
    ("name", "written"),
    [("mla_rope_cache", "k_pe"), ("mla_rope_cache", "kv_cache"), ("fp8_linear", "out")],
)
@pytest.mark.parametrize("through_op", [False, True])
def test_overwriting_a_saved_tensor_is_noticed(name, written, through_op, recordings):
    arguments = make(name).arguments | ({"out": randn(3, 24)} if written == "out" else {})
    op = getattr(torch.ops.ntops_quant, name + "_out" * (written == "out"))

    for _ in ("first call", "replay"):
        product = arguments[written] * randn(1).requires_grad_()
        (op if through_op else getattr(ntops_quant, name))(**arguments)

        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()

    assert len(recordings) == 1


def test_a_tangent_is_refused_and_not_dropped(recordings):
    x, scale = randn(3, 16), randn(1, dtype=F32).abs()
    want = fake_quant(x, scale)

    with forward_ad.dual_level():
        assert torch.equal(fake_quant(x, scale), want)

        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            fake_quant(forward_ad.make_dual(x, x), scale)
