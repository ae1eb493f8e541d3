"""`benchmarks.tune` stores winners for an unknown device, and the package then uses them."""

import json

import pytest
import torch

from benchmarks.cases.fp8_block_gemm import Gemm
from benchmarks.cases.mxfp4_grouped_gemm import Experts
from benchmarks.harness import measure, tuner
from ntops_quant import runtime, tuning
from ntops_quant.tuning import stored
from tests.support import DEVICE

SOUND = {"block_m": 16, "block_n": 32, "splits": 1, "stages": 2}


@pytest.fixture
def target(tmp_path, monkeypatch):
    own = runtime.target_of(torch.empty(0, device=DEVICE).device)
    unknown = own.portable()._replace(name="BW/1000 (test)")
    monkeypatch.setattr(runtime, "target_of", lambda _: unknown)
    monkeypatch.setenv("NTOPS_QUANT_TUNED", str(tmp_path / "tuned"))

    return unknown


@pytest.mark.parametrize(
    ("case", "near", "far"),
    [
        (Gemm(3, 80, 256), Gemm(4, 80, 256), Gemm(5, 80, 256)),
        (Experts(3, 4, 48, 96, top=2), Experts(4, 4, 48, 96, top=2), Experts(3, 4, 48, 128, top=2)),
    ],
    ids=["t2", "t1"],
)
def test_a_winner_serves_its_sizes_on_its_device(case, near, far, target, monkeypatch):
    start, key = tuner.chosen(case, DEVICE)
    best = start._replace(block_n=32, stages=2)
    stored.store(best, *key)
    measure.check(case, DEVICE)

    assert best != start
    assert [tuner.chosen(c, DEVICE)[0] == best for c in (case, near, far)] == [True, True, False]

    monkeypatch.setattr(runtime, "target_of", lambda _: target._replace(name="another"))

    assert tuner.chosen(case, DEVICE)[0] == start


def test_a_store_keeps_the_winners_that_came_since_the_file_was_read(target):
    assert stored.winner(tuning.Fp8Tiles, target, 4, 80) is None

    theirs = {
        "Fp8Tiles 4 80": SOUND | {"once": True, "fetched": 0}
    }  # Fields of an earlier release.
    stored.path(target).parent.mkdir()
    stored.path(target).write_text(json.dumps({"format": 1, "winners": theirs}))
    stored.store(ours := tuning.Fp8Tiles(32, 64, 2, 3), target, 4, 96)

    assert stored.winner(tuning.Fp8Tiles, target, 4, 80) == tuning.Fp8Tiles(
        **SOUND, evict_first=True
    )
    assert stored.winner(tuning.Fp8Tiles, target, 4, 96) == ours


def test_the_batch_invariant_gemm_takes_no_winner(target):
    assert tuner.chosen(Gemm(3, 80, 256, invariant=True), DEVICE)[1] is None


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        json.dumps({"format": 2, "winners": {}}),
        json.dumps({"format": 1, "winners": {"Fp8Tiles 4 80 256 128": {"block": 1}}}),
        *(
            json.dumps({"format": 1, "winners": {"Fp8Tiles 4 80 256 128": SOUND | edit}})
            for edit in ({"block_m": 24}, {"stages": -1}, {"warps": 4.0}, {"swap": "false"})
        ),
    ],
)
def test_a_damaged_file_is_named(text, target):
    stored.path(target).parent.mkdir()
    stored.path(target).write_text(text)

    with pytest.raises(ValueError, match=r"bw-1000-test-triton-.*json is no file of tuned tiles"):
        tuner.chosen(Gemm(3, 80, 256), DEVICE)


def test_the_search_follows_gains_and_ignores_noise_and_failures():
    def times(candidates):
        return {t: 100 / min(t.block_n, 256) - t.stages / 1000 for t in candidates if t.warps == 4}

    assert tuner.search(tuning.Fp8Tiles(16, 64, 1, 1), times, 9) == tuning.Fp8Tiles(16, 256, 1, 1)
