"""Says why a kernel takes a slower way than the device could offer."""

import contextlib
import logging
from collections.abc import Iterator

reported: list[str] = []


class DeclinedError(Exception):
    """A back end cannot take a pair or its tensors. The message says what it needs."""


def require(condition: object, need: str) -> None:
    if not condition:
        raise DeclinedError(need)


def report_fallback(reason: str) -> None:
    """Log a warning, once for each `reason`. `python -m ntops_quant.check` prints them too."""
    if reason not in reported:
        reported.append(reason)
        logging.getLogger(__name__).warning(reason)


@contextlib.contextmanager
def reporting(kernel: str) -> Iterator[None]:
    """End the block if the Hopper back end declines, and say why."""
    try:
        yield
    except DeclinedError as need:
        report_fallback(f"`{kernel}` runs on the slower Triton back end: Hopper's needs {need}.")
