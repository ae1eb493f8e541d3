"""The GPU under test: its name, its software, and the most it can move and multiply."""

import contextlib
import datetime
import importlib.metadata
import platform
from typing import Any

import torch
import triton

from benchmarks import options
from benchmarks.harness import timing
from ntops_quant import runtime

_PACKAGES = {
    "ninetoothed": "ninetoothed",
    "vllm": "vllm",
    "humming": "humming_kernels",
    "flashinfer": "flashinfer_python",
}
_SIDE = 8192


def stamp(commit: str | None) -> dict[str, str]:
    return {"commit": commit or options.commit(), "date": datetime.date.today().isoformat()}


def identify() -> dict[str, Any]:
    # A vendor's Triton may come under another distribution's name.
    versions = {"torch": _version("torch"), "triton": triton.__version__}
    versions |= {name: _version(package) for name, package in _PACKAGES.items()}
    versions |= {"cuda": torch.version.cuda, "hip": torch.version.hip}

    # Triton names its assembler from 3.4 on. A newer one makes faster GEMMs.
    with contextlib.suppress(AttributeError, RuntimeError):
        versions["ptxas"] = torch.version.cuda and triton.knobs.nvidia.ptxas.version

    if torch.cuda.is_available() and runtime.target_of(torch.device(timing.DEVICE.type, 0)).tma:
        from ntops_quant.runtime.compiler.hopper import assembler

        versions["hopper_ptxas"] = assembler.ptxas().version

    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "versions": versions | {"python": platform.python_version()},
    }


def is_hopper() -> bool:
    """Say whether this is the GPU that the tile rules were measured on, portable ones included."""
    return "NVIDIA" in torch.cuda.get_device_name() and torch.cuda.get_device_capability() == (9, 0)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _read() -> float:
    # A copy inside a graph falls well short of what a read reaches.
    data = torch.rand(2**28, device=timing.DEVICE)

    return data.nbytes / _seconds(data.amax, sustained=False)


def _bf16_product() -> float:
    a, b = _matrices(torch.bfloat16)

    return 2 * _SIDE**3 / _seconds(lambda: a @ b.T)


def _fp8_product() -> float:
    (a, b), one = _matrices(torch.float8_e4m3fn), torch.ones((), device=timing.DEVICE)
    seconds = _seconds(lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16))

    return 2 * _SIDE**3 / seconds


def _matrices(dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(2, _SIDE, _SIDE, dtype=torch.bfloat16, device=timing.DEVICE).to(dtype)


def _seconds(call: timing.Call, sustained: bool = True) -> float:
    return timing.device_us({"": timing.Graph([call])}, sustained)[""].median * 1e-6


CEILINGS = {
    "bytes_per_second": _read,
    "bf16_flops_per_second": _bf16_product,
    "fp8_flops_per_second": _fp8_product,
}
