"""The language of the tables that go into a written page."""

import contextlib
import contextvars
from collections.abc import Iterator
from pathlib import Path

_chinese = contextvars.ContextVar("chinese", default=False)


def say(english: str, chinese: str) -> str:
    return chinese if _chinese.get() else english


@contextlib.contextmanager
def of(page: Path) -> Iterator[None]:
    token = _chinese.set(page.name.endswith(".zh-CN.md"))

    try:
        yield
    finally:
        _chinese.reset(token)
