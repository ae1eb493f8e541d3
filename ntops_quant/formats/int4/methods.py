"""Reads the configurations of GPTQ, AWQ and AutoRound."""

from typing import Any

from ntops_quant.formats.format import Rules
from ntops_quant.formats.settings import Foreign, Settings
from ntops_quant.formats.spec import QuantSpec

NAMES = "gptq", "awq", "auto-round", "auto_round", "intel/auto-round"

# By the method and the name that it gives to its tensors' layout.
_LAYOUTS = {
    **dict.fromkeys(["gptq:", "gptq:gptq", "auto_round:auto_gptq"], "gptq"),
    **dict.fromkeys(["gptq:gptq_v2", "auto_round", "auto_round:gptqmodel"], "gptq_v2"),
    **dict.fromkeys(["awq:", "awq:gemm", "auto_round:auto_awq"], "awq"),
}

# These record how the weights were calibrated, or choose a library's kernels.
_HARMLESS = (
    r"method|sym|zero_point|data_type|damp_\w+|true_sequential|act_group_aware|dataset|tokenizer"
    r"|model_\w+|batch_size|pad_token_id|max_input_length|(vllm_)?backend|pack_\w+|offload_to_\w+"
    r"|\w+_to_quantize|\w*quant_block_\w+|module_name_preceding_first_block|cache_block_outputs"
    r"|\w*exllama\w*|use_cuda_fp16|do_fuse|fuse_max_seq_len|modules_to_fuse|autoround_version"
    r"|iters|n_?samples|seqlen|(minmax_)?lr|amp|gradient_accumulate_steps|scale_dtype|regex_config"
    r"|enable_(\w+_tuning|quanted_input|alg_ext|torch_compile)|low_\w+_mem_usage|supported_types"
    r"|act_(data_type|group_size|sym|dynamic)|static_(kv|attention)_\w+|mse"
)


def parse(method: str, settings: Settings) -> Rules:
    # In GPTQ's configurations, `version` is that of the library.
    names = "checkpoint_format", "format", *(["version"] if method == "awq" else [])
    packing, named = settings.word("packing_format"), settings.word(*names)
    layout = _LAYOUTS.get(f"{method}:{named}" if method in NAMES[:2] else packing or "?")
    bits, kind = settings.size("bits", "w_bit") or 4, settings.word("data_type")

    if not layout or bits != 4 or settings.flag("is_marlin_format") or kind[:3] not in ("", "int"):
        raise Foreign(f"it has {bits}-bit codes in the layout {packing or named or method!r}")

    # Both set the bits and the groups of single layers. The tensors show the bits.
    changes = {
        f"re:{name.removeprefix('+:')}": own
        for name, own in (settings.get("dynamic") or {}).items()
        if not name.startswith("-:")
    }
    changes |= settings.get("extra_config") or {}
    base = _changed(QuantSpec("int4", layout=layout), settings)
    rules = {name: _changed(base, Settings(own, name)) for name, own in changes.items()}

    return rules | {"re:": base}


def _changed(spec: QuantSpec, settings: Settings) -> QuantSpec:
    if (settings.size("act_bits") or 16) < 16:
        raise Foreign("it quantizes its inputs")

    group: Any = settings.size("group_size", "q_group_size")
    scatters = settings.flag("desc_act", spec.act_order) and not settings.flag("static_groups")
    settings.finish(f"bits|{_HARMLESS}")

    return spec.but(block=(1, group) if group else spec.block, act_order=scatters)
