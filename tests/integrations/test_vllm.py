import importlib.util
import os
import subprocess
import sys

import pytest

from benchmarks.options import ROOT
from ntops_quant.integrations import vllm as plugin


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("all", tuple(plugin.OPERATORS)),
        (" FP8_linear, mxfp4_moe,fp8_linear,", ("mxfp4_moe", "fp8_linear")),
        ("rms_norm_gated mla_rope_cache", ("rms_norm_gated", "mla_rope_cache")),
        ("none", ()),
        ("0", ()),
    ],
)
def test_the_switch_lists_operators(text, names):
    assert plugin.chosen(text) == names


@pytest.mark.parametrize(("text", "got"), [("fp8_linear,moe", "'moe'"), ("none,all", "'none,all'")])
def test_a_bad_switch_is_refused(text, got):
    with pytest.raises(ValueError, match=f"`NTOPS_QUANT_VLLM` must .* got {got}"):
        plugin.chosen(text)


def test_switched_off_the_entry_point_imports_nothing():
    code = "import sys, ntops_quant_vllm as p; p.register(); print(*sys.modules)"
    environment = os.environ | {"NTOPS_QUANT_VLLM": ""}
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)

    assert {b"ntops_quant", b"torch", b"vllm"} & set(modules.split()) == set()


@pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")
def test_inside_vllm_on_two_ranks():
    command = [sys.executable, "-m", "tests.integrations.vllm_ranks", "-x"]

    assert subprocess.run(command, cwd=ROOT, timeout=1500).returncode == 0
