"""`python -m ntops_quant.check` passes what is right, and names what is not."""

import pytest
import torch

import ntops_quant
from ntops_quant.check.__main__ import main
from tests.calls import NAMES


@pytest.mark.parametrize("name", NAMES)
def test_each_operator_passes(name):
    assert main([name]) == 0


def test_it_prints_the_versions_and_a_verdict_for_each(capsys):
    assert main(["mxfp4_dequant", "rms_norm_gated"]) == 0

    versions, _, *verdicts, total = capsys.readouterr().out.splitlines()

    assert f"Torch {torch.__version__}" in versions and "Triton" in versions
    assert [line.split()[:2] for line in verdicts] == [
        ["mxfp4_dequant", "ok"],
        ["rms_norm_gated", "ok"],
    ]
    assert total == "2 of 2 operators match their references."


def one_value_off(result):
    result[0][-1, -1] += 0.25 + result[0][-1, -1].abs() / 8

    return result


def no_compiler(_):
    raise RuntimeError("no such instruction")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (one_value_off, "result 0: 1 of 768 values differ, first at [2, 255]"),
        (lambda result: (result[0], result[1].float()), "result 1: got torch.float32"),
        (no_compiler, "RuntimeError: no such instruction"),
    ],
)
def test_a_miss_is_described_and_the_rest_goes_on(fault, message, capsys, monkeypatch):
    norm = ntops_quant.rms_norm_gated
    monkeypatch.setattr(ntops_quant, "rms_norm_gated", lambda **kwargs: fault(norm(**kwargs)))

    assert main(["rms_norm_gated", "mxfp4_dequant"]) == 1
    assert message in (printed := capsys.readouterr().out) and "1 of 2 operators" in printed


def test_an_unknown_operator_gets_the_choices(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["rms_norm"])

    assert "no operator 'rms_norm'; choose from" in capsys.readouterr().err
