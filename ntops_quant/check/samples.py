"""One small call of each operator. The tests that hold for every operator use these too."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import ntops_quant
from ntops_quant.checks import FP8_DTYPES
from ntops_quant.reference.weights import Fp8, Int4, Mxfp4, Nvfp4

WIDTH = 256
WRITTEN = ("q_pe", "k_pe", "kv_cache")

_Arguments = tuple[dict[str, Any], dict[str, Any]]
_PACKERS: dict[type, Callable[..., Any]] = {
    Fp8: lambda codes, scales, block: ntops_quant.pack_fp8_weight(codes, scales, block=block),
    Mxfp4: ntops_quant.pack_mxfp4_weight,
    Nvfp4: ntops_quant.pack_nvfp4_weight,
    Int4: functools.partial(ntops_quant.pack_int4_weight, layout="compressed-tensors"),
}


class Call(NamedTuple):
    name: str
    by_row: dict[str, Any]  # The tensors that have a row for each token.
    fixed: dict[str, Any]

    @property
    def arguments(self) -> dict[str, Any]:
        return self.by_row | self.fixed

    def run(self, function: Any = None, **changes: Any) -> tuple[torch.Tensor, ...]:
        """Return the results as a tuple; for RoPE, what it wrote, in copies."""
        arguments = self.arguments | changes
        function = function or getattr(ntops_quant, self.name)
        written = {name: arguments[name].clone() for name in WRITTEN if name in arguments}
        result = function(**arguments | written)

        if result is None:
            return tuple(written.values())

        return result if isinstance(result, tuple) else (result,)

    def on(self, device: torch.device) -> "Call":
        """Copy the tensors to `device`, and pack the weights there."""

        def moved(value: Any) -> Any:
            if type(value) in _PACKERS:
                return _PACKERS[type(value)](*map(moved, value))

            return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value

        by_row, fixed = (
            {n: moved(v) for n, v in part.items()} for part in (self.by_row, self.fixed)
        )

        return Call(self.name, by_row, fixed)


def make(name: str, rows: int = 3, *, experts: int = 2, fmt: str = "e4m3", n: int = 24) -> Call:
    """Return a call on the CPU, as the reference takes it. A matrix product is `n` wide."""
    x, gain = _randn(rows, WIDTH), _randn(WIDTH)
    codes, b = (_randn(count, WIDTH, dtype=FP8_DTYPES[fmt]) for count in (rows, n))
    b_scales = _scales(-(-n // 128), 2)
    norm = {"x": x, "z": _randn(rows, WIDTH), "residual": _randn(rows, WIDTH)}, {"weight": gain}

    def grouped(weight: Any) -> _Arguments:
        return {"x": x}, {
            "weight": weight,
            "offs": _ends(rows, experts),
            "bias": _randn(experts, n),
        }

    def moe(gate_up: Any, down: Any, **options: Any) -> _Arguments:
        weights = {"gate_up": gate_up(experts, 64, 64), "down": down(experts, 64, 32)}

        return _routed(rows, 64, experts), weights | options

    calls: dict[str, Callable[[], _Arguments]] = {
        "linear": lambda: (
            {"x": x},
            {"weight": Fp8(b, b_scales), "bias": _randn(n), "input_quant": "fp8_per_group"},
        ),
        "grouped_gemm": lambda: grouped(_nvfp4(experts, n, WIDTH)),
        "moe": lambda: moe(_mxfp4, _int4),
        "mxfp4_grouped_gemm": lambda: grouped(_mxfp4(experts, n, WIDTH)),
        "mxfp4_moe": lambda: moe(_mxfp4, _mxfp4, down_bias=_randn(experts, 64)),
        "int4_linear": lambda: (
            {"x": x},
            {"weight": _int4(n, WIDTH, zeros=True), "bias": _randn(n)},
        ),
        "int4_grouped_gemm": lambda: grouped(_int4(experts, n, WIDTH)),
        "int4_moe": lambda: moe(_int4, functools.partial(_int4, zeros=True)),
        "fp8_grouped_gemm": lambda: (
            {"a": codes, "scale_a": _scales(rows, 2)},
            {
                "b": _randn(experts, n, WIDTH, dtype=b.dtype),
                "scale_b": _scales(experts, *b_scales.shape),
                "offs": _ends(rows, experts),
                "bias": _randn(experts, n),
            },
        ),
        "fp8_moe": lambda: (
            _routed(rows, 128, experts),
            {
                "gate_up": _randn(experts, 256, 128, dtype=b.dtype),
                "down": _randn(experts, 128, 128, dtype=b.dtype),
                "gate_up_scale": _scales(experts, 2, 1) / 16,
                "down_scale": _scales(experts, 1, 1),
            },
        ),
        "fp8_block_gemm": lambda: (
            {"a": codes, "scale_a": _scales(rows, 2)},
            {"b": b, "scale_b": b_scales, "bias": _randn(n)},
        ),
        "fp8_linear": lambda: ({"x": x}, {"weight": b, "weight_scale": b_scales}),
        "rms_norm_gated": lambda: norm,
        "rms_norm_gated_fp8": lambda: (norm[0], norm[1] | {"scale_layout": "column"}),
        "mla_rope_cache": lambda: (
            {
                "positions": torch.randint(9, (rows,)),
                "q_pe": _randn(rows, 2, 16),
                "k_pe": _randn(rows, 16),
                "kv_c": _randn(rows, 32),
                "slot_mapping": torch.arange(rows),
            },
            {"cos_sin_cache": _randn(9, 16), "kv_cache": _randn(2, 16, 48)},
        ),
        "fp8_quant_per_tensor": lambda: ({"x": x}, {"scale": _scales(1), "fmt": fmt}),
        "fp8_quant_per_token": lambda: ({"x": x}, {"scale_ub": _scales(1), "fmt": fmt}),
        "fp8_quant_per_group": lambda: ({"x": x}, {"scale_layout": "tma", "fmt": fmt}),
        "fp8_quant_per_block": lambda: ({"x": x}, {"block": (1, 128), "fmt": fmt}),
        "silu_mul_fp8": lambda: ({"x": x}, {}),
        "fp8_dequant": lambda: ({"q": codes, "scale": _scales(rows, 2)}, {"block": (1, 128)}),
        "e5m6_encode": lambda: ({"x": x}, {}),
        "e5m6_decode": lambda: (
            {"packed": _bytes(rows, 48, high=64), "scale": _scales(rows, 1)},
            {},
        ),
        "mxfp4_quant": lambda: ({"x": x}, {}),
        "mxfp4_dequant": lambda: (
            {"packed": _bytes(rows, 32), "scales": _bytes(rows, 2, low=120, high=130)},
            {},
        ),
        "nvfp4_quant": lambda: ({"x": x}, {"global_scale": _scales() / 1024}),
        "nvfp4_dequant": lambda: (
            dict(zip(("packed", "scales"), _nvfp4(rows, 64), strict=False)),
            {"global_scale": _scales()},
        ),
        "int4_quant": lambda: ({"x": x, "scale": _scales(rows, 2)}, {}),
        "int4_dequant": lambda: (
            {"packed": _bytes(rows, 128), "scale": _scales(rows, 2)},
            {"cols": WIDTH, "out_dtype": torch.float32},
        ),
        "fake_quant": lambda: (
            {"x": x},
            {"scale": _scales(1) / 4, "zero_point": torch.randint(2, (1,))},
        ),
        "fake_quant_fp8": lambda: ({"x": x}, {"scale": _scales(1) / 256, "fmt": fmt}),
    }

    return Call(name, *calls[name]())


def _randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape).to(dtype)


def _bytes(*shape: int, low: int = 0, high: int = 256) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8)


def _scales(*shape: int) -> torch.Tensor:
    return torch.rand(shape) + 0.5


def _mxfp4(experts: int, n: int, k: int) -> Mxfp4:
    scales = _bytes(experts, n, k // 32, low=118, high=126)
    scales[0, 0, 0], scales[0, 0, -1] = 118, 125  # Samples of one spread share their plans.

    return Mxfp4(_bytes(experts, n, k // 32, 16), scales)


def _nvfp4(*shape: int) -> Nvfp4:
    *rows, k = shape
    scales = _bytes(*rows, k // 16, high=0x7F).view(torch.float8_e4m3fn)

    return Nvfp4(_bytes(*rows, k // 2), scales, _scales(*rows[:-1]) / 2688)


def _int4(*shape: int, zeros: bool = False) -> Int4:
    *experts, n, k = shape
    points = _bytes(*experts, -(-n // 8), k // 8).view(torch.int32) if zeros else None
    scales = (_scales(*experts, n, k // 32) / 32).bfloat16()

    return Int4(_bytes(*experts, n, k // 2).view(torch.int32), scales, points)


def _routed(rows: int, hidden: int, experts: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(experts, (rows, 2))

    return {"x": _randn(rows, hidden), "topk_ids": ids, "topk_weights": _scales(rows, 2)}


def _ends(rows: int, experts: int) -> torch.Tensor:
    """Give the first expert one row, the next ones ever more, and the last one all the rest."""
    return torch.tensor([*(1 + rows * e * e // experts**2 for e in range(experts - 1)), 2**30])
