"""Makes the toolchain's files on disk safe: a damaged one is rebuilt, and none needs a home."""

import contextlib
import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from triton.runtime import cache

from ntops_quant.runtime import compat

# Generating, compiling, interpreting and recording each patch the toolchain while they run. A fork
# waits for them, or the child would keep the patches and a lock that no thread releases.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_STOCK_CACHE = cache.FileCacheManager


def import_ninetoothed() -> None:
    """NineToothed makes `~/.ninetoothed` when it is imported. Nothing here is stored in it."""
    try:
        importlib.import_module("ninetoothed")
    except (OSError, RuntimeError):
        for name in [name for name in sys.modules if name.startswith("ninetoothed.")]:
            del sys.modules[name]

        with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, HOME=home):
            importlib.import_module("ninetoothed")


@contextlib.contextmanager
def checked_cache() -> Iterator[None]:
    """Have Triton check its cached files, unless the user gave it another kind of cache."""
    name = compat.default_cache_name()

    with LOCK, contextlib.ExitStack() as patches:
        if getattr(cache, name) is _STOCK_CACHE and not os.environ.get("TRITON_CACHE_MANAGER"):
            patches.enter_context(mock.patch.object(cache, name, _CheckedCache))

        yield


class _CheckedCache(cache.FileCacheManager):
    """Each file's size is stored beside it, and a file of another size counts as missing."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        with _naming_the_remedy():
            super().__init__(*arguments, **options)

    def has_file(self, filename: str) -> bool:
        path = Path(self._make_path(filename))
        record = path.with_name(f"{filename}.size")

        return path.exists() and (
            not record.exists() or record.read_bytes() == b"%d" % path.stat().st_size
        )

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename)

        return group if group and all(map(self.has_file, group)) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        with _naming_the_remedy():
            path = super().put(data, filename, binary)
            super().put(b"%d" % os.path.getsize(path), f"{filename}.size")

        return path


@contextlib.contextmanager
def _naming_the_remedy() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Triton cannot store a compiled kernel ({error})."
            " Set TRITON_CACHE_DIR to a folder that can be written."
        ) from error
