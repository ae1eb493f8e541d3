"""SmolLM2's perplexity and memory in each format: `python -m benchmarks.perplexity`.

Without a GPU the references compute the model, and the kernels repeat a sample of their calls.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import ntops_quant
from benchmarks import options, report, results
from benchmarks.harness import machine
from benchmarks.harness.case import as_tuple
from examples import smollm2
from ntops_quant import reference

_PRODUCTS = ("fp8_linear", "linear")
_CACHE_CASTS = ("fp8_quant_per_token", "fp8_dequant", "e5m6_encode", "e5m6_decode")

# A block has seven layers, so these steps meet each kind once, from the first block to the last.
_STEP, _SAMPLES, _ROWS = 34, 7, 16


def main() -> None:
    parser = options.Parser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument(
        "--weights", choices=smollm2.WEIGHTS, help="measure only the rows with these weights"
    )
    options.add_common(parser)
    chosen = options.checked(parser, parser.parse_args())
    results.load_or_exit(chosen.output)
    stamp = machine.stamp(chosen.commit)
    run = results.begin(machine.identify() | stamp | {"model": smollm2.MODEL})
    text, gpu = smollm2.read_text(), torch.cuda.is_available()
    formats = [(weights, "bf16") for weights in smollm2.WEIGHTS]
    formats += [("bf16", cache) for cache in smollm2.CACHES[1:]]

    for weights, cache in (pair for pair in formats if chosen.weights in (None, pair[0])):
        with contextlib.ExitStack() as stack:
            checks = {} if gpu else stack.enter_context(references())
            figures = smollm2.measure(smollm2.load(weights, "cuda" if gpu else "cpu"), cache, text)

        row = {"op": f"{weights}, {cache}", "tokens": text.numel(), "checks": checks} | figures
        run["rows"].append(row | {"by": "kernels" if gpu else "references"} | stamp)
        results.save(run, chosen.output, "perplexity")
        print(row, flush=True)

    report.write_folder(chosen.output)


@contextlib.contextmanager
def references() -> Iterator[dict[str, list[float]]]:
    """Put the references in the operators' place. Yield the kernels' errors on sampled calls."""
    errors: dict[str, list[float]] = {}
    names = (*_PRODUCTS, *_CACHE_CASTS)

    with mock.patch.multiple(ntops_quant, **{name: _stand_in(name, errors) for name in names}):
        yield errors


def _stand_in(name: str, errors: dict[str, list[float]]) -> Any:
    kernel, calls = getattr(ntops_quant, name), itertools.count()
    plain: Callable[..., Any] = getattr(reference, name)

    if name == "linear":
        unpack = functools.cache(_unpacked)

        def plain(x: torch.Tensor, weight: Any, **rest: Any) -> torch.Tensor:
            return reference.linear(x, unpack(weight), **rest)

    def call(x: torch.Tensor, *arguments: Any, **rest: Any) -> Any:
        if not x.numel():
            return kernel(x, *arguments, **rest)

        if next(calls) in range(0, _STEP * _SAMPLES, _STEP):
            some = x[..., :_ROWS, :] if name in _PRODUCTS else x
            error = _error(name, *(side(some, *arguments, **rest) for side in (kernel, plain)))
            errors.setdefault(name, []).append(float(f"{error:.2g}"))

        return plain(x, *arguments, **rest)

    return call


def _unpacked(weight: Any) -> Any:
    """Return a layer's weight as the references take it. MXFP4 stores its matrix as an expert."""
    kind = getattr(reference.weights, type(weight).__name__.removesuffix("Weight"))

    return kind(*(t[0] if len(weight.shape) > 2 else t for t in weight.state_dict().values()))


def _error(name: str, got: Any, want: Any) -> float:
    """A cast must give the same values, and a product must be within a rounding, in norm."""
    pairs = [(a.float(), b.float()) for a, b in zip(as_tuple(got), as_tuple(want), strict=True)]
    error = float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())

    if not error <= (2**-8 if name in _PRODUCTS else 0):
        raise RuntimeError(f"`{name}` differs from its reference by {error:.2g} in norm.")

    return error


if __name__ == "__main__":
    main()
