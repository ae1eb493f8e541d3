"""Runs the cases on two ranks: `python -m tests.integrations.vllm_ranks [pytest's arguments]`.

Importing vLLM takes as long as many cases, so the ranks are forked after it.
"""

from tests.integrations.vllm_ranks import host  # isort: skip

import gc
import os
import sys
import tempfile

import pytest
import torch.multiprocessing

CASES = "parallel", "experts", "formats", "linears", "cases", "choices"


def rank(index, folder, arguments):
    from ntops_quant.integrations.vllm import OPERATORS, SWITCH

    os.environ[SWITCH] = ",".join({"all", *OPERATORS} - {"fused_cast"})
    os.environ["VLLM_CACHE_ROOT"] = f"{folder}/{index}"
    host.connect(index, f"file://{folder}/rendezvous")

    # The last file's cases exchange nothing, so one rank is enough.
    files = [f"{os.path.dirname(__file__)}/{name}.py" for name in CASES[: -index or None]]
    options = ["-q", "--tb=short", "--show-capture=no", "--disable-warnings"]
    options += ["-p", "tests.integrations.vllm_ranks.fixtures", f"--basetemp={folder}/tmp{index}"]
    status = pytest.main([*options, *files, *arguments])
    sys.exit(0 if index and status == pytest.ExitCode.NO_TESTS_COLLECTED else int(status))


def main(arguments):
    gc.freeze()

    # Once a rank has failed, the other would wait for it, so Torch ends that one too.
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(rank, (folder, arguments), 2, start_method="fork")


if __name__ == "__main__":
    main(sys.argv[1:])
