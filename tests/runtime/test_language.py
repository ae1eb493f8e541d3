"""Each word of the dialect, in a pair of its own."""

import functools
from copy import deepcopy

import pytest
import torch
import triton
from ninetoothed import Tensor

from ntops_quant import language, runtime
from ntops_quant.language import segments
from ntops_quant.runtime.compiler import offline
from tests.support import DEVICE, F32, randn


def run(arrangement, application, tensors, **arguments):
    target, fresh = (
        runtime.target_of(arguments["y"].device),
        [t if t.constexpr else deepcopy(t) for t in tensors],
    )
    runtime.kernel(lambda: (arrangement, application, tensors), target, warps=1)(**arguments)

    # The interpreter accepts more than the compiler does.
    if target.interpreted:
        with offline.compiling("sm_80"):
            run(
                arrangement,
                application,
                fresh,
                **{n: t if t is None else t.to("meta") for n, t in arguments.items()},
            )

    return arguments["y"]


def matrix(name, width=8, **options):
    return Tensor(shape=(None, width), name=name, **options)


def table(name, size=None):
    return Tensor(shape=(size,), other=-1, name=name)


def blank(rows, width=8):
    return torch.full((rows, width), 7.0, device=DEVICE)


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def by_rows(*tensors):
    return tuple(tensor.tile((4, 8)) if tensor.ndim else tensor for tensor in tensors)


def copy(y, x):
    y = x


def add(y, x, other):
    y = x if other is None else x + other


def apply(y, x, function):
    y = function(x)


@triton.jit
def scaled(x, by=2):
    return x * by


def test_optional():
    x, other = randn(2, 5, 8, dtype=F32)

    def pair(mark):
        return by_rows, add, (matrix("y"), matrix("x"), mark(matrix("other")))

    assert torch.equal(run(*pair(language.optional), y=blank(5), x=x, other=other), x + other)
    assert torch.equal(run(*pair(language.optional), y=blank(5), x=x, other=None), x)

    with pytest.raises(TypeError, match="`other` must be given"):
        run(*pair(lambda tensor: tensor), y=blank(5), x=x, other=None)


def test_constants_and_decoded():
    x = randn(5, 8, dtype=F32)
    function = language.constants(function=functools.partial(scaled, by=3))
    tensors = matrix("y"), language.decoded(matrix("x"), scaled), *function

    assert torch.equal(run(by_rows, apply, tensors, y=blank(5), x=x), x * 2 * 3)


def test_contiguous():
    x = randn(5, 8, dtype=F32)
    tensors = matrix("y"), language.contiguous(Tensor(shape=(5, 8), name="x"))

    assert torch.equal(run(by_rows, copy, tensors, y=blank(5), x=x), x)


def test_gathered_rows_are_read_and_written_and_strays_masked():
    x, rows = randn(3, 8, dtype=F32), ints(2, -1, 0, 3, 2)
    want = torch.stack([x[2], x[0] * 0, x[0], x[0] * 0, x[2]])

    def reading(y, x, rows):
        return by_rows(y, language.gathered(x, rows))

    def writing(y, x, rows):
        return by_rows(language.gathered(y, rows), x)

    def tensors():
        return matrix("y"), matrix("x", other=0), table("rows")

    assert torch.equal(run(reading, copy, tensors(), y=blank(5), x=x, rows=rows), want)
    assert torch.equal(
        run(writing, copy, tensors(), y=blank(3), x=x, rows=rows[:3]),
        torch.stack([x[2], blank(1)[0], x[0]]),
    )

    with pytest.raises(ValueError, match="`rows` must be declared with `other=-1`"):
        language.gathered(matrix("x"), Tensor(1, name="rows"))


def test_repeated():
    def arrangement(y, x):
        return by_rows(y, language.repeated(x, 3))

    x = randn(2, 8, dtype=F32)
    y = run(arrangement, copy, (matrix("y"), matrix("x")), y=blank(6), x=x)

    assert torch.equal(y, x.repeat_interleave(3, 0))


@pytest.mark.parametrize("tall", [1, 3, 8])
def test_block_scales(tall):
    def arrangement(y, x):
        return y.tile((4, 4)), language.block_scales(x, (tall, 8), y.shape, (4, 4))

    x = randn(-(-10 // tall), 2, dtype=F32)
    y = run(arrangement, copy, (matrix("y", 16), matrix("x", 2)), y=blank(10, 16), x=x)

    assert torch.equal(y, x.repeat_interleave(tall, 0).repeat_interleave(8, 1)[:10])

    with pytest.raises(ValueError, match="must not straddle blocks of 6 columns"):
        language.block_scales(matrix("x", 3), (1, 6), (4, 16), (4, 4))


@pytest.mark.parametrize(
    ("find", "shape", "values", "experts"),
    [
        (lambda t, rows: segments.by_ends(t, rows, 4, 4, 32), (3,), [5, 5, 6], [0] * 5 + [2, -1]),
        (lambda t, rows: segments.uniform(2, 5, 4, 4), (1,), [0], [0] * 5 + [1] * 5),
        (
            lambda t, rows: segments.by_table(t, 4),
            (None, 4),
            [[2, 1, 2, 0], [0, 3, 0, 0]],
            [-1, 2, 2, -1],
        ),
    ],
    ids=["ends", "uniform", "table"],
)
def test_segments_give_each_row_its_expert(find, shape, values, experts):
    def arrangement(y, x, locator):
        runs = find(locator, y.shape[0])

        return runs.rows(y).tile((1, 4, 8)), runs.experts(x).unsqueeze(1).tile((1, 1, 8))

    x = randn(3, 8, dtype=F32)
    tensors = matrix("y"), matrix("x"), Tensor(shape=shape, other=0, name="locator")
    y = run(arrangement, copy, tensors, y=blank(len(experts)), x=x, locator=ints(*values))

    assert torch.equal(y, torch.cat([x, blank(1)])[experts])


def test_segments_by_routes():
    def arrangement(y, x, ids, expert_map):
        runs = segments.by_routes(ids, expert_map, 3, 4)

        return runs.rows(y).tile((1, 4, 8)), runs.experts(x).unsqueeze(1).tile((1, 1, 8))

    x, routing = randn(3, 8, dtype=F32), {"ids": ints([0, 1], [-1, 0]), "expert_map": ints(2, 0)}
    tensors = matrix("y"), matrix("x"), matrix("ids", 2, other=-1), table("expert_map", 2)
    y = run(arrangement, copy, tensors, y=blank(4), x=x, **routing)

    assert torch.equal(y, torch.cat([x, blank(1)])[[2, 0, -1, 2]])


def test_indexed():
    def arrangement(y, rows, x):
        return y.tile((4,)), rows.tile((4,)), language.indexed(x)

    def application(y, rows, x):
        chosen = rows
        y = x.source[chosen]

    tensors = table("y"), table("rows"), table("x")
    y = run(arrangement, application, tensors, y=ints(0, 0, 0), rows=ints(1, 2, -5), x=ints(8, 9))

    assert y.tolist() == [9, -1, -1]


def test_named():
    @language.named("twin")
    def application(y, x):
        y = x

    with offline.compiling() as kernels:
        run(
            by_rows,
            application,
            (matrix("y"), matrix("x")),
            y=blank(1).to("meta"),
            x=blank(1).to("meta"),
        )

    assert [kernel.name for kernel in kernels] == ["twin"]


def test_a_jagged_tensor_is_refused():
    tensors = matrix("y"), Tensor(3, jagged_dim=1, name="x")

    with pytest.raises(ValueError, match="`x` must not be jagged"):
        run(by_rows, copy, tensors, y=blank(1), x=blank(1))


def test_tensors_with_different_grids_are_refused():
    with pytest.raises(ValueError, match=r"`x` must be arranged as .*, 1\) tiles.*got .*, 2\)"):
        run(by_rows, copy, (matrix("y"), matrix("x", 16)), y=blank(8), x=blank(8, 16))
