"""Logs what was converted and what was left. Whatever the caller may not expect is a warning."""

import collections
import logging
import re
from collections.abc import Iterable

_LOGGER = logging.getLogger("ntops_quant")

ASKED = "`dequantize` is set"


def converted(names: list[str], serving: bool) -> None:
    if names:
        _LOGGER.info("ntops_quant serves %d modules: %s", len(names), _brief(names))
    elif not serving:
        _LOGGER.warning("ntops_quant converted nothing: the model runs as it did.")


def left(reasons: dict[str, str], expected: bool) -> None:
    for reason, names in _grouped(reasons).items():
        level = logging.INFO if expected else logging.WARNING
        _LOGGER.log(level, "ntops_quant leaves %s: %s.", _brief(names), reason)


def decoded(reasons: dict[str, str]) -> None:
    for reason, names in _grouped(reasons).items():
        level = logging.INFO if reason == ASKED else logging.WARNING
        _LOGGER.log(level, "ntops_quant dequantizes %s: %s.", _brief(names), reason)


def looped(reasons: dict[str, str]) -> None:
    for reason, names in _grouped(reasons).items():
        _LOGGER.warning("ntops_quant runs %s one at a time, slowly: %s.", _brief(names), reason)


def unmatched(patterns: list[str]) -> None:
    if patterns:
        _LOGGER.warning("`skip` matches no module with %s.", ", ".join(map(repr, patterns)))


def saved(warning: str | None) -> None:
    if warning:
        _LOGGER.warning(warning)


def _grouped(reasons: dict[str, str]) -> dict[str, list[str]]:
    groups = collections.defaultdict(list)

    for name, reason in reasons.items():
        groups[reason].append(name)

    return groups


def _brief(names: Iterable[str]) -> str:
    """Give names that differ only in their indices as one, with a count."""
    groups = _grouped({name: re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names})

    return ", ".join(
        some[0] if len(some) == 1 else f"{pattern} ({len(some)})"
        for pattern, some in groups.items()
    )
