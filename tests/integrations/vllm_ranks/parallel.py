"""Data with expert parallelism, and load balancing. Each rank has its own tokens."""

import pytest
import torch
from vllm import distributed
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.eplb.eplb_communicator import TorchDistGlooStagedEplbCommunicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import utils as loading
from vllm.v1.worker import workspace

from ntops_quant.integrations import vllm as plugin
from ntops_quant.integrations.vllm import layers
from tests.integrations.vllm_ranks import host
from tests.integrations.vllm_ranks.checkpoints import (
    HIDDEN,
    Checkpoint,
    Fp8,
    Int4,
    Mxfp4,
    Nvfp4,
    loaded,
    mlp,
    qwen,
    served,
    with_options,
)
from tests.integrations.vllm_ranks.fixtures import distance
from tests.support import randn

TOKENS = 2, 1
ROUTES = torch.tensor([[3, 0], [-1, 2], [1, 2]])
CASES = {
    "fp8": (Fp8(), 128),
    "mxfp4": (Mxfp4(), 64),
    "awq": (Int4("awq", 32, zeros=True), 64),
    "nvfp4": (Nvfp4("modelopt"), 64),
}


class Communicator(CpuCommunicator):
    """vLLM's all-to-all by gathering needs these two, which its CPU communicator lacks."""

    def all_gatherv(self, tensors, dim=0, sizes=None):
        parts = [None] * self.world_size
        torch.distributed.all_gather_object(parts, [t.clone() for t in tensors], self.cpu_group)

        return [torch.cat(own) for own in zip(*parts, strict=True)]

    def reduce_scatterv(self, tensor, dim=0, sizes=None):
        return self.all_reduce(tensor.clone()).split(sizes)[self.rank_in_group]


@pytest.fixture(autouse=True)
def data_parallel(monkeypatch):
    name = f"{__name__}.Communicator"
    monkeypatch.setattr(host.Host, "get_device_communicator_cls", lambda *_: name)
    monkeypatch.setattr(host.Host, "supports_eplb", lambda *_: True, raising=False)
    monkeypatch.setattr(workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu")))
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)


def options(**more):
    return {"data_parallel": True, "enable_expert_parallel": True, **more}


def error(model, config, weights, slots=(0, 1, 2, 3), **theirs):
    """`slots` says where each expert is. The router, a CUDA kernel, would look that up."""
    rank, layer = torch.distributed.get_rank(), mlp(model).experts
    x, shares = randn(3, HIDDEN), torch.rand(3, 2) + 0.5
    x, shares, ids = (tensor.split(TOKENS)[rank] for tensor in (x, shares, ROUTES))
    layer.router.select_experts = lambda **_: (shares, torch.tensor([*slots, -1])[ids].int())
    counts = {"num_tokens": len(x), "num_tokens_across_dp": torch.tensor(TOKENS)}

    with set_forward_context(None, config, **counts):
        got = layer(hidden_states=x.clone(), router_logits=x)

    return distance(got, weights.expected(x, ids, shares, **theirs))


@pytest.mark.parametrize("case", CASES)
def test_experts_follow_a_rebalancing(case, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_stream", torch.cpu.current_stream)
    monkeypatch.setattr(torch.cpu.Stream, "synchronize", lambda _: None, raising=False)
    weights, limit = Checkpoint(*CASES[case]), 2**-5 if case == "fp8" else 2**-7

    # One rank's scales alone are too far apart for the usual kernel.
    if case == "mxfp4":
        weights.experts["experts.3."][0][1][:, 1:] = 20

    with loaded(weights, qwen(*CASES[case]), tmp_path, **options(enable_eplb=True)) as (
        model,
        config,
    ):
        held = list(mlp(model).experts.routed_experts.get_expert_weights())
        group = distributed.get_ep_group().cpu_group

        assert served(model)
        assert error(model, config, weights) < limit

        rearrange_expert_weights_inplace(
            torch.tensor([[0, 1, 2, 3]]),
            torch.tensor([[3, 0, 1, 2]]),
            [held],
            [torch.empty_like(tensor) for tensor in held],
            group,
            TorchDistGlooStagedEplbCommunicator(group),
        )

        assert error(model, config, weights, slots=(1, 2, 3, 0)) < limit
        assert error(model, config, weights) > 0.5

    if case == "mxfp4":
        assert mlp(model).experts.routed_experts.quant_method._packed[0].numbers[0] > 64


def test_weights_on_the_input_count_once(tmp_path, monkeypatch, expert_kernels):
    with_options(monkeypatch, apply_router_weight_on_input=True)
    monkeypatch.delenv(plugin.WARM_UP)
    weights = Checkpoint(*CASES["nvfp4"])

    with loaded(weights, qwen(*CASES["nvfp4"]), tmp_path, **options()) as (model, config):
        assert error(model, config, weights, weights_on_input=True) < 2**-7


@pytest.mark.parametrize(
    ("switch", "backend", "reason"),
    [
        ("all", "allgather_reducescatter", "name fp8_moe in NTOPS_QUANT_VLLM to serve here"),
        ("fp8_moe", "flashinfer_nvlink_two_sided", "by flashinfer_nvlink_two_sided"),
    ],
)
def test_other_deployments_are_left(switch, backend, reason, tmp_path, monkeypatch, log):
    monkeypatch.setattr(layers, "_on_hopper", lambda: True)
    monkeypatch.setenv(plugin.SWITCH, switch)

    with host.configured(qwen(*CASES["fp8"]), tmp_path, **options()) as config:
        config.parallel_config.all2all_backend = backend

        assert not served(loading.initialize_model(config))

    assert any(line.endswith(reason) for line in log)
