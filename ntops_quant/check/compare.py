"""Which calls are tried on a device, and how near to the reference their results must be."""

from collections.abc import Iterator
from typing import Any

import torch

from ntops_quant import reference
from ntops_quant.check import samples

_EXPERTS = tuple(name for name in reference.__all__ if name.endswith(("grouped_gemm", "moe")))
_PRODUCTS = ("fp8_block_gemm", "fp8_linear", "linear")
_FUSED = ("rms_norm_gated", "rms_norm_gated_fp8", "silu_mul_fp8", "mla_rope_cache")

# Their sums may be reordered or fused, or their exponential is approximate. The rest are exact.
_ROUNDED = (*_EXPERTS, *_PRODUCTS, *_FUSED, "int4_linear")


def variants(name: str, gpu: bool) -> list[dict[str, Any]]:
    """Return arguments of `samples.make`. On a GPU, they reach each path that has its own code."""
    if not gpu:
        return [{"rows": 3}]

    if name in _EXPERTS:
        sizes = [(2, 4), (300, 4), *[(7, 1), (7, 2), (300, 32)] * (name == "mxfp4_grouped_gemm")]

        return [{"rows": rows, "experts": experts, "n": 200} for rows, experts in sizes]

    if name in _PRODUCTS:
        counts = (1, 16, 300) if name == "fp8_block_gemm" else (3, 300)

        return [{"rows": m, "fmt": fmt, "n": 264} for fmt in ("e4m3", "e5m2") for m in counts]

    if name == "int4_linear":
        return [{"rows": rows, "n": 200} for rows in (1, 300)]

    both = "fmt" in samples.make(name).fixed or name == "fp8_dequant"

    # The casts take other tiles from 2^20 elements on.
    return [{"rows": 3, "fmt": "e5m2"} if both else {"rows": 3}, {"rows": 4100}]


def misses(call: samples.Call, device: torch.device) -> Iterator[str]:
    """Describe each wrong result. The reference runs on the CPU, whatever the device."""
    # The reference keeps all scales row-major.
    plain = call._replace(fixed={n: v for n, v in call.fixed.items() if n != "scale_layout"})
    wanted = plain.run(getattr(reference, call.name))
    held = []  # So that the second call gets other addresses.

    for attempt in ("first call", "replay")[: 1 if device.type == "cpu" else 2]:
        moved = call.on(device)
        held.append((moved, results := moved.run()))

        for place, (got, want) in enumerate(zip(results, wanted, strict=True)):
            if miss := _difference(got.cpu(), want, call.name):
                yield f"{attempt}, result {place}: {miss}"


def _difference(got: torch.Tensor, want: torch.Tensor, name: str) -> str | None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"got {got.dtype} {tuple(got.shape)} for {want.dtype} {tuple(want.shape)}"

    # An FP8 code may be one step off, and a 16-bit value a few.
    codes, got, want = want.itemsize == 1, got.double(), want.double()
    rms = float(want.square().mean().sqrt())
    share = 1 / 4 if name == "fp8_moe" else 1 / 50  # There, a code inside the layer may be off too.
    relative, absolute = (2**-3, 2**-9) if codes else (2**-6, rms * share)
    relative, absolute = (relative, absolute) if name in _ROUNDED else (0, 0)

    if not (wrong := ~torch.isclose(got, want, relative, absolute, equal_nan=True)).any():
        return None

    return (
        f"{int(wrong.sum())} of {wrong.numel()} values differ, first at"
        f" {wrong.nonzero()[0].tolist()}: {float(got[wrong][0]):g} for {float(want[wrong][0]):g}"
    )
