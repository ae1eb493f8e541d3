"""What tables and plots call a case or a rival. A name that is not known here is shown as it is."""

import re

from benchmarks import results as data
from benchmarks.report.language import say, term
from benchmarks.results import Results, Row

_RIVALS = {
    "humming": "Humming",
    "marlin": "Marlin",
    "machete": "Machete",
    "deepgemm": "DeepGEMM",
    "cutlass": "CUTLASS",
    "flashinfer": "FlashInfer",
    "flashinfer_cutlass": "FlashInfer CUTLASS",
    "inductor": "Inductor",
    "vllm": "vLLM",
    "vllm_triton": "vLLM Triton",
    "vllm_fused": "vLLM fused",
    "vllm_chain": "vLLM unfused",
}

# TP8 is one GPU's share under tensor parallelism over eight.
_SHAPES = {
    "32x5760x2880": "gpt-oss-20b gate/up",
    "32x2880x2880": "gpt-oss-20b",
    "128x2880x2880": "gpt-oss-120b",
    "128x2880x736": "gpt-oss-120b TP4",
    "128x1536x2048": "Qwen3-30B-A3B gate/up",
    "128x2048x768": "Qwen3-30B-A3B",
    "512x2048x512": "Qwen3-Next",
    "256x7168x256": "DeepSeek-V3 TP8",
    "384x7168x256": "Kimi-K2 TP8",
    "1536x7168": "DeepSeek-V3 q_a",
    "24576x1536": "DeepSeek-V3 q_b",
    "576x7168": "DeepSeek-V3 kv_a",
    "32768x512": "DeepSeek-V3 kv_b",
    "2112x7168": "DeepSeek-V3 q_a+kv_a",
    "7168x16384": "DeepSeek-V3 o_proj",
    "4096x7168": "DeepSeek-V3 shared gate/up",
    "7168x2048": "DeepSeek-V3 shared down",
    "18432x7168": "DeepSeek-V3 MLP gate",
    "7168x18432": "DeepSeek-V3 MLP down",
    "64x2048x1408": "DeepSeek-V2-Lite",
    "10240x5120": "Qwen3-32B qkv",
    "6144x4096": "Llama-3-8B qkv",
    "5120x6400": "Qwen3-32B TP4 down",
    "28672x4096": "Llama-3-8B gate/up",
    "4096x14336": "Llama-3-8B down",
}
_HEADS = {"128": "DeepSeek-V3", "16": "DeepSeek-V3 TP8"}
_NORMS = {"128": "Qwen3-Next", "8192": "Mamba2"}
_NAME = re.compile(r"(\d+)(?: ([\w-]+))?(?:x|, )(\d+(?:x\d+)*)(?:, (.+))?")


def title(run: Results) -> str:
    return say(data.title(run), f"{run['gpu']}（{term(data.method(run))}）")


def commit(row: Row) -> str:
    """Shorten a whole hash, and keep whatever follows it."""
    return "`" + re.sub(r"^([0-9a-f]{12})[0-9a-f]{28}", r"\1", str(row["commit"])) + "`"


def rival(name: str) -> str:
    return term(_RIVALS.get(name, name))


def rivals(names: list[str]) -> str:
    return ", ".join(map(rival, names))


def untimed(name: str, setting: str) -> str:
    """Name a rival that did not run, and the setting in which vLLM picks it."""
    name, setting = rival(name), term(setting)

    return say(f"{name}, which vLLM picks {setting}", f"{name}（vLLM {setting}选用）")


def model(op: str, shape: str) -> str:
    name = _SHAPES.get(shape, shape)

    return name + " down" * (op == "mxfp4_grouped_gemm" and shape == "128x2880x2880")


def layers(row: Row) -> str:
    """Say how many layers one of `benchmarks.engine`'s models has, and of which kind."""
    sharing = say(", sharing expert weights", "，各层共用专家权重")
    shared = f"FP8 MoE{sharing}"
    stand_in = say(
        "Qwen3's layers with the expert sizes of a TP4 rank of V4-Flash",
        "Qwen3 的层结构，专家尺寸同 V4-Flash 的一个 TP4 rank",
    )
    rank = say("TP8, no all-reduce", "TP8，不含 all-reduce")
    kind = {
        "gpt-oss-20b": "MXFP4 MoE",
        "Qwen3-30B-A3B-NVFP4": f"NVFP4 MoE{sharing}",
        "DeepSeek-V4-size": f"MXFP4 W4A8 MoE{sharing}; {stand_in}",
        "Qwen3-30B-A3B-FP8-channel": shared,
        "DeepSeek-V3": say("FP8 dense, no experts", "FP8 稠密层，不含专家"),
        "DeepSeek-V3-rank": f"{shared}; {rank}",
        **dict.fromkeys(("Qwen3-30B-A3B", "Qwen3-Next", "Qwen3-Next-short"), shared),
    }.get(row["op"])

    return f"{row['layers']}: {kind}" if kind else str(row["layers"])


def parts(row: Row) -> list[str]:
    """Return what the case runs on, how much of it, and any variant."""
    if not (found := _NAME.fullmatch(row["case"])):
        return [row["case"]]

    (count, early, shape, late), op = found.groups(), row["op"]
    plural = "s" * (count != "1")
    amount = say(f"{count} token{plural}", f"{count} 个 token")

    if op == "mla_rope_cache":
        layer = _HEADS.get(shape) or say(f"{shape} heads", f"{shape} 头")
    elif "x" in shape:
        layer = model(op, shape)
    else:
        known = _NORMS.get(shape) if op.startswith("rms_norm") else None
        layer = known or say(f"width {shape}", f"宽度 {shape}")
        amount = say(f"{count} row{plural}", f"{count} 行")

    return [term(part) for part in (layer, amount, early, late) if part]


def case(row: Row) -> str:
    return ", ".join(parts(row))
