"""The tiles that `benchmarks.tune` found best on a device that has no rules of its own.

Each device and release of Triton has a JSON file. A winner serves its sizes for all row counts that
round up to the same power of two.
"""

import fcntl
import functools
import json
import os
import re
from pathlib import Path
from typing import Any, TypeVar

from ntops_quant import checks, migrations, runtime
from ntops_quant.runtime import Target, compat
from ntops_quant.tuning.sizes import ceil_pow2

_FORMAT = 1
_LEAST = {"block_k": 64}  # Packed weights come in chunks of 64 columns.
_Tiles = TypeVar("_Tiles")


def path(target: Target) -> Path:
    folder = os.environ.get("NTOPS_QUANT_TUNED", "").strip() or "~/.ntops_quant/tuned"
    name = re.sub(
        r"[^a-z0-9.]+", "-", f"{target.name} triton {compat.versions()['Triton']}".lower()
    )

    return Path(os.path.expanduser(folder), f"{name}.json")


def winner(kind: type[_Tiles], target: Target, rows: int, *sizes: object) -> _Tiles | None:
    fields = _read(path(target)).get(_key(kind, rows, sizes)) if target.name else None

    if fields is None:
        return None

    try:
        fields = migrations.tuned_tiles(fields)
        tiles = kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()})
        _check(tiles)
    except (TypeError, ValueError, AttributeError) as error:
        raise _unreadable(path(target), error) from error

    return tiles


def store(tiles: Any, target: Target, rows: int, *sizes: object) -> None:
    """Add a winner, under the arguments that its rule passes to `winner`."""
    file = path(target)
    file.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(file.parent, os.O_RDONLY)

    # Other tuners may be adding theirs.
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        winners = _read.__wrapped__(file) | {_key(type(tiles), rows, sizes): tiles._asdict()}
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps({"format": _FORMAT, "winners": winners}, indent=1), "utf-8")
        draft.replace(file)
    finally:
        os.close(folder)

    _read.cache_clear()
    runtime.forget_plans()


def _check(tiles: Any) -> None:
    """The kernels trust their tiles, and would give wrong results for others."""
    for name, value in tiles._asdict().items():
        default = tiles._field_defaults.get(name, 1)
        least, power = _LEAST.get(name, int(default != 0)), name.startswith(("block", "warps"))

        if isinstance(default, bool):
            if not isinstance(value, bool):
                checks.fail(name, "be true or false", repr(value))
        elif value is not None or default is not None:
            for size in value if name == "heights" and value else [value]:
                if type(size) is not int or size < least or (power and size & size - 1):
                    kind = "a power of two" if power else "an integer"
                    checks.fail(name, f"be {kind} from {least} on", repr(size))

    if list(heights := getattr(tiles, "heights", ())) != sorted(heights, reverse=True):
        checks.fail("heights", "start with the tallest", heights)


def _key(kind: type, rows: int, sizes: tuple[object, ...]) -> str:
    return " ".join(map(str, (kind.__name__, ceil_pow2(rows), *sizes)))


@functools.cache
def _read(file: Path) -> dict[str, Any]:
    if not os.path.exists(file):
        return {}

    try:
        content = json.loads(file.read_bytes())

        if content["format"] != _FORMAT:
            raise ValueError(f"its format must be {_FORMAT}; got {content['format']!r}")

        return dict(content["winners"])
    except (ValueError, KeyError, TypeError) as error:
        raise _unreadable(file, error) from error


def _unreadable(file: Path, error: Exception) -> ValueError:
    return ValueError(
        f"{file} is no file of tuned tiles ({error}). Delete it, and run `benchmarks.tune` again."
    )
