"""A result file that is not whole gets one line."""

import json
import re
import runpy
import sys

import pytest

from benchmarks import options, results


def without(*path):
    def change(run):
        inner = run

        for key in path[:-1]:
            inner = inner[key]

        del inner[path[-1]]

        return json.dumps(run)

    return change


def draw(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["report", *map(str, arguments)])
    runpy.run_module("benchmarks.report", run_name="__main__")


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("", lambda run: json.dumps(run)[:5000], "line 1 column"),
        ("", lambda run: "", "Expecting value"),
        ("", lambda run: "[]", "must have format 1"),
        ("", lambda run: json.dumps(run | {"format": 2}), "must have format 1; got 2"),
        ("", lambda run: json.dumps(run | {"rows": None}), "`rows` cannot be None"),
        ("", without("gpu"), "`gpu` is missing"),
        ("", without("sweep", 3, "us"), "`sweep[3].us` is missing"),
        ("", without("rows", 0, "spread_us", "ours"), "must have a positive time and a spread"),
        ("engine", without("rows", 0, "agreement", "stock"), "agreement.stock` is missing"),
        ("perplexity", without("model"), "`model` is missing"),
    ],
)
def test_a_damaged_file_is_named_in_one_line(kind, damage, message, tmp_path, monkeypatch):
    (path := tmp_path / "results" / kind / "gpu.json").parent.mkdir(parents=True)
    path.write_text(damage(results.load_all(options.REPORTS, kind)[0]))

    with pytest.raises(SystemExit, match=re.escape(message)) as stop:
        draw(monkeypatch, tmp_path)

    assert str(stop.value).startswith(str(path)) and "\n" not in str(stop.value)
    assert list(tmp_path.iterdir()) == [tmp_path / "results"]


def test_a_file_saved_by_an_editor_on_windows_reads_the_same(tmp_path):
    run = results.load_all(options.REPORTS)[0]
    text = json.dumps(run, indent=1).replace("\n", "\r\n")
    (path := tmp_path / f"{results.stem(run)}.json").write_text(text, encoding="utf-8-sig")

    assert results.load(path) == run
