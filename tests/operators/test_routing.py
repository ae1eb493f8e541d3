import pytest
import torch

from ntops_quant import tuning
from ntops_quant.layers import Rows
from ntops_quant.runtime.target import HOPPER
from tests.support import DEVICE


@pytest.mark.parametrize("tokens", [9, 300, tuning.ONE_PASS_ROUTES // 3 + 1])
@pytest.mark.parametrize("mapped", [False, True])
def test_the_sort_is_stable_and_leaves_out_routes_without_an_expert(tokens, mapped):
    check(tokens, 5, mapped)


@pytest.mark.parametrize("routes", [128, 512, 1024, tuning.ONE_PASS_ROUTES])
@pytest.mark.parametrize("more", [0, 1])
def test_the_sort_takes_the_last_route_at_each_size_of_block(routes, more):
    ids = torch.zeros((routes + more, 1), dtype=torch.int32, device=DEVICE)
    ids[-1] = 1
    found = Rows.of_routes(ids, ids.float(), None, 2)
    found.sort(False)

    assert found.ends.tolist() == [len(ids) - 1, len(ids)]
    assert found.order.tolist() == list(range(len(ids)))


def test_more_experts_than_processors_take_the_sort_in_chunks_sooner():
    sizes = (1024, 512), (1025, 512), (4096, 128), (4097, 128)

    assert [tuning.sorts_in_one_pass(*size, HOPPER) for size in sizes] == [True, False] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [300, 1300, 30_000])
@pytest.mark.parametrize("experts", [1, 100, 512])
def test_many_routes_and_experts(tokens, experts):
    check(tokens, experts, tokens == 30_000)


def check(tokens, experts, mapped):
    ids = torch.randint(-1, experts + 1, (tokens, 3), device=DEVICE)
    ids[0, 0], ids[-1, -1] = 2**32, -(2**32)
    expert_map = torch.randperm(experts, device=DEVICE) - 1 if mapped else None
    routes = Rows.of_routes(ids, ids.float(), expert_map, experts)
    routes.sort(False)

    known = (ids >= 0) & (ids < experts)
    chosen = torch.where(known, expert_map[ids * known] if mapped else ids, -1).flatten()
    order = chosen.argsort(stable=True)[int((chosen < 0).sum()) :]

    assert torch.equal(routes.ends.long(), chosen[order].bincount(minlength=experts).cumsum(0))
    assert torch.equal(routes.order[: len(order)].long(), order)
