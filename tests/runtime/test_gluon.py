"""The Hopper back end's kernels compute what the references do. `tests/gluon.py` runs them."""

import re

import pytest
import torch

import ntops_quant
from ntops_quant import reference, tuning
from ntops_quant.runtime.target import HOPPER
from ntops_quant.tuning import Fp8Tiles
from tests import gluon
from tests.support import BF16, E4M3, F32, assert_close

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not HOPPER.tma, reason="needs a Triton for the Hopper back end"),
]


def codes(*shape):
    return torch.randn(shape).to(E4M3)


def scales(*shape):
    return torch.rand(shape) + 0.25


def tiles(height, width, groups, steps=1, stages=2, splits=1, **options):
    return Fp8Tiles(height, width, splits, stages, groups=groups, steps=steps, band=2, **options)


def dense(monkeypatch, choice, m=150, n=200, k=512, by_column=True, tall=128, dtype=BF16):
    monkeypatch.setattr(tuning, "fp8_block_gemm", lambda *_: choice)
    scale_a = scales(k // 128, m + -m % 4).T[:m] if by_column else scales(m, k // 128)
    arguments = codes(m, k), codes(n, k), scale_a, scales(-(-n // tall), k // 128)
    options = {"bias": torch.randn(n) * 20, "block_b": (tall, 128)}
    got = ntops_quant.fp8_block_gemm(*arguments, **options, out_dtype=dtype)

    assert_close(got, reference.fp8_block_gemm(*arguments, **options, out_dtype=F32), dtype)


def grouped(monkeypatch, choice, counts=(70, 0, 3, 130), n=136, k=384):
    monkeypatch.setattr(tuning, "fp8_experts", lambda *_: choice._replace(listed=True))
    rows, experts = sum(counts), len(counts)
    arguments = (
        *(codes(rows, k), codes(experts, n, k)),
        *(scales(rows, k // 128), scales(experts, -(-n // 128), k // 128)),
        torch.tensor(counts).cumsum(0).int(),
    )
    bias = torch.randn(experts, n) * 20
    got = ntops_quant.fp8_grouped_gemm(*arguments, bias=bias)

    assert_close(got, reference.fp8_grouped_gemm(*arguments, bias=bias, out_dtype=F32), BF16)


def layer(monkeypatch, gate_up, down, tokens=40, hidden=256, inner=256, **options):
    """A `down` of None leaves that projection to the Triton back end, as the rules may."""
    plain = Fp8Tiles(64, 128, 1, 1)
    choices = {
        "gate_up": gate_up._replace(listed=True),
        "down": (down or plain)._replace(listed=True),
    }
    monkeypatch.setattr(
        tuning, "fp8_experts", lambda *sizes: next(choices[x] for x in sizes if x in choices)
    )
    arguments = (
        *(torch.randn(tokens, hidden).to(BF16), torch.rand(tokens, 2).topk(2).indices.int()),
        *(torch.rand(tokens, 2), codes(2, 2 * inner, hidden), codes(2, hidden, inner)),
        scales(2, inner // 64, hidden // 128) / hidden**0.5,
        scales(2, hidden // 128, inner // 128) / inner**0.5,
    )
    got, want = (side.fp8_moe(*arguments, **options).float() for side in (ntops_quant, reference))

    # A sum in another order moves a few of the activations' codes by a step.
    assert ((got - want).norm(dim=1) <= 0.03 * want.norm(dim=1)).all()


CASES = {
    "dense": lambda patch: dense(patch, tiles(128, 128, 2)),
    "two parts": lambda patch: dense(patch, tiles(256, 128, 2), m=300, n=128, k=384),
    "stored in halves": lambda patch: dense(patch, tiles(128, 128, 2, 2, 3), m=128),
    "three warpgroups": lambda patch: dense(patch, tiles(192, 128, 3), m=200, by_column=False),
    "few rows, split": lambda patch: dense(patch, tiles(64, 32, 1, 2, splits=2), m=40, n=64),
    "scales by row": lambda patch: dense(patch, tiles(64, 64, 1, 2), m=5, tall=1, dtype=F32),
    "unaligned result": lambda patch: dense(patch, tiles(128, 64, 2, 2), n=70),
    "grouped": lambda patch: grouped(patch, tiles(128, 128, 2)),
    "grouped by TMA": lambda patch: grouped(patch, tiles(128, 128, 2, whole_tiles=True)),
    "grouped, in two parts": lambda patch: grouped(patch, tiles(128, 128, 1, resident=2), k=128),
    "layer": lambda patch: layer(
        patch, tiles(64, 128, 1), tiles(64, 128, 1, 2, resident=2, prefetch_steps=6)
    ),
    "tall layer": lambda patch: layer(
        patch, tiles(128, 128, 2), tiles(128, 128, 2), tokens=70, inner=128, activation="situ"
    ),
    "runs": lambda patch: grouped(patch, tiles(128, 128, 2, 1, 4, run=3), (70, 0, 130), 700, 256),
    "runs by TMA": lambda patch: grouped(
        patch, tiles(192, 128, 3, 1, 2, run=3), (3, 200), 300, 256
    ),
    "runs of a long K": lambda patch: grouped(patch, tiles(64, 64, 1, run=3), (70, 3)),
    "dense runs": lambda patch: dense(patch, tiles(64, 32, 1, 1, 2, run=3), m=70, n=96, k=256),
    "narrow layer": lambda patch: layer(patch, tiles(64, 64, 1, 2), None, tokens=20, inner=128),
    "split layer": lambda patch: layer(
        patch, tiles(64, 64, 1, 2, splits=2), None, tokens=1, hidden=512, inner=128
    ),
    "layer with a cast": lambda patch: layer(
        patch, tiles(64, 64, 1, 2), tiles(64, 128, 1, 2, resident=2, run=2), tokens=20
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_pipeline_matches_the_reference(case, monkeypatch):
    sources = gluon.emulate(monkeypatch)
    CASES[case](monkeypatch)

    assert len(sources) == (2 if case in ("layer", "tall layer", "layer with a cast") else 1)
    assert "by TMA" not in case or "nq_left_source" in sources[0]


FAULTS = {
    "no factor": ("dense", r"gl.to_tensor\(factor\)", "gl.to_tensor(1.0)"),
    "the gate's factor for up": ("narrow layer", r"scale_up_pointer \+", "scale_gate_pointer +"),
    "a factor of the wrong step": (
        "grouped",
        r"minimum\(nq_iteration \+ 1",
        "minimum(nq_iteration",
    ),
    "an epilogue without its bias": ("dense", r"total \+= ", "total += 0 * "),
    "an epilogue with its totals swapped": ("narrow layer", r"gated\(g, u", "gated(u, g"),
    "a wrong index of a stored half": ("stored in halves", r"i \* width", "0"),
    "a wrong index of a gathered row": (
        "narrow layer",
        r"(_rows_pointer) \+",
        r"\1 + 1 +",
    ),
    "a wrong index of a slot": ("dense", r"(left_parts.index\(nq_stage \* 2 \+) 1", r"\1 0"),
    "a stage that never got its rows": ("runs", r"nq_nth < 2", "nq_nth < 1"),
    "a wrong phase": ("dense", r"phase \^ wraps", "phase"),
    "a wrong count of bytes": ("dense", r"(expect\(nq_ready, \d+)", r"\1 + 16"),
    "an early release": (
        "dense",
        r"( +nq_product0 = hopper.warpgroup_mma_wait.*\n)( +nq_device.release.*\n)",
        r"\2\1",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_shows(fault, monkeypatch):
    (case, pattern, replacement), planted = FAULTS[fault], []

    def edit(source):
        planted.extend(re.findall(pattern, source))

        return re.sub(pattern, replacement, source)

    gluon.emulate(monkeypatch, edit)

    with pytest.raises(AssertionError):
        CASES[case](monkeypatch)

    assert planted
