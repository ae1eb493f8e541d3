"""One engine, with or without the plugin. Its functions run in a worker process of its own."""

import collections
import contextlib
import gc
import importlib.metadata
import importlib.util
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.runtime import Autotuner

import ntops_quant_vllm
from benchmarks.engine import models

Tokens = list[list[int]]
Choices = dict[str, dict[Any, int]]  # By kernel and its key, the number of a configuration.


class Workload(NamedTuple):
    requests: int
    prompt: int
    output: int

    @property
    def tokens(self) -> int:
        return self.requests * (self.output if self.output > 1 else self.prompt)


_REQUESTS = [1, 16, 128]
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that the loader and the profiler reach the model.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # Each workload runs once before it is timed.
    "NTOPS_QUANT_VLLM_WARM_UP": "skip",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_llm: Any = None
_module: Any = None


def workloads(decoded: int) -> dict[str, Workload]:
    decodes = {f"decode, {count} at once": Workload(count, 4, decoded) for count in _REQUESTS}

    return decodes | {"prefill, 32 x 1024": Workload(32, 1024, 1)}


def start(name: str, operators: str, log: Path) -> None:
    """Start the engine as users do, compiled and with CUDA graphs, and compile what it will run."""
    global _llm

    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)

    os.environ.update(_ENVIRONMENT, NTOPS_QUANT_VLLM=operators, VLLM_LOGGING_LEVEL="INFO")

    import vllm

    # A checkout that is not installed has no entry point.
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="ntops_quant"):
        ntops_quant_vllm.register()

    model = models.MODELS[name]

    with tempfile.TemporaryDirectory() as folder:
        model.write_config(Path(folder))
        _llm = vllm.LLM(folder, **register(model))

    for workload in workloads(decoded=4).values() if model.rounds else ():
        seconds(workload)

    score(continuations()[0])
    torch.cuda.empty_cache()


def register(model: models.Model) -> dict[str, Any]:
    """Register the model and the loader of its weights with vLLM. Return the engine's options."""
    from vllm import ModelRegistry
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    # vLLM would start one more process, and import itself again, to inspect the class.
    name = f"{model.family}ForCausalLM"
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    building = contextlib.ExitStack()

    @register_model_loader("seeded")
    class Loader(DummyModelLoader):
        def load_weights(self, module: torch.nn.Module, model_config: Any) -> None:
            global _module

            building.close()

            # Both sides use FP8 codes where they lie, and pack 4-bit codes into new tensors.
            if model.expert_copies and not model.fp8:
                models.share_packed_experts(module, model.expert_copies)

            models.fill(_module := module, model.layers)

    if model.expert_copies:
        building.enter_context(models.share_experts(model.expert_copies))

    return {
        "load_format": "seeded",
        "quantization": model.method,
        "quantization_config": {"moe": {"activation": model.cast}} if model.cast else None,
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": 1088,
        "max_num_seqs": max(_REQUESTS),
        "max_num_batched_tokens": 8192,
        "kv_cache_memory_bytes": model.cache_bytes,
        "gpu_memory_utilization": 0.02,  # With the cache's size given, this only must be free.
        "gdn_prefill_backend": None if importlib.util.find_spec("flashinfer") else "triton",
        "compilation_config": {"cudagraph_capture_sizes": list(_REQUESTS)},
    }


def mix_up_experts() -> bool:
    return models.mix_up_experts(_module)


def choices() -> Choices:
    """Return what Triton's autotuner has chosen for vLLM's own kernels."""
    return {
        name: {key: tuner.configs.index(c) for key, c in tuner.cache.items() if c in tuner.configs}
        for name, tuner in _autotuners().items()
    }


def adopt(chosen: Choices) -> None:
    """Take another engine's choices: engines that tune at the same time disturb each other."""
    for name, tuner in _autotuners().items():
        tuner.cache |= {key: tuner.configs[i] for key, i in chosen.get(name, {}).items()}


def _autotuners() -> dict[str, Any]:
    # vLLM freezes its heap, which hides it from this search.
    gc.unfreeze()
    tuners = [item for item in gc.get_objects() if type(item) is Autotuner]
    gc.freeze()

    return {f"{t.base_fn.__module__}.{t.base_fn.__name__}": t for t in tuners}


def seconds(workload: Workload) -> float:
    prompts = _prompts(workload.requests, workload.prompt)
    begin = time.perf_counter()
    _generate(prompts, max_tokens=workload.output)

    return time.perf_counter() - begin


def profile(workload: Workload) -> tuple[float, dict[str, float]]:
    """Return the seconds in which some kernel ran, and each kernel's own."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(workload)

    events = profiler.profiler.kineto_results.events()
    kernels: dict[str, float] = collections.defaultdict(float)
    busy = reached = 0

    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            # Kernels overlap, and the time counts for the one that started first.
            end = event.start_ns() + event.duration_ns()
            own = max(0, end - max(reached, event.start_ns()))
            busy, reached = busy + own, max(reached, end)
            kernels[event.name()] += own * 1e-9

    return busy * 1e-9, dict(kernels)


def continuations() -> tuple[Tokens, list[list[float]]]:
    """Decode 16 prompts. Return the whole sequences, and the new tokens' log-probabilities."""
    prompts = _prompts(16, 64)
    outputs = [r.outputs[0] for r in _generate(prompts, max_tokens=64, logprobs=0, seed=0)]
    sequences = [[*p, *output.token_ids] for p, output in zip(prompts, outputs, strict=True)]

    return sequences, [_chosen(output.logprobs, output.token_ids) for output in outputs]


def score(sequences: Tokens) -> list[list[float]]:
    """Return each token's log-probability from the second on, by prefill."""
    results = _generate(sequences, max_tokens=1, prompt_logprobs=0)

    return [_chosen(r.prompt_logprobs[1:], r.prompt_token_ids[1:]) for r in results]


def _chosen(tables: list[dict[int, Any]], tokens: list[int]) -> list[float]:
    return [table[token].logprob for table, token in zip(tables, tokens, strict=True)]


def _prompts(count: int, length: int) -> Tokens:
    generator = torch.Generator().manual_seed(0)

    return torch.randint(models.VOCABULARY, (count, length), generator=generator).tolist()


def _generate(prompts: Tokens, **options: Any) -> list[Any]:
    from vllm import SamplingParams

    # Sampling keeps the tokens, and so the experts, as varied on one side as on the other.
    parameters = SamplingParams(ignore_eos=True, detokenize=False, **options)

    return _llm.generate([{"prompt_token_ids": p} for p in prompts], parameters, use_tqdm=False)
