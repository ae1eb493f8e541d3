"""The keys of a `quantization_config`. Each is read, known to be harmless, or refused by name."""

import re
from collections.abc import Mapping
from typing import Any

from ntops_quant import checks

# Which layers are quantized, since the tensors show that; who wrote the file; the KV cache.
_HARMLESS = (
    r"modules_to_not_convert|ignored?(_layers|_modules)?|exclude_modules|lm_head|dequantize"
    r"|version|producer|provider|meta|_.*|kv_cache_\w+"
)


class Foreign(Exception):
    """The configuration is sound, but its checkpoint needs another library."""


class Settings:
    """Reading a key uses it up, and `finish` refuses those that are left."""

    def __init__(self, given: Any, name: str = "quantization_config") -> None:
        if not isinstance(given, Mapping):
            checks.fail(name, "be a JSON object", repr(given))

        self._unread = {key.strip(): value for key, value in given.items()}

    def get(self, *keys: str) -> Any:
        """Return the first value that is there under these spellings of a key."""
        values = [self._unread.pop(key, None) for key in keys]

        return next((value for value in values if value not in (None, "")), None)

    def word(self, *keys: str) -> str:
        return _word(self.get(*keys))

    def flag(self, key: str, default: bool = False) -> bool:
        word = self.word(key) or _word(default)
        checks.choice(key, word, ("true", "false", "1", "0"))

        return word in ("true", "1")

    def size(self, *keys: str) -> int | None:
        return _size(keys[0], word) if (word := self.word(*keys)) else None

    def number(self, key: str) -> float | None:
        """Return a positive number, or None for one that is absent or infinite."""
        if (word := self.word(key)) in ("", "inf"):
            return None

        if not re.fullmatch(r"[\d.]*[1-9][\d.]*(e[+-]?\d+)?", word):
            checks.fail(key, "be a positive number", repr(word))

        return float(word)

    def choice(self, key: str, *words: str) -> str:
        """Return one of these words, or "" if the key is absent."""
        checks.choice(key, word := self.word(key), ("", *words))

        return word

    def block(self, key: str) -> tuple[int, int] | None:
        if not (sizes := self.get(key)):
            return None

        if not isinstance(sizes, list | tuple) or len(sizes) != 2:
            checks.fail(key, "be two sizes, as [128, 128]", repr(sizes))

        return _size(key, _word(sizes[0])), _size(key, _word(sizes[1]))

    def finish(self, harmless: str = "") -> None:
        """Refuse the keys that are set and unread, unless they match the pattern `harmless`."""
        for key, value in self._unread.items():
            if value and not re.fullmatch(f"{_HARMLESS}|{harmless}", key):
                raise ValueError(
                    f"`{key}` must not be set in `quantization_config`, since it may change the"
                    f" arithmetic and is not implemented; got {value!r}. If you know that it does"
                    " not, delete it."
                )


def _word(value: Any) -> str:
    return "" if value is None else str(getattr(value, "value", value)).strip().lower()


def _size(key: str, word: str) -> int:
    if not re.fullmatch(r"(-1|[1-9]\d*)(\.0)?", word):
        checks.fail(key, "hold positive whole numbers, or -1", repr(word))

    return int(float(word))
