"""Every operator as a `torch.library` op: under `opcheck`, the compiler, graphs and autograd."""

import pickle
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ntops_quant
from ntops_quant.runtime.compat import TRITON
from tests.calls import NAMES, assert_same_results, make
from tests.support import DEVICE, assert_same_bits, randn

EVERY_OPERATOR = pytest.mark.parametrize("name", NAMES)

# Inductor needs the Triton that its Torch came with.
BACKEND = "inductor" if DEVICE.type == "cuda" and TRITON >= (3, 6) else "aot_eager"
WITH_OUT = ["mxfp4_grouped_gemm", "mxfp4_moe", "fp8_block_gemm", "fp8_linear", "moe"]


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, reproducible):
    monkeypatch.undo()  # The compiler would trace the filling of outputs with NaN.
    torch.compiler.reset()


class Spy(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ntops_quant":
            self.seen = op, args

        return op(*args, **kwargs or {})


def opcheck(call, **changes):
    with Spy() as spy:
        call.run(**changes)

    # The schema test compares each argument before and after, and Torch has no `allclose` for FP8.
    op, args = spy.seen
    fp8 = any(getattr(arg, "dtype", None) == torch.float8_e4m3fn for arg in tree_leaves(args))
    tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    outcome = torch.library.opcheck(op, args, test_utils=tests + ["test_schema"] * (not fp8))

    assert set(outcome.values()) == {"SUCCESS"}


def test_the_list_of_operators_is_whole():
    others = {name for name in ntops_quant.__all__ if re.search("Weight|pack_|warm_up", name)}

    assert set(NAMES) == set(ntops_quant.__all__) - others
    assert pickle.loads(pickle.dumps(ntops_quant.fp8_linear)) is ntops_quant.fp8_linear


@EVERY_OPERATOR
def test_opcheck(name):
    call = make(name)

    if name.startswith("fake"):
        call.by_row["x"].requires_grad_()

    opcheck(call)


@pytest.mark.parametrize("name", WITH_OUT)
def test_out_is_a_declared_mutation(name):
    call = make(name)
    (want,) = call.run()
    out = torch.zeros_like(want)
    opcheck(call, out=out.clone())
    compiled = torch.compile(getattr(ntops_quant, name), fullgraph=True, backend="aot_eager")

    assert call.run(compiled, out=out)[0] is out
    assert_same_bits(out, want)


@EVERY_OPERATOR
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_token_count(name):
    compiled = torch.compile(
        getattr(ntops_quant, name), fullgraph=True, dynamic=True, backend=BACKEND
    )
    fixed = make(name).fixed

    # Inductor would take one more graph, for the counts whose "tma" columns need no padding.
    if "scale_layout" in fixed:
        fixed["scale_layout"] = "column"

    # These counts take different kernels, tiles and paddings.
    for rows in (5, 8, 21):
        call = make(name, rows)._replace(fixed=fixed)

        assert_same_results(call.run(compiled), call.run())


def test_a_compiled_block_with_parameters_and_slices():
    gain, rope = torch.nn.Parameter(randn(48)), make("mla_rope_cache")
    tables = {name: rope.arguments[name] for name in ("positions", "cos_sin_cache", "slot_mapping")}

    def block(x, cache):
        h = ntops_quant.rms_norm_gated(x, gain)
        row = h.detach().clone()
        ntops_quant.mla_rope_cache(
            q_pe=None, kv_c=row[:, :32], k_pe=row[:, 32:], kv_cache=cache, **tables
        )

        return h, row, cache, *ntops_quant.fp8_quant_per_tensor(row, 0.5)

    x, cache = randn(3, 48), rope.fixed["kv_cache"]
    got = torch.compile(block, fullgraph=True, backend=BACKEND)(x, cache.clone())

    assert_same_results(got, block(x, cache.clone()))

    with pytest.raises(RuntimeError, match=r"`ntops_quant\.rms_norm_gated` has no backward"):
        got[0].sum().backward()


def test_a_traced_call_still_refuses_an_unknown_keyword():
    with Spy(), pytest.raises(TypeError, match="unexpected keyword argument 'epsilon'"):
        make("rms_norm_gated").run(epsilon=1)


@pytest.mark.parametrize(
    "name", sorted(set(NAMES) - {"fake_quant", "fake_quant_fp8", "mxfp4_dequant", "mxfp4_quant"})
)
def test_asking_for_a_gradient_is_refused(name):
    call = make(name)
    want, leaves = call.run(), []

    def tracked(tensor):
        if tensor.is_floating_point() and tensor.itemsize > 1:
            leaves.append(tensor := tensor.clone().requires_grad_())

        return tensor

    got = call.mapped(tracked).run()
    assert_same_results(got, want)

    with pytest.raises(RuntimeError, match=rf"`ntops_quant\.{name}` has no backward pass"):
        next(t for t in got if t.requires_grad).float().sum().backward()

    assert all(leaf.grad is None for leaf in leaves)


def test_out_is_refused_while_a_gradient_is_tracked():
    with pytest.raises(RuntimeError, match="`fp8_linear` takes no `out` while"):
        make("fp8_linear").run(x=randn(3, 256).requires_grad_(), out=randn(3, 24))


@pytest.mark.gpu
@EVERY_OPERATOR
@pytest.mark.parametrize("rows", [3, 40])
def test_a_graph_replays_with_new_data(name, rows):
    call = make(name, rows)
    call.run()

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = call.run()

    for key, fresh in make(name, rows).by_row.items():
        call.by_row[key].copy_(fresh)

    graph.replay()

    assert_same_results(got, call.run())
