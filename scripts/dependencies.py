"""Decides what pip may install, for `setup.py` and `bootstrap.py`. It needs the standard library.

A vendor's Torch and Triton must stay. pip replaces a package whose version it dislikes, and cannot
see a Triton under another distribution's name, such as `flagtree`. So neither is named to pip once
it is there.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import re

LEAST = {"torch": (2, 5), "triton": (3, 0)}

# The runtime layer builds on private names of this exact release, which asks for `triton>=3.0.0`.
NINETOOTHED = "0.26.0"


def version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def has(module: str) -> bool:
    # A folder that an uninstalled package left behind has no origin.
    return bool((spec := importlib.util.find_spec(module)) and spec.origin)


def frameworks() -> list[str]:
    """Return what is absent of Torch and Triton. Exit if one is there and too old."""
    absent = []

    for name, least in LEAST.items():
        wanted = ".".join(map(str, least))

        if not has(name):
            absent.append(f"{name}>={wanted}")
        elif (found := version(name)) and tuple(map(int, re.findall(r"\d+", found)[:2])) < least:
            raise SystemExit(
                f"{name} {wanted} or newer is needed; this Python has {found}, which stays as it"
                " is. Use a Python without Torch to get a new one."
            )

    return absent


def numpy() -> str:
    """A Torch that was built with NumPy 1 cannot use NumPy 2."""
    return "numpy>=1.26.4" + ",<2" * (version("numpy") or "").startswith("1.")


def for_pip() -> list[str]:
    """Return the package's requirements in this Python."""
    # Torch names the Triton that it was built with, and pip would put that over the present one.
    if has("triton") and not has("torch"):
        raise SystemExit(
            "This Python has Triton and no Torch, and installing Torch could replace that Triton."
            " Install Torch first, and then run this command again."
        )

    requirements = [*frameworks(), numpy(), "sympy>=1.13"]

    # NineToothed's own requirement is harmless if there is no Triton, or pip sees one that fits.
    found = version("triton")

    if not has("triton") or (found and not re.match(r"3\.0(\.0)?\.?(a|b|rc|dev)", found)):
        return [*requirements, f"ninetoothed=={NINETOOTHED}"]

    if version("ninetoothed") != NINETOOTHED:
        raise SystemExit(
            "Installing NineToothed would make pip replace this Python's Triton. Run"
            f" `pip install --no-deps ninetoothed=={NINETOOTHED}`, and then this command again."
        )

    return requirements


if __name__ == "__main__":
    print(json.dumps(for_pip()))
