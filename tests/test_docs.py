import re

import pytest

import ntops_quant
from benchmarks.options import ROOT

PAGES = {page.name: page for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
EXAMPLES = {
    name: "\n".join(blocks)
    for name, page in sorted(PAGES.items())
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run(name):
    """The examples carry their own assertions."""
    assert "assert " in EXAMPLES[name]
    exec(EXAMPLES[name], {})


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links_lead_somewhere(name):
    links = re.findall(r"\]\((?!https:)([^)#]+)", PAGES[name].read_text())

    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES.values())

    assert [name for name in ntops_quant.__all__ if f"`{name}" not in text] == []
