"""gpt-oss's experts, as vLLM shards, reloads, offloads and saves their weights."""

import contextlib

import pytest
import torch
from vllm.config import LoadConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import ShardedStateLoader, reload
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.model_loader.reload import inplace
from vllm.model_executor.offloader import UVAOffloader, base

from ntops_quant import reference
from tests.integrations.vllm_ranks import host
from tests.integrations.vllm_ranks.fixtures import GPT_OSS, distance, finish
from tests.support import checkpoint, randn

NAMES = [f"{p}_proj_{part}" for p in ("gate_up", "down") for part in ("blocks", "scales", "bias")]


class Weights:
    """Three blocks of the intermediate size, which do not divide between two ranks."""

    def __init__(self):
        self.gate_up, self.down = checkpoint(6, 192, 64, 122), checkpoint(6, 64, 96, 122)
        self.biases = {"gate_up_bias": randn(6, 192), "down_bias": randn(6, 64)}

    def load(self, model):
        first, second = self.biases.values()
        pairs = zip(NAMES, [*self.gate_up, first, *self.down, second], strict=True)
        model.load_weights((f"model.layers.0.mlp.experts.{n}", t.clone()) for n, t in pairs)

    def assert_served(self, model, config, call=lambda layer, inputs: layer(**inputs)):
        x, logits, layer = randn(2, 64), randn(2, 6).float(), model.model.layers[0].mlp.experts
        weights, ids = logits.topk(4)
        want = reference.mxfp4_moe(
            x, ids, weights.softmax(1), self.gate_up, self.down, **self.biases
        )

        # vLLM's top-k is a CUDA kernel.
        layer.router.select_experts = lambda **_: (weights.softmax(1), ids.int())

        with set_forward_context(None, config):
            got = call(layer, {"hidden_states": x, "router_logits": logits})

        assert distance(got, want) < 2**-7


@contextlib.contextmanager
def loaded(folder, **options):
    with host.configured(GPT_OSS, folder, **options) as config:
        model, weights = loading.initialize_model(config), Weights()
        weights.load(model)
        finish(model, config)

        yield model, config, weights


def routed(model):
    return model.model.layers[0].mlp.experts.routed_experts


def addresses(model):
    return {name: parameter.data_ptr() for name, parameter in routed(model).named_parameters()}


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_sharded_experts_add_up(expert_parallel, tmp_path, log):
    with loaded(tmp_path, enable_expert_parallel=expert_parallel) as (model, config, weights):
        weights.assert_served(model, config)

    assert routed(model).w13_weight_part2.shape == ((3, 192) if expert_parallel else (6, 128))
    assert log == ["ntops_quant serves MXFP4 experts with mxfp4_moe"]


def test_aiters_mask_is_not_taken_for_the_map(tmp_path):
    with loaded(tmp_path, enable_expert_parallel=True) as (model, config, weights):
        layer = routed(model)
        layer.rocm_aiter_fmoe_enabled, layer.expert_mask = True, (layer._expert_map >= 0).int()
        weights.assert_served(model, config)


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_reloaded_weights_take_the_old_ones_places(mode, tmp_path, monkeypatch):
    def poisoned(*arguments, **options):
        tensor = empty_strided(*arguments, **options)
        tensor.untyped_storage().fill_(255)

        return tensor

    empty_strided = torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", poisoned)
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)

    with loaded(tmp_path) as (model, config, _):
        before, new = addresses(model), Weights()

        if mode == "direct":
            reload.start_reload(model)
            assert routed(model).w13_weight.data_ptr() == before["w13_weight"]
            new.load(model)
            reload.finish_reload(model, config.model_config, torch.device("cpu"))
        else:
            reload.initialize_layerwise_reload(model)
            new.load(model)
            reload.finalize_layerwise_reload(model, config.model_config)

        new.assert_served(model, config)

    assert addresses(model) == before


def test_a_reload_that_captured_graphs_would_misread_is_refused(tmp_path):
    with loaded(tmp_path) as (model, config, weights):
        weights.gate_up[1][..., 0] = 20
        reload.initialize_layerwise_reload(model)

        with pytest.raises(RuntimeError, match=r"`w13_weight` must lie within 2\^64"):
            weights.load(model)
            reload.finalize_layerwise_reload(model, config.model_config)


@pytest.mark.parametrize("wide", [False, True])
def test_packed_tensors_that_are_copied_in_are_checked(wide, tmp_path, expert_kernels):
    new = Weights()
    new.gate_up[1][..., 0] = 20 if wide else 110

    with host.configured(GPT_OSS, tmp_path) as config:
        new.load(other := loading.initialize_model(config))
        finish(other, config)

    with loaded(tmp_path) as (model, config, _):
        refusal = pytest.raises(RuntimeError, match=r"`w13_weight` must lie within 2\^64")
        tensors = ((name, p) for name, p in other.named_parameters() if ".experts." in name)

        with refusal if wide else contextlib.nullcontext():
            inplace.reload_weights_from_iterator(config, model, tensors, is_checkpoint_format=False)

        if wide:
            ids, layer = torch.tensor([[0]], dtype=torch.int32), routed(model)

            assert layer.quant_method.apply(layer, randn(1, 64), ids + 1.0, ids).isnan().all()
        else:
            new.assert_served(model, config)


def test_a_checkpoint_is_not_copied_over_packed_weights(tmp_path):
    with loaded(tmp_path) as (model, _, weights), pytest.raises(RuntimeError, match="shape"):
        weights.load(model)


def test_the_layer_reads_the_tensors_that_an_offloader_swaps_in(tmp_path, monkeypatch):
    def on_copies(layer, inputs):
        state = {name: tensor.clone() for name, tensor in layer.state_dict().items()}

        for parameter in routed(model).parameters():
            parameter.zero_()

        return torch.func.functional_call(layer, state, kwargs=inputs, tie_weights=False)

    monkeypatch.setenv("VLLM_WEIGHT_OFFLOADING_DISABLE_UVA", "1")
    monkeypatch.setattr(base, "_instance", UVAOffloader(1 << 30))

    with loaded(tmp_path) as (model, config, weights):
        weights.assert_served(model, config, on_copies)

    # Offloaders note these names before the weights are packed.
    assert {"w13_weight", "w13_weight_scale", "w2_weight", "w2_weight_scale"} < {*addresses(model)}


def test_packed_weights_go_back_to_the_host_if_they_came_from_there(tmp_path, monkeypatch):
    def view(tensor):
        offloaded.append(tensor.dtype)

        return tensor

    # vLLM 0.35 has the first, and 0.36 the second.
    for owner, value in ((loading, view), (host.Host, staticmethod(view))):
        monkeypatch.setattr(owner, "get_accelerator_view_from_cpu_tensor", value, raising=False)

    monkeypatch.setenv("VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY", "1")
    offloaded = []

    # vLLM skips this step on a CPU. To Torch, this is a CPU all the same.
    class Accelerator(str):
        type = "cuda"

    with host.configured(GPT_OSS, tmp_path) as config:
        model, weights = loading.initialize_model(config), Weights()
        weights.load(model)
        layer = routed(model)
        layer.w2_weight._vllm_is_uva_offloaded = True

        with loading.device_loading_context(layer, Accelerator("cpu")):
            layer.quant_method.process_weights_after_loading(layer)

        weights.assert_served(model, config)

    assert offloaded == [torch.int32]


@pytest.mark.parametrize("offloading", [False, True])
def test_a_sharded_state_loads_again(offloading, tmp_path, monkeypatch):
    if offloading:
        monkeypatch.setenv("VLLM_WEIGHT_OFFLOADING_DISABLE_UVA", "1")
        monkeypatch.setattr(base, "_instance", UVAOffloader(1 << 30))

    with loaded(tmp_path) as (model, _, weights):
        ShardedStateLoader.save_model(model, str(tmp_path))

    with host.configured(GPT_OSS, tmp_path) as config:
        model = loading.initialize_model(config)
        ShardedStateLoader(LoadConfig("sharded_state")).load_weights(model, config.model_config)
        finish(model, config)
        weights.assert_served(model, config)
