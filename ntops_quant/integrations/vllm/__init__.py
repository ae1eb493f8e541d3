"""The vLLM plugin. `NTOPS_QUANT_VLLM` names the operators to serve; "all" holds on Hopper alone."""

import functools
import importlib
import logging
import os
import pkgutil

SWITCH = "NTOPS_QUANT_VLLM"
WARM_UP = "NTOPS_QUANT_VLLM_WARM_UP"
VERSIONS = ("0.35.0", "0.36.0")

hooked: set[str] = set()  # The chosen operators whose hooks this vLLM has.

_logger = logging.getLogger("vllm.ntops_quant")

_PORTABLE = "NTOPS_QUANT_PORTABLE"
_FACTORS = "vllm.envs:environment_variables"
_LAYERS = "vllm.model_executor.layers"
_LOG = "its log of other layers"
_EXPERTS = (
    "experts",
    f"{_LAYERS}.fused_moe.routed_experts:resolve_quant_method",
    f"{_LAYERS}.fused_moe:FusedMoEMethodBase.maybe_roundup_sizes",
    f"{_LAYERS}.fused_moe:FusedMoEMethodBase.apply",
)
_LINEAR = "linear", f"{_LAYERS}.linear:resolve_quant_method"

# Whether "all" serves a kind of layer. It does only where we are measured ahead of vLLM's choice.
BY_DEFAULT = {
    "block-FP8 experts": True,
    "INT4 experts": True,
    "INT4 linear layers": True,
    "MXFP4 experts beyond gpt-oss": True,
    "NVFP4 experts": True,
    "NVFP4 linear layers": True,
    "FP8 experts by channel or tensor": True,
    "FP8 linear layers by channel or tensor": True,
    "FP8 linear layers with 16-bit inputs": False,
    "MXFP4 experts with FP8 inputs": True,
    "INT4 experts with FP8 inputs": False,
    "INT4 linear layers with FP8 inputs": False,
    "fused_cast": False,
    # Traits that experts of any format may have.
    "all-to-all kernels or EPLB": False,
    "ReLU² or MiniMax's SwiGLU": False,
    "routing weights on the input": False,
}

# Each operator's module, and the hooks that it needs beyond what it imports. An override of a
# method that vLLM no longer has would be ignored without a word.
OPERATORS = {
    "mxfp4_moe": (*_EXPERTS, f"{_LAYERS}.quantization.mxfp4:GptOssMxfp4MoEMethod"),
    "fp8_moe": (*_EXPERTS, f"{_LAYERS}.quantization.fp8:Fp8MoEMethod"),
    "int4_moe": (*_EXPERTS, f"{_LAYERS}.quantization.auto_gptq:AutoGPTQMoEMethod"),
    "int4_linear": (*_LINEAR, f"{_LAYERS}.quantization.auto_gptq:AutoGPTQLinearMethod"),
    "fp8_linear": (*_LINEAR, f"{_LAYERS}.quantization.fp8:Fp8LinearMethod"),
    "nvfp4_moe": (*_EXPERTS, f"{_LAYERS}.quantization.modelopt:ModelOptNvFp4FusedMoE"),
    "nvfp4_linear": (*_LINEAR, f"{_LAYERS}.quantization.modelopt:ModelOptLinearMethod"),
    "fused_cast": (*_LINEAR, f"{_LAYERS}.quantization.input_quant_fp8:QuantFP8"),
    "fp8_quant_per_group": ("cast", f"{_LAYERS}.fused_moe.utils:per_token_group_quant_fp8"),
    "rms_norm_gated": (
        "norm",
        f"{_LAYERS}.layernorm:RMSNormGated.forward",
        f"{_LAYERS}.mamba.mamba_mixer2:Mixer2RMSNormGated.forward",
    ),
    "mla_rope_cache": (
        "mla",
        f"{_LAYERS}.mla:MultiHeadLatentAttentionWrapper.forward",
        f"{_LAYERS}.attention.mla_attention:unified_mla_attention_with_output",
        "vllm.v1.attention.backend:MLAAttentionImpl.do_kv_cache_update",
    ),
}


def words(text: str) -> set[str]:
    return set(text.lower().replace(",", " ").split())


def chosen(text: str) -> tuple[str, ...]:
    """Return the operators that a value of the switch names, in a fixed order."""
    names = words(text)

    if unknown := names - {*OPERATORS, "all", "none", "0"}:
        raise ValueError(
            f"`{SWITCH}` must be 'all', 'none' or a list of {', '.join(OPERATORS)};"
            f" got {', '.join(map(repr, sorted(unknown)))}."
        )

    if names & {"none", "0"} and len(names) > 1:
        raise ValueError(f"`{SWITCH}` must have 'none' alone; got {text!r}.")

    return tuple(name for name in OPERATORS if names & {name, "all"})


@functools.cache
def install() -> None:
    """Hook the chosen operators into vLLM. Under "all", one whose hook has moved is left out."""
    if not (names := chosen(text := os.environ.get(SWITCH, ""))):
        return

    import vllm

    modules = {}

    for name in (*names, _LOG):
        module, *hooks = OPERATORS.get(name, ("account",))

        try:
            for hook in (_FACTORS, *hooks):
                pkgutil.resolve_name(hook)

            modules[name] = importlib.import_module(f"{__name__}.{module}")
        except (ImportError, AttributeError) as error:
            cause = f"ntops_quant cannot hook {name} into vLLM {vllm.__version__}: {error}."
            remedy = f"It supports {' and '.join(VERSIONS)}"

            if name in words(text):
                raise RuntimeError(
                    f"{cause} {remedy}; install one of them, or take {name} out of {SWITCH}."
                ) from error

            _logger.warning("%s %s, and goes on without it.", cause, remedy)

    if not modules:
        return

    # vLLM keys its compiled graphs by these, and would otherwise load those of the stock model.
    factors = pkgutil.resolve_name(_FACTORS)
    factors[SWITCH] = lambda: ",".join(sorted(words(text)))
    factors[f"{SWITCH}_BY_DEFAULT"] = lambda: repr(BY_DEFAULT)
    factors[_PORTABLE] = lambda: os.environ.get(_PORTABLE, "")
    hooked.update(modules)

    for found in dict.fromkeys(modules.values()):
        found.install()

    if vllm.__version__.partition("+")[0] not in VERSIONS:
        _logger.warning("ntops_quant has not been checked against vLLM %s", vllm.__version__)
