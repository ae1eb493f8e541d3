"""One small call of every operator, for the tests that hold for all of them."""

from typing import NamedTuple

import torch

import ntops_quant
from ntops_quant import reference
from tests.support import DEVICE, E4M3, F32, assert_same_bits, checkpoint, randn, random_bytes

WIDTH = 256


class Call(NamedTuple):
    name: str
    by_row: dict  # The tensors that have a row for each token.
    fixed: dict

    @property
    def arguments(self):
        return self.by_row | self.fixed

    def run(self, function=None, **changes):
        """Return the results as a tuple; for RoPE, what it wrote, in copies."""
        arguments = self.arguments | changes
        function = function or getattr(ntops_quant, self.name)

        if self.name == "mla_rope_cache":
            written = {name: arguments[name].clone() for name in ("q_pe", "k_pe", "kv_cache")}
            function(**arguments | written)

            return tuple(written.values())

        result = function(**arguments)

        return result if isinstance(result, tuple) else (result,)

    def first(self, rows):
        return self._replace(by_row={name: value[:rows] for name, value in self.by_row.items()})

    def mapped(self, change):
        """Apply `change` to each tensor."""

        def each(arguments):
            return {
                n: change(v) if isinstance(v, torch.Tensor) else v for n, v in arguments.items()
            }

        return Call(self.name, each(self.by_row), each(self.fixed))

    def on_meta(self):
        call = self.mapped(lambda tensor: tensor.to("meta"))
        packed = {n: v.to("meta") for n, v in call.fixed.items() if isinstance(v, torch.nn.Module)}

        return call._replace(fixed=call.fixed | packed)


def assert_same_results(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert_same_bits(ours, theirs)


def scales(*shape):
    return torch.rand(shape, device=DEVICE) + 0.5


def indices(high, *shape):
    return torch.randint(high, shape, device=DEVICE)


def weight(n, k):
    return ntops_quant.pack_mxfp4_weight(*checkpoint(2, n, k))


def make(name, rows=3):
    x, codes = randn(rows, WIDTH), randn(rows, WIDTH, dtype=E4M3)
    gain, b = randn(WIDTH), randn(24, WIDTH, dtype=E4M3)
    norm = {"x": x, "z": randn(rows, WIDTH), "residual": randn(rows, WIDTH)}, {"weight": gain}
    calls = {
        "mxfp4_grouped_gemm": lambda: (
            {"x": x},
            {
                "weight": weight(24, WIDTH),
                "offs": torch.tensor([1, 2**30], device=DEVICE),
                "bias": randn(2, 24),
            },
        ),
        "mxfp4_moe": lambda: (
            {
                "x": randn(rows, 64),
                "topk_ids": indices(2, rows, 2),
                "topk_weights": scales(rows, 2),
            },
            {"gate_up": weight(64, 64), "down": weight(64, 32), "down_bias": randn(2, 64)},
        ),
        "fp8_block_gemm": lambda: (
            {"a": codes, "scale_a": scales(rows, 2)},
            {"b": b, "scale_b": scales(1, 2), "bias": randn(24)},
        ),
        "fp8_linear": lambda: ({"x": x}, {"weight": b, "weight_scale": scales(1, 2)}),
        "rms_norm_gated": lambda: norm,
        "rms_norm_gated_fp8": lambda: (norm[0], norm[1] | {"scale_layout": "column"}),
        "mla_rope_cache": lambda: (
            {
                "positions": indices(9, rows),
                "q_pe": randn(rows, 2, 16),
                "k_pe": randn(rows, 16),
                "kv_c": randn(rows, 32),
                "slot_mapping": torch.arange(rows, device=DEVICE),
            },
            {"cos_sin_cache": randn(9, 16), "kv_cache": randn(2, 16, 48)},
        ),
        "fp8_quant_per_tensor": lambda: ({"x": x}, {"scale": scales(1)}),
        "fp8_quant_per_token": lambda: ({"x": x}, {"scale_ub": scales(1)}),
        "fp8_quant_per_group": lambda: ({"x": x}, {"scale_layout": "tma"}),
        "fp8_quant_per_block": lambda: ({"x": x}, {"block": (1, 128)}),
        "silu_mul_fp8": lambda: ({"x": x}, {}),
        "fp8_dequant": lambda: ({"q": codes, "scale": scales(rows, 2)}, {"block": (1, 128)}),
        "e5m6_encode": lambda: ({"x": x}, {}),
        "e5m6_decode": lambda: (
            {"packed": random_bytes(rows, 48, high=64), "scale": scales(rows, 1)},
            {},
        ),
        "mxfp4_quant": lambda: ({"x": x}, {}),
        "mxfp4_dequant": lambda: (
            {"packed": random_bytes(rows, 32), "scales": random_bytes(rows, 2, low=120, high=130)},
            {},
        ),
        "int4_quant": lambda: ({"x": x, "scale": scales(rows, 2)}, {}),
        "int4_dequant": lambda: (
            {"packed": random_bytes(rows, 128), "scale": scales(rows, 2)},
            {"cols": WIDTH, "out_dtype": F32},
        ),
        "fake_quant": lambda: ({"x": x}, {"scale": scales(1) / 4, "zero_point": indices(2, 1)}),
        "fake_quant_fp8": lambda: ({"x": x}, {"scale": scales(1) / 256}),
    }

    return Call(name, *calls[name]())


NAMES = reference.__all__
