"""What the package makes of a GPU, for which a stand-in answers."""

from types import SimpleNamespace as Namespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from ntops_quant.check.__main__ import main as check
from ntops_quant.runtime import compat, fallbacks, target

pytestmark = pytest.mark.cpu
GPU = torch.device("cuda", 0)


@pytest.fixture
def detect(monkeypatch):
    monkeypatch.delenv("NTOPS_QUANT_PORTABLE", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(fallbacks, "reported", [])

    def detect(name, capability=(9, 0)):
        limits = {"multiprocessor_count": 100, "max_shared_mem": 65536}
        driver = Namespace(
            utils=Namespace(get_device_properties=lambda _: limits),
            get_current_target=lambda: Namespace(backend="cuda", warp_size=32),
        )
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)

        with compat.using_driver(driver):
            return target._detect.__wrapped__(GPU)

    return detect


@pytest.mark.parametrize(
    ("offered", "path"),
    [
        ({"ptx": False, "tma": False}, "portable path"),
        ({"ptx": True, "tma": False}, "Triton back end"),
    ],
    ids=["too old", "too new"],
)
def test_the_log_and_the_check_say_that_triton_costs_hopper_its_back_end(
    offered, path, detect, monkeypatch, caplog, capsys
):
    with monkeypatch.context() as patch:
        patch.setattr(target, "HOPPER", target.HOPPER._replace(**offered))
        assert not any(detect("NVIDIA H100").tma for _ in range(2))

    (message,) = caplog.messages
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("ntops_quant.check.__main__._misses", lambda *_: ())

    assert path in message and f"needs Triton 3.6 to 3.9; got {triton.__version__}" in message
    assert check(["rms_norm_gated"]) == 0 and message in capsys.readouterr().out


def test_nothing_is_said_where_nothing_is_lost(detect, monkeypatch, caplog):
    monkeypatch.setattr(target, "HOPPER", target.HOPPER._replace(ptx=True, tma=True))
    assert detect("NVIDIA H100").tma

    monkeypatch.setattr(target, "HOPPER", target.HOPPER._replace(tma=False))
    detect("NVIDIA A100", (8, 0))
    monkeypatch.setenv("NTOPS_QUANT_PORTABLE", "1")
    detect("NVIDIA H100")

    assert not caplog.messages


def broken(*_):
    raise KeyError("arch")


@pytest.mark.parametrize("knows_limits", [False, True])
def test_torch_describes_a_chip_that_triton_cannot(knows_limits, monkeypatch, caplog):
    limits = {"multiprocessor_count": 80, "max_shared_mem": 65536}
    utils = Namespace(get_device_properties=(lambda _: limits) if knows_limits else broken)
    driver = Namespace(utils=utils, get_current_target=broken)
    chip = Namespace(gcnArchName="gfx936:sramecc+:xnack-", warp_size=64, multi_processor_count=80)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(fallbacks, "reported", [])
    monkeypatch.setattr(torch.version, "hip", "6.3")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "BW200")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: chip)

    with compat.using_driver(driver):
        found = target._detect.__wrapped__(GPU)

    assert found == target.Target(80, 65536, warp_size=64, name="BW200")
    assert "`get_current_target` failed" in caplog.text and "gfx936" in caplog.text

    # Triton asks these when it compiles and loads a kernel.
    assert driver.get_current_target() == GPUTarget("hip", "gfx936", 64)
    assert driver.utils.get_device_properties(0) == limits
