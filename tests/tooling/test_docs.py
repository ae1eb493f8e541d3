import inspect
import re
import sys
import types

import pytest

import ntops_quant
from benchmarks.options import ROOT
from ntops_quant import dropin, nn

PAGES = {
    str(page.relative_to(ROOT)): page.read_text(encoding="utf-8")
    for pattern in ("*.md", "docs/*.md", "reports/*.md")
    for page in sorted(ROOT.glob(pattern))
}
FUNCTIONS = [n for n in ntops_quant.__all__ if not inspect.isclass(getattr(ntops_quant, n))]


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_examples_run(name, monkeypatch):
    """A page's examples share their names, so they are one test. They carry their assertions."""
    sybil = pytest.importorskip("sybil")
    from sybil.parsers.markdown import PythonCodeBlockParser, SkipParser

    if "import transformers" in PAGES[name]:
        pytest.importorskip("transformers")

    page = sybil.Sybil([PythonCodeBlockParser(), SkipParser()]).parse(ROOT / name)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    page.namespace = vars(module)  # A kernel is named after its module.
    examples = list(page.examples())

    assert any("assert " in str(example.parsed) for example in examples)

    for example in examples:
        example.evaluate()


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    links = re.findall(r"\]\((?!https:)([^)#]+)", PAGES[name])

    assert [link for link in links if not ((ROOT / name).parent / link).exists()] == []


def test_the_readme_leads_to_every_page_of_the_manual():
    manual = [name for name in PAGES if name.startswith("docs/")]

    assert [name for name in manual if f"]({name})" not in PAGES["README.md"]] == []


def test_every_public_name_is_documented():
    text = "".join(text for name, text in PAGES.items() if name.startswith("docs/"))
    names = *ntops_quant.__all__, *dropin.__all__, *nn.__all__

    assert [name for name in names if f"`{name}" not in text] == []


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_documents_each_parameter(name):
    """One that is another function under a format's name documents only what differs."""
    function = getattr(ntops_quant, name)
    own, parameters = documented(function), set(inspect.signature(function).parameters)
    generic = re.match(r"This is `(\w+)`", inspect.getdoc(function))

    assert (
        own
        <= parameters
        <= own.union(documented(getattr(ntops_quant, generic[1])) if generic else ())
    )


def documented(function):
    section = inspect.getdoc(function).partition("\nArgs:\n")[2].partition("\n\n")[0]

    return set(re.findall(r"^    (\w+): \S", section, re.MULTILINE))
