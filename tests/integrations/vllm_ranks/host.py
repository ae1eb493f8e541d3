"""vLLM's real models and collectives on the CPU, with a stand-in for its CUDA platform."""

import contextlib
import os

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "INFO",
    "VLLM_RELOAD_MODE": "direct",  # The default from 0.36 on.
}

import torch
import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

RANKS = 2


class Host(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **_):
        if attn_selector_config.use_mla:
            return "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"

        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(8, 0))
    opaque_attention_op = support_hybrid_kv_cache = classmethod(lambda cls: True)
    is_pin_memory_available = classmethod(lambda cls: False)
    num_compute_units = classmethod(lambda cls, device_id=0: 132)


vllm.platforms.current_platform = vllm.platforms._current_platform = Host()

from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.models import deepseek_v2, gpt_oss, qwen3_moe, registry  # noqa: E402, F401
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402

# vLLM inspects each model's class in a new process, which imports all of vLLM again.
registry._run_in_subprocess = lambda function: function()


_groups = []


def connect(rank, address):
    distributed.init_distributed_environment(RANKS, rank, address, rank, "gloo")


@contextlib.contextmanager
def configured(model, folder, data_parallel=False, **options):
    """Enter the configuration of a two-rank engine, in which layers can be built."""
    model.write_config(folder)
    tp = 1 if data_parallel else RANKS
    config = EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        tensor_parallel_size=tp,
        data_parallel_size=RANKS // tp,
        distributed_executor_backend="mp",
        max_model_len=16,
        max_num_seqs=2,
        max_num_batched_tokens=16,
        **options,
    ).create_engine_config()
    config.parallel_config.data_parallel_rank = torch.distributed.get_rank() // tp

    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        # Making the groups is slow, so they stay while they fit.
        if _groups != (wanted := [tp, config.parallel_config.enable_eplb]):
            distributed.destroy_model_parallel()
            distributed.initialize_model_parallel(tp)
            _groups[:] = wanted

        with torch.no_grad():
            yield config
