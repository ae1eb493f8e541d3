import importlib.util
import os
import subprocess
import sys
import time

import pytest

from benchmarks.options import ROOT
from ntops_quant.integrations import vllm as plugin

CASES = "choices", "experts", "formats", "cases"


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
def test_inside_vllm_on_two_ranks(tmp_path):
    environment = os.environ | {
        "NTOPS_QUANT_VLLM": ",".join(plugin.OPERATORS),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOGGING_LEVEL": "INFO",
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "RENDEZVOUS": f"file://{tmp_path}/rendezvous",
    }
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=short", "--show-capture=no"]
    command += ["-p", "tests.integrations.vllm_ranks.fixtures"]
    command += [f"tests/integrations/vllm_ranks/{name}.py" for name in CASES]
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []

    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                own = environment | {"RANK": str(rank)}
                ranks.append(subprocess.Popen(command, cwd=ROOT, env=own, stdout=file, stderr=file))

        # Once a rank has failed, the other would wait for it.
        for _ in range(1500):
            if any(codes := [rank.poll() for rank in ranks]) or None not in codes:
                break

            time.sleep(1)
    finally:
        for rank in ranks:
            rank.kill()

    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)
