import re
from pathlib import Path

import pytest

from benchmarks import plots, tables
from benchmarks.__main__ import GROUPS
from benchmarks.results import Figure, Results, Section

PAGE = Path(__file__).parents[2] / "docs/performance.md"


def section(**fields):
    return Section(machine="A machine", date="2026-12-26", **fields)


@pytest.mark.parametrize(
    ("details", "verdict"),
    [
        ({"at_most": 1}, "met"),
        ({"at_least": 2}, "missed"),
        ({"at_most": 1, "counts": False}, "missed"),
        ({"counts": False}, "does not count"),
    ],
)
def test_a_figure_meets_its_target_only_if_it_counts(details, verdict):
    assert Figure(name="p99", value=1, **details).verdict == verdict


def test_the_page_has_a_place_for_every_section_with_figures():
    headlines, *others = (names.split() for names in re.findall(r"<!-- bench: ([a-z ]+) -->", PAGE.read_text()))
    assert headlines == ["headlines", "of", *GROUPS["targets"]]
    assert set(GROUPS["others"]) <= {name for names in others for name in names}


def test_a_headline_stands_once_and_what_was_not_run_is_said(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- bench: headlines of cost zoo -->\n<!-- end -->\nWords.\n<!-- bench: cost -->\n<!-- end -->\n")
    figures = [Figure(name="CPU", value=0.5, at_most=0.6, headline=True), Figure(name="A peer", value=3)]
    results = Results(sections={"cost": section(figures=figures), "zoo": section(not_run="give --zoo.")})
    tables.rewrite(page, results, {}, {})
    first, second = page.read_text().split("Words.")
    assert [re.findall(r"^\| (\w.*?) \|", text, re.MULTILINE) for text in (first, second)] == [["CPU"], ["A peer"]]
    assert "`zoo` was not run to its end: give --zoo." in first


def test_rewriting_fills_the_places_that_were_run_and_keeps_the_rest(tmp_path):
    page = tmp_path / "page.md"
    places = [f"<!-- bench: {name} -->\nold {name}\n<!-- end -->\n" for name in ("latency", "cost", "overload")]
    page.write_text("Words.\n".join(places))
    tail = {"rate": 300, "load": 1, "p50": 2, "p99": 9, "undegraded": 0.9}
    levels = dict.fromkeys(("none", "truncated", "lightModel", "defaultScores", "refused"), 0.2)
    results = Results()
    results.sections["latency"] = section(figures=[Figure(name="p99", value=4, unit="×", at_most=3.5)], curve=[tail])
    results.sections["overload"] = section(
        curve=[{"load": load, "p99": 40, "deadline": 50} | levels for load in (50, 200)]
    )
    results.write(tmp_path / "results.json")
    pictures = plots.draw(Results.read(tmp_path / "results.json"), tmp_path)
    for _ in range(2):
        tables.rewrite(page, results, {"latency": "Latency", "overload": "Overload"}, pictures)
    text = page.read_text()
    assert text.count("| p99 | 4 × | ≤ 3.5 **missed** |") == 1
    assert (re.findall("old .*", text), text.count("Words.")) == (["old cost"], 2)
    assert [(tmp_path / link).exists() for link in re.findall(r"\]\((.*)\)", text)] == [True, True]
