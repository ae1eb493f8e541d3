"""What the cases share. Each rank loads it as a pytest plugin."""

from tests.integrations.vllm_ranks import host  # isort: skip

import importlib.metadata

import pytest
import torch
import vllm.logger
import vllm.plugins
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExpertsBase
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonWNA16Experts
from vllm.model_executor.model_loader import utils as loading

import ntops_quant
import ntops_quant_vllm
from benchmarks.engine.models import MODELS
from ntops_quant import reference
from ntops_quant.formats.registry import FORMATS
from ntops_quant.integrations.vllm import WARM_UP, layers
from ntops_quant.runtime import mode

ATTENTION = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
GPT_OSS = MODELS["gpt-oss-20b"]._replace(
    changes=ATTENTION | {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 6}
)
DEEPSEEK = MODELS["DeepSeek-V3"]
DEEPSEEK = DEEPSEEK._replace(
    changes=DEEPSEEK.changes
    | ATTENTION
    | {"hidden_size": 128, "intermediate_size": 256, "q_lora_rank": 128}
)


@pytest.fixture(scope="session", autouse=True)
def installed():
    # With the package installed, vLLM finds the plugin by itself.
    vllm.plugins.load_general_plugins()

    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="ntops_quant"):
        ntops_quant_vllm.register()


@pytest.fixture(autouse=True)
def no_flash_attention(monkeypatch):
    monkeypatch.setattr(mla_attention, "get_mla_prefill_backend", lambda _: lambda **_: None)


class StockKernel:
    """Stands for vLLM's own linear kernels, of which a CPU has none."""

    is_supported = can_implement = classmethod(lambda *_: (True, None))
    executed_activation_key = staticmethod(lambda key: key)
    get_min_capability = staticmethod(lambda: 0)

    def __init__(self, config, *_, **__):
        self.config = config

    def input_quant_key(self):
        return "vLLM's own"

    def process_weights_after_loading(self, layer):
        layer.processed_by_vllm = True

    def apply_weights(self, layer, x, bias=None):
        return x + 1


@pytest.fixture(autouse=True)
def backends(monkeypatch):
    """vLLM builds a quantized layer only where it has a backend for it."""
    for backend in (MarlinExpertsBase, TritonWNA16Experts):
        monkeypatch.setattr(backend, "_supports_current_device", staticmethod(lambda: True))

    monkeypatch.setattr(kernels, "prefers_humming", lambda _: True)

    for name, choices in vars(kernels).items():
        if name.startswith("_POSSIBLE_"):
            monkeypatch.setitem(choices, host.Host._enum, [StockKernel])

    monkeypatch.setattr(kernels, "MarlinNvFp4LinearKernel", StockKernel)


@pytest.fixture(autouse=True)
def cold(monkeypatch):
    """A warm-up generates kernels that these few tokens never use, so a test asks for one."""
    monkeypatch.setenv(WARM_UP, "skip")


@pytest.fixture
def expert_kernels():
    """Ask for it to have the experts computed by their kernels."""


@pytest.fixture(autouse=True)
def quick_experts(request, monkeypatch):
    """An expert layer's kernels take seconds to generate, and most cases are about its inputs.

    So `moe` checks its arguments, and the reference computes with what the packed weights hold.
    """

    def unpacked(weight):
        form = next(form for form in FORMATS.values() if isinstance(weight, form.weight))
        spec = form.default
        block = [weight.block] if spec.format == "fp8" else []

        return getattr(reference.weights, spec.format.title())(*form.unpack(spec, weight), *block)

    def moe(x, ids, shares, *weights, out, batch_invariant, **options):
        with mode.only(mode.Mode.ALLOCATE):
            y = real(x, ids, shares, *weights, out=out, batch_invariant=batch_invariant, **options)

        return y.copy_(reference.moe(x, ids, shares, *map(unpacked, weights), **options))

    if "expert_kernels" not in request.fixturenames:
        real = ntops_quant.moe
        monkeypatch.setattr(ntops_quant, "moe", moe)


@pytest.fixture
def log(monkeypatch):
    """The plugin's lines as a fresh process would write them, on either rank."""
    monkeypatch.setattr(vllm.logger, "_should_log_with_scope", lambda _: True)

    for once in (layers.runs, vllm.logger._print_info_once, vllm.logger._print_warning_once):
        once.cache_clear()

    # vLLM 0.35 drops a logger's handlers when it builds its first configuration.
    lines = []
    monkeypatch.setattr(layers.logger, "handle", lambda record: lines.append(record.getMessage()))

    return lines


def finish(model, config):
    loading.process_weights_after_loading(model, config.model_config, torch.device("cpu"))


def distance(got, want):
    return (got.float() - want.float()).norm() / want.float().norm()
