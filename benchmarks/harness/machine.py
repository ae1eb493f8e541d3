"""The GPU under test: its name, its software, and the most it can move and multiply."""

import datetime
import importlib.metadata
import platform
from typing import Any

import torch

from benchmarks import options
from benchmarks.harness import timing


def stamp(commit: str | None) -> dict[str, str]:
    return {"commit": commit or options.commit(), "date": datetime.date.today().isoformat()}


def describe() -> dict[str, Any]:
    return identify() | {"ceilings": _ceilings()}


def identify() -> dict[str, Any]:
    versions = {name: _version(name) for name in ("torch", "triton", "ninetoothed", "vllm")}

    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "versions": versions | {"cuda": torch.version.cuda, "python": platform.python_version()},
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _ceilings() -> dict[str, float]:
    def seconds(call: timing.Call) -> float:
        return timing.device_us({"": timing.Graph([call])})[""].median * 1e-6

    # A copy inside a graph falls well short of what a read reaches.
    data = torch.rand(2**28, device="cuda")
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    flops = 2 * 8192**3
    ceilings = {
        "bytes_per_second": data.nbytes / seconds(data.amax),
        "bf16_flops_per_second": flops / seconds(lambda: a @ b.T),
    }

    if torch.cuda.get_device_capability() >= (8, 9):
        a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), data.new_ones(())
        product = seconds(lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=torch.bfloat16))
        ceilings["fp8_flops_per_second"] = flops / product

    return ceilings
