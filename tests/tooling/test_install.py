"""Neither pip nor the scripts replace a vendor's Torch or Triton."""

import importlib
import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

from benchmarks.options import ROOT

# The distribution of each module, and its version.
IMAGES = {
    "bare": {},
    "no Triton": {"torch": ("torch", "2.5.1")},
    "vendor": {"torch": ("torch", "2.5.0a0+das.opt1"), "triton": ("triton", "3.0.0+metax")},
    "flagtree": {"torch": ("torch", "2.5.1+corex"), "triton": ("flagtree", "0.3.0")},
    "pre-release": {"torch": ("torch", "2.8.0"), "triton": ("triton", "3.0.0.dev2024")},
}
NINETOOTHED = {"ninetoothed": ("ninetoothed", "0.26.0")}


@pytest.fixture
def scripts(monkeypatch):
    """Return a function that loads `bootstrap` in a Python that seems to have these packages."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    bootstrap = importlib.import_module("bootstrap")

    def pretend(packages):
        monkeypatch.setattr(bootstrap.dependencies, "has", packages.__contains__)
        monkeypatch.setattr(bootstrap.dependencies, "version", dict(packages.values()).get)

        return bootstrap

    return pretend


@pytest.mark.parametrize(
    ("packages", "named"),
    [
        (IMAGES["bare"], ["torch>=2.5", "triton>=3.0", "ninetoothed==0.26.0"]),
        (IMAGES["no Triton"], ["triton>=3.0", "ninetoothed==0.26.0"]),
        (IMAGES["vendor"], ["ninetoothed==0.26.0"]),
        (IMAGES["flagtree"] | NINETOOTHED, []),
    ],
)
def test_pip_is_asked_only_for_what_is_absent(packages, named, scripts):
    requirements = scripts(packages).dependencies.for_pip()

    assert [name for name in requirements if not name.startswith(("numpy", "sympy"))] == named


@pytest.mark.parametrize(
    ("packages", "message"),
    [
        (IMAGES["flagtree"], "pip install --no-deps ninetoothed"),
        (IMAGES["pre-release"], "pip install --no-deps ninetoothed"),
        ({"triton": ("flagtree", "0.3.0")}, "Install Torch first"),
        ({"torch": ("torch", "2.4.1")}, r"torch 2\.5 or newer is needed"),
        (IMAGES["vendor"] | {"triton": ("triton", "2.3.0")}, r"triton 3\.0 or newer is needed"),
    ],
)
def test_pip_stops_where_it_would_replace_something(packages, message, scripts):
    with pytest.raises(SystemExit, match=message):
        scripts(packages).dependencies.for_pip()


@pytest.mark.parametrize("image", ["vendor", "flagtree", "pre-release"])
def test_the_scripts_keep_what_an_image_has(image, scripts, monkeypatch):
    bootstrap, commands = scripts(IMAGES[image] | {"numpy": ("numpy", "1.24.3")}), []
    monkeypatch.setattr(bootstrap, "_install", lambda words: not commands.append(words))
    monkeypatch.setattr(shutil, "which", lambda _: "/usr/bin/nvidia-smi")
    bootstrap._set_up(with_vllm=True)
    tools, ninetoothed = commands

    assert ninetoothed == ["--no-deps", "ninetoothed==0.26.0"]
    assert set(tools) - {*bootstrap.TOOLS, "pytest-xdist"} == {"numpy>=1.26.4,<2"}


def test_the_scripts_set_up_a_bare_machine(scripts, monkeypatch):
    bootstrap, steps = scripts(IMAGES["bare"]), []
    monkeypatch.setattr(bootstrap, "VENV", ROOT / "another")
    monkeypatch.setattr(bootstrap, "_enter_venv", lambda: steps.append("venv"))
    monkeypatch.setattr(bootstrap, "_install", lambda words: not steps.extend(words))
    bootstrap._set_up(with_vllm=False)

    assert steps[0] == "venv"
    assert {"torch>=2.5", "triton>=3.0", "ninetoothed==0.26.0", *bootstrap.TOOLS} <= set(steps)


def test_a_real_build_sees_the_image_that_pip_hides(tmp_path):
    """The build gets a `PYTHONPATH` that hides the Python's own packages, as under pip."""
    setuptools = pytest.importorskip("setuptools", minversion="68")
    venv.create(tmp_path / "image", symlinks=True)
    site = next(tmp_path.glob("image/lib/python*/site-packages"))

    for module, (name, version) in (IMAGES["flagtree"] | NINETOOTHED).items():
        (site / f"{module}.py").touch()
        (site / f"{name}-{version}.dist-info").mkdir()
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        (site / f"{name}-{version}.dist-info/METADATA").write_text(metadata)

    (source := tmp_path / "source/scripts").mkdir(parents=True)

    for name in ("pyproject.toml", "setup.py", "README.md", "scripts/dependencies.py"):
        shutil.copy(ROOT / name, source.parent / name)

    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.path.remove({str(site)!r})")
    paths = os.pathsep.join([str(tmp_path), str(Path(setuptools.__file__).parents[1])])
    command = [tmp_path / "image/bin/python", "setup.py", "-q", "egg_info"]
    subprocess.run(command, cwd=source.parent, env=os.environ | {"PYTHONPATH": paths}, check=True)
    requirements = next(source.parent.glob("*.egg-info/requires.txt")).read_text()

    assert requirements.split("\n[")[0].split() == ["numpy>=1.26.4", "sympy>=1.13"]
