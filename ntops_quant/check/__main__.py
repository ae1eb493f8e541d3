"""Compares each operator with its reference on the present device. Exits 1 on a miss."""

import argparse
import importlib.metadata
import logging
import sys
import time
from collections.abc import Iterator, Sequence

import torch

from ntops_quant import reference
from ntops_quant.check import compare, samples
from ntops_quant.runtime import compat, fallbacks, mode


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m ntops_quant.check", description=__doc__)
    parser.add_argument("operators", nargs="*", help="check only these (default: all)")
    names = parser.parse_args(words).operators or reference.__all__

    if unknown := [name for name in names if name not in reference.__all__]:
        parser.error(f"no operator {unknown[0]!r}; choose from {', '.join(reference.__all__)}")

    try:
        portable = ", portable path" * mode.portable()
    except ValueError as error:
        parser.error(str(error))

    gpu = torch.cuda.is_available()
    versions = compat.versions() | {"NineToothed": importlib.metadata.version("ninetoothed")}
    print(", ".join(map(" ".join, versions.items())))
    print(f"{torch.cuda.get_device_name() if gpu else 'CPU (no GPU found), interpreted'}{portable}")
    logging.getLogger(fallbacks.__name__).addHandler(logging.NullHandler())  # They come last.
    failed = 0

    for name in names:
        print(f"{name:24}", end="", flush=True)  # A crash or a hang then names its operator.
        start = time.perf_counter()
        misses = list(_misses(name, torch.device("cuda" if gpu else "cpu")))
        verdict = f"{'FAIL' if misses else 'ok':4} {time.perf_counter() - start:5.1f} s"
        print(verdict, *misses, sep="\n    ", flush=True)
        failed += bool(misses)

    for reason in fallbacks.reported:
        print(reason)

    print(f"{len(names) - failed} of {len(names)} operators match their references.")

    return int(failed > 0)


def _misses(name: str, device: torch.device) -> Iterator[str]:
    for variant in compare.variants(name, device.type == "cuda"):
        label = ", ".join(f"{key}={value}" for key, value in variant.items())
        torch.default_generator.manual_seed(0)

        try:
            for miss in compare.misses(samples.make(name, **variant), device):
                yield f"{label}: {miss}"
        except Exception as error:  # An untried compiler may raise anything.
            cause = error.__cause__ or error
            yield f"{label}: {type(error).__name__}: {' '.join(str(cause).split())[-300:]}"


if __name__ == "__main__":
    sys.exit(main())
