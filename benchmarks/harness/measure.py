"""Checks and times one case, for us and for each rival."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.harness import timing
from benchmarks.harness.ablations import ABLATIONS
from benchmarks.harness.case import Case, Inputs, Run, Tensors

_L2_FILLS = 4  # The input sets together are this many times the L2 cache...
_MOST_SETS = 128  # ...unless it takes more than this many.

# Rivals round in their own ways, so they are held only to this relative error in norm.
_RIVAL_ERROR = 0.04


class WrongResultError(Exception):
    pass


def check(case: Case, device: torch.device) -> tuple[float, Tensors]:
    """Hold our result to the reference. Return its error in norm, and the reference's result."""
    expected = case.expected(_inputs(case, 0, device))

    return _hold(case, expected, device), expected


def _hold(case: Case, expected: Tensors, device: torch.device) -> float:
    result = _result(case.ours, case, device)

    for got, want in zip(result, expected, strict=True):
        got, want = got.float(), want.float()
        bound = case.rtol * want.abs() + case.atol * want.square().mean().sqrt()

        if wrong := int((~((got - want).abs() <= bound)).sum()):
            raise WrongResultError(f"{wrong} of {want.numel()} values differ from the reference")

    return _error(result, expected)


def measure(case: Case) -> dict[str, Any]:
    """Return the case's row of the results. A rival that fails is listed under "missing"."""
    device = torch.device("cuda")
    error, expected = check(case, device)
    sets = input_sets(case)
    traffic = sum(map(case.traffic, sets))

    def time_eagerly_and_capture(name: str, prepare: Callable[[Inputs], Run]) -> None:
        calls = [prepare(inputs).call for inputs in sets]
        graphs[name] = timing.Graph(calls)
        eager[name] = timing.eager_us(calls[0])

    graphs: dict[str, timing.Graph] = {}
    eager: dict[str, float] = {}
    errors, missing = {"ours": error}, {}
    time_eagerly_and_capture("ours", case.ours)
    small = torch.zeros(16, device=device)
    add_us = timing.eager_us(lambda: small.add_(1))

    for name, rival in case.rivals().items():
        try:
            if importlib.util.find_spec("vllm") is None:
                raise ModuleNotFoundError("vLLM is not installed")

            errors[name] = _error(_result(rival.prepare, case, device), expected)

            if not errors[name] <= _RIVAL_ERROR:
                raise WrongResultError(f"its relative error is {errors.pop(name):.2g}")

            time_eagerly_and_capture(name, rival.prepare)
        except Exception as failure:
            missing[name] = f"{type(failure).__name__}: {failure}".splitlines()[0][:200]

    times = timing.device_us(graphs)

    # These come afterwards, so that the rivals are timed under the same load with or without them.
    ablated = _ablated(case, sets, graphs["ours"], expected) if case.headline else {}

    return {
        "op": case.op,
        "case": case.name,
        "axes": case.axes,
        "us": round(times["ours"].median, 3),
        "rivals": {name: round(t.median, 3) for name, t in times.items() if name != "ours"},
        "missing": missing,
        "calls": {name: rival.calls for name, rival in case.rivals().items()},
        "spread_us": {name: [round(t.low, 3), round(t.high, 3)] for name, t in times.items()},
        "eager_us": {name: round(us, 1) for name, us in eager.items()},
        "eager_add_us": round(add_us, 2),
        "error": {name: float(f"{value:.4g}") for name, value in errors.items()},
        "bytes": traffic // len(sets),
        "flops": case.flops,
        "arithmetic": case.arithmetic,
        "cold": traffic >= 2 * _l2_bytes(),
    } | ({"ablations": ablated} if ablated else {})


def _ablated(
    case: Case, sets: list[Inputs], ours: timing.Graph, expected: Tensors
) -> dict[str, float]:
    """Return each ablation's time over that of the whole design, each timed with it alone.

    At the power limit, a slow kernel would leave the next one in a round a faster clock.
    """
    ratios = {}

    for name, ablation in ABLATIONS.get(case.op, {}).items():
        with ablation():
            _hold(case, expected, torch.device("cuda"))
            graph = timing.Graph([case.ours(inputs).call for inputs in sets])

        times = timing.device_us({name: graph, "ours": ours})
        ratios[name] = round(times[name].median / times["ours"].median, 3)

    return ratios


def input_sets(case: Case) -> list[Inputs]:
    device = torch.device("cuda")
    first = _inputs(case, 0, device)
    count = min(max(2, -(-_L2_FILLS * _l2_bytes() // case.traffic(first))), _MOST_SETS)

    return [first] + [_inputs(case, index, device) for index in range(1, count)]


def _l2_bytes() -> int:
    return torch.cuda.get_device_properties("cuda").L2_cache_size


def _inputs(case: Case, index: int, device: torch.device) -> Inputs:
    torch.manual_seed(index)

    return case.inputs(index, device)


def _result(prepare: Callable[[Inputs], Run], case: Case, device: torch.device) -> Tensors:
    # The inputs are made anew, since some calls overwrite theirs.
    run = prepare(_inputs(case, 0, device))

    return run.read(run.call())


def _error(result: Tensors, expected: Tensors) -> float:
    errors = [
        (got.float() - want.float()).norm() / want.float().norm()
        for got, want in zip(result, expected, strict=True)
    ]

    return float(torch.stack(errors).max())
