import collections
import gc
import zlib

import hypothesis
import pytest
import torch

from ntops_quant import runtime, tuning
from ntops_quant.runtime.dispatch import recording
from ntops_quant.runtime.target import HOPPER
from tests import launchers, memos

# Each example builds a kernel, so there are few; `--hypothesis-profile=thorough` runs more.
hypothesis.settings.register_profile(
    "quick",
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("quick"), max_examples=200
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--every", type=int, default=1, help="of each test that runs kernels, take every Nth case"
    )


def pytest_collection_modifyitems(config, items):
    seen, kept = collections.Counter(), []

    for item in items:
        name = item.nodeid.partition("[")[0]

        if item.get_closest_marker("cpu") or seen[name] % config.getoption("every") == 0:
            kept.append(item)

        seen[name] += 1

    items[:] = kept


def pytest_collection_finish():
    if not torch.cuda.is_available():
        memos.install()

    # The interpreter makes many short-lived objects, and each collection would scan all of Torch's.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    if item.get_closest_marker("hopper") and not HOPPER.ptx:
        pytest.skip("needs a newer Triton")


def pytest_runtest_teardown():
    # Some tests take gigabytes, and other workers share the GPU.
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def reproducible(request, monkeypatch):
    """Seed from the test's name, and fill fresh outputs with NaN so that gaps show."""
    torch.manual_seed(zlib.crc32(request.node.name.encode()))
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *arguments, **options):
        tensor = new_empty(self, *arguments, **options)

        if not tensor.is_meta:
            tensor.view(-1).view(torch.uint8).fill_(255)

        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    runtime.forget_plans()  # They may have been recorded under another test's tile rules.


@pytest.fixture(params=["native", "portable"])
def both_paths(request, monkeypatch):
    """Run a test on the device's own path, and on its twin without Hopper's features."""
    if request.param == "portable":
        if HOPPER.portable() == HOPPER:
            pytest.skip("on this Triton, the native path is the portable one")

        monkeypatch.setenv("NTOPS_QUANT_PORTABLE", "1")


@pytest.fixture
def tall_tiles(monkeypatch):
    """Give a cast fewer programs on the CPU, where a program's size hardly changes its time."""
    rule = tuning.cast

    def taller(*sizes):
        tiles = rule(*sizes)

        return tiles._replace(block=max(tiles.block, 2**15 // tiles.chunk))

    if not torch.cuda.is_available():
        monkeypatch.setattr(tuning, "cast", taller)


@pytest.fixture
def recordings(monkeypatch):
    """Count the calls that go through a wrapper. On the CPU, give the plans a launcher."""
    calls, record = [], recording.record

    if not torch.cuda.is_available():
        launchers.install(monkeypatch)

    monkeypatch.setattr(recording, "record", lambda: calls.append(1) or record())
    runtime.forget_plans()
    yield calls
    runtime.forget_plans()
