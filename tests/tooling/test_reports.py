"""The committed pages say what the committed results do."""

import copy

import pytest

from benchmarks import options, report, results
from benchmarks.engine.models import MODELS
from benchmarks.report import excerpts, model_tables, tables

RUNS, ENGINES, PERPLEXITIES = (results.load_all(options.REPORTS, kind) for kind in report.KINDS)
TASK_REPORTS = [*sorted(options.REPORTS.glob("t?_*.md")), options.REPORTS / "casts.md"]


def test_the_generated_pages_are_current():
    models = model_tables.document(ENGINES, PERPLEXITIES, report.GENERATED_MODELS)

    assert (options.REPORTS / "results.md").read_text() == tables.document(RUNS, report.GENERATED)
    assert (options.REPORTS / "models.md").read_text() == models


@pytest.mark.parametrize("page", [options.ROOT / "README.md", *TASK_REPORTS], ids=lambda p: p.name)
def test_a_written_page_follows_the_results(page):
    text, slower = page.read_text(), copy.deepcopy(RUNS)

    for row in slower[0]["rows"]:
        row["us"] *= 1.1

    assert excerpts.refreshed(text, RUNS) == text
    assert excerpts.refreshed(text, slower) != text


@pytest.mark.parametrize("page", TASK_REPORTS, ids=lambda page: page.name)
def test_a_report_has_every_kind_of_table(page):
    for kind in ("ablations", "calls", "errors", "times", "losses"):
        assert "| --- |" in page.read_text().split(f"<!-- {kind} ")[1].split("<!-- end")[0]


def test_the_index_and_the_reports_leave_nothing_out():
    index = (options.REPORTS / "README.md").read_text()
    text = "".join(page.read_text() for page in TASK_REPORTS)

    assert [task for task in options.TASKS if f"cases/{task}.py" not in index] == []
    assert [op for run in RUNS for op in results.operators(run) if f"`{op}`" not in text] == []


@pytest.mark.parametrize("model", MODELS)
def test_the_readme_has_the_engines_range(model):
    (row,) = (row for run in ENGINES if "H100" in run["gpu"] for row in results.rows_of(run, model))
    rates = [load["tokens_per_second"] for load in row["workloads"].values()]
    ratios = [rate["ours"] / rate["stock"] for rate in rates]

    assert f"{min(ratios):.2f} to {max(ratios):.2f}" in (options.ROOT / "README.md").read_text()
