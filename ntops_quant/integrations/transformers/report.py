"""Logs what was converted and what was left. Whatever the caller may not expect is a warning."""

import collections
import logging
import re
from collections.abc import Iterable

LOGGER = logging.getLogger("ntops_quant")

ASKED = "`dequantize` is set"


def converted(names: list[str], serving: bool) -> None:
    if names:
        LOGGER.info("ntops_quant serves %d modules: %s", len(names), _brief(names))
    elif not serving:
        LOGGER.warning("ntops_quant converted nothing: the model runs as it did.")


def layers(what: str, reasons: dict[str, str], expected: bool = False) -> None:
    """Say `what` is done to some layers, which has a place for their names, and for each reason."""
    for reason, names in _grouped(reasons).items():
        level = logging.INFO if expected or reason == ASKED else logging.WARNING
        LOGGER.log(level, "ntops_quant %s: %s.", what.format(_brief(names)), reason)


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
