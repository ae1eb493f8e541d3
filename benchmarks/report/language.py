"""The language of the tables that go into a written page."""

import contextlib
import contextvars
from collections.abc import Iterator
from pathlib import Path

_chinese = contextvars.ContextVar("chinese", default=False)

# Words that come from the result files.
_TERMS = {
    "spaced": "间隔计时",
    "eager": "eager 计时",
    "back-to-back": "连续计时",
    "rows of each expert, N x K": "各专家的行数，N x K",
    "rows x width": "行数 x 宽度",
    "tokens x heads": "token 数 x 头数",
    "vLLM fused": "vLLM 融合",
    "vLLM unfused": "vLLM 未融合",
    "skewed": "偏斜路由",
    "residual": "含残差",
    "batch-invariant": "批不变",
    "under expert parallelism": "在专家并行时",
    "for FP8 linear layers below 32 rows": "对少于 32 行的 FP8 线性层",
    **{f"decode, {count} at once": f"解码，并发 {count}" for count in (1, 16, 128)},
    "prefill, 32 x 1024": "预填充，32 x 1024",
    "one tile height": "只用一种分块高度",
    "two stages": "两级流水",
    "no inline PTX or dependent launch": "不用内联 PTX 和依赖启动",
    "no split of K": "不切分 K",
    "Triton back end": "改用 Triton 后端",
    "one step to a stage": "每级流水只含一步",
    "one group to a program": "每个程序一组",
    "one head to a program": "每个程序一个头",
    "as a dependent launch": "改为依赖启动",
    "integer encoder": "改用整数编码器",
}


def term(english: str) -> str:
    return say(english, _TERMS.get(english, english))


def say(english: str, chinese: str) -> str:
    return chinese if _chinese.get() else english


@contextlib.contextmanager
def of(page: Path) -> Iterator[None]:
    token = _chinese.set(page.name.endswith(".zh-CN.md"))

    try:
        yield
    finally:
        _chinese.reset(token)
