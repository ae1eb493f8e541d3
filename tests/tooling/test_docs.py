import importlib
import re

import pytest

import ntops_quant
from benchmarks.options import ROOT
from ntops_quant import dropin, nn

PAGES = {
    str(page.relative_to(ROOT)): page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("reports/*.md"))
}
EXAMPLES = {
    name: "\n".join(blocks)
    for name, page in sorted(PAGES.items())
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run(name, tmp_path, monkeypatch):
    """The examples carry their own assertions. NineToothed reads a kernel back from its file."""
    assert "assert " in EXAMPLES[name]

    if "import transformers" in EXAMPLES[name]:
        pytest.importorskip("transformers")

    (tmp_path / f"example_{PAGES[name].stem}.py").write_text(EXAMPLES[name])
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module(f"example_{PAGES[name].stem}")


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links_lead_somewhere(name):
    links = re.findall(r"\]\((?!https:)([^)#]+)", PAGES[name].read_text())

    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    names = *ntops_quant.__all__, *dropin.__all__, *nn.__all__

    assert [name for name in names if f"`{name}" not in text] == []
