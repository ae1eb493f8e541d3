"""The committed pages say what the committed results do, and would follow any others."""

import copy
import itertools
import re
import shutil
from pathlib import Path

import pytest

from benchmarks import contest as contest_cases
from benchmarks import evaluate, options, report, results
from benchmarks.report import contest, excerpts, labels, model_tables, plots, summaries, tables
from tests.tooling.test_results import draw

STORED = results.load_or_exit(options.REPORTS)
RELEASED = Path(__file__).with_name("released") / "nvidia-h200.json"
WRITTEN = [page for page in report.pages() if "<!-- end -->" in page.read_text(encoding="utf-8")]
CASES = (*evaluate.cases(options.TASKS), *contest_cases.CASES)


def row(op, case, us=10, **changes):
    """A case in which the rival takes 20 us in a graph, and is level in eager mode."""
    return (
        results.load(RELEASED)["rows"][0]
        | {"op": op, "case": case, "us": us, "rivals": {"marlin": 20}, "missing": {}}
        | {key: {"ours": 30, "marlin": 30} for key in ("eager_us", "error")}
        | {"spread_us": {"ours": [us, us], "marlin": [20, 20]}}
        | changes
    )


def run(rows, sweep=(), **changes):
    fresh = {"method": results.SPACED, "rows": list(rows), "sweep": list(sweep)}

    return results.load(RELEASED) | fresh | changes


def test_the_generated_pages_are_current():
    pages = {
        "results.md": tables.document(STORED[""], report.GENERATED),
        "contest.md": contest.document(STORED),
        "models.md": model_tables.document(
            STORED["engine"], STORED["perplexity"], report.GENERATED_MODELS
        ),
    }

    assert {name: (options.REPORTS / name).read_text(encoding="utf-8") for name in pages} == pages


@pytest.mark.parametrize("page", WRITTEN, ids=lambda page: page.name)
def test_a_written_page_is_current(page):
    assert excerpts.refreshed(page, STORED) == page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", WRITTEN, ids=lambda page: page.name)
def test_a_full_evaluation_fills_each_table_of_a_page(page):
    stored = copy.copy(STORED)

    for suite, method in results.METHODS.items():
        rows = [[], []]

        for case in (case for case in CASES if case.suite == suite):
            rows[not case.headline].append(row(case.op, case.name, ablations={"less": 1.5}))

        stored[suite] = [run(*rows, method=method)]

    blocks = list(excerpts.BLOCK.finditer(excerpts.refreshed(page, stored)))

    assert blocks and [block[1] for block in blocks if "| --- |" not in block[0]] == []


@pytest.mark.parametrize("page", WRITTEN, ids=lambda page: page.name)
def test_no_figure_is_typed_into_a_page(page):
    prose = excerpts.BLOCK.sub("", page.read_text(encoding="utf-8"))

    assert re.findall(r"\d\.\d+ ?(?:x\b|times|倍)|\d ?(?:%|µs|us\b)", prose) == []


def test_the_index_and_the_reports_leave_nothing_out():
    index = (options.REPORTS / "README.md").read_text(encoding="utf-8")
    texts = (page.read_text(encoding="utf-8") for page in WRITTEN if page.parent == options.REPORTS)
    shown = {op for text in texts for b in excerpts.BLOCK.finditer(text) for op in b[3].split()}

    assert [task for task in options.TASKS if f"cases/{task}.py" not in index] == []
    assert shown == {case.op for case in CASES}


def test_the_summary_names_the_worst_of_all_cases_and_what_is_left_out():
    op, eager = "fp8_linear", {"ours": 60, "marlin": 30}
    found = run(
        [
            row(op, "1x7168x16384", 5, eager_us=eager),
            row(
                op, "16x7168x16384", 20, untimed={"flashinfer_cutlass": "under expert parallelism"}
            ),
        ],
        [
            row(op, "4096x32768x512", 25, missing={"deepgemm": "no nvcc"}),
            row(op, "1x7168x16384, batch-invariant", 50),
        ],
        failures=[{"op": op, "case": "7x7x7", "reason": "wrong"}],
    )
    notes = summaries.basis(found, [op, "fp8_moe"])

    assert summaries.overview(found, [op]).endswith(
        "| **2.00x** (2) | 0.80x Marlin: DeepSeek-V3 kv_b, 4096 tokens | 1 / 3 | 0.50x |"
    )
    assert "DeepGEMM is missing from 1 of the cases of `fp8_linear`" in notes
    assert "Not timed beside `fp8_linear`: FlashInfer CUTLASS, which vLLM picks under" in notes
    assert "Our side failed on 1 of the cases of `fp8_linear`" in notes
    assert "0.40x Marlin: DeepSeek-V3 o_proj, 1 token, batch-invariant" in notes
    assert "Not measured: `fp8_moe`" in notes


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ("ab" * 20, "ab" * 6),
        ("ab" * 20 + "-dirty", "ab" * 6 + "-dirty"),
        ("a-release", "a-release"),
    ],
)
def test_a_whole_hash_is_shortened(stored, shown):
    assert f"`{shown}`" in summaries.stamps([row("op", "1", commit=stored)])


def test_a_rival_that_never_ran_is_named_once():
    rows = [row("op", case, missing={"humming": "no PTX"}) for case in "12"]

    assert tables.missing_rivals(rows) == "- Humming is missing from all 2 cases: no PTX"
    assert "missing from 1; 2: no PTX" in tables.missing_rivals([*rows, row("op", "3")])


@pytest.mark.parametrize("recorded", [{}, {"protocol": {"warm_up": 1, "calls": 1, "rounds": 1}}])
def test_contest_results_from_before_the_public_cases_say_so(recorded):
    found = run([row("mla_rope_cache", "1x32", **recorded)])
    text = contest.scores({"contest": [found], "portable": []})

    assert ("older results" in text) == (not recorded)


def test_the_labels_of_many_level_bars_do_not_collide():
    rivals = dict.fromkeys(("marlin", "humming", "machete"), 20)
    spreads = {side: [20, 20] for side in ("ours", *rivals)}
    rows = [row("op", str(n), 20, rivals=rivals, spread_us=spreads) for n in range(15)]
    figure = plots.operator(run(rows), "op", "here")
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts]

    assert len(boxes) == 45
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_the_chinese_tables_have_chinese_headers():
    text = (options.REPORTS / "report.zh-CN.md").read_text(encoding="utf-8")
    headers = re.sub("`.*?`", "", " ".join(re.findall(r"(.*)\n\| --- ", text)))

    assert set(re.findall(r"\b[a-z]{3,}\b", headers)) <= {"eager", "token"}


def test_each_case_has_a_label_of_its_own():
    named = [(c.op, labels.case({"op": c.op, "case": c.name})) for c in CASES if not c.suite]

    assert len(set(named)) == len(named)
    assert ("int4_moe", "Kimi-K2 TP8, 128 tokens, skewed") in named


def test_a_released_file_renders_and_gives_way_to_an_added_run(tmp_path, monkeypatch):
    folder, page = tmp_path / "reports", tmp_path / "page.md"
    (folder / "results").mkdir(parents=True)
    shutil.copy(RELEASED, folder / "results")
    page.write_text("<!-- overview mla_rope_cache -->\n<!-- end -->")
    draw(monkeypatch, folder)

    assert "H200 (back-to-back)" in excerpts.refreshed(page, results.load_or_exit(folder))

    for name, case in ("a", "1x128"), ("b", "64x16"):
        results.save(run([row("mla_rope_cache", case)]), tmp_path / name)

    draw(monkeypatch, folder, "--add", tmp_path / "a", "--add", tmp_path / "b")
    text = excerpts.refreshed(page, results.load_or_exit(folder))

    assert "**2.00x** (2)" in text and "back-to-back" not in text
    assert "H200 (back-to-back)" in (folder / "results.md").read_text(encoding="utf-8")


def test_a_kept_operator_stays_as_it_is_stored(tmp_path, monkeypatch, capsys):
    folder, cases = tmp_path / "reports", (("mla_rope_cache", "1x128"), ("e5m6_encode", "16x7168"))

    for place, commit in (folder, "old"), (tmp_path / "new", "new"):
        results.save(run([row(*case) | {"commit": commit} for case in cases]), place)

    with pytest.raises(SystemExit):
        draw(monkeypatch, folder, "--add", tmp_path / "new", "--keep", "rope")

    assert "e5m6_encode, mla_rope_cache; got 'rope'" in capsys.readouterr().err

    draw(monkeypatch, folder, "--add", tmp_path / "new", "--keep", "mla_rope_cache")

    assert [r["commit"] for r in results.load_all(folder)[0]["rows"]] == ["old", "new"]


def test_adding_a_folder_without_results_changes_nothing(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        draw(monkeypatch, tmp_path, "--add", tmp_path / "typo")

    assert "typo/results; got none" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("timed", [0, 1])
def test_a_model_that_was_not_timed_has_only_its_log_probabilities(timed, tmp_path, monkeypatch):
    engine = STORED["engine"][0]
    first = results.timed_models(engine)[0]
    engine = engine | {"rows": [first | {"op": "untimed", "workloads": {}}, *[first] * timed]}
    results.save(engine, tmp_path, "engine")
    draw(monkeypatch, tmp_path)

    assert (tmp_path / "models.md").read_text(encoding="utf-8").count("| untimed, ") == 1
    assert len(list(tmp_path.glob("figures/*.png"))) == timed
    assert "untimed" not in summaries.engine(engine)
