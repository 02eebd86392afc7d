"""The results as Markdown, for the terminal and for their places in docs/performance.md."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from benchmarks.results import Figure, Results, Section

_PLACE = re.compile(r"(<!-- bench: (headlines of )?([a-z ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def render(results: Results, titles: Mapping[str, str]) -> str:
    sections = {name: results.sections[name] for name in titles if name in results.sections}
    tables = {"Results": _table(sections, headline=True)}
    tables |= {titles[name]: _table({name: section}, headline=False) for name, section in sections.items()}
    return "\n".join(f"## {title}\n\n{table}" for title, table in tables.items() if table)


def rewrite(page: Path, results: Results, titles: Mapping[str, str], pictures: Mapping[str, Path]) -> None:
    """Fills each `<!-- bench: [headlines of] SECTION ... -->`, up to `<!-- end -->`.

    A place keeps its old figures until all of its sections have been run.
    """

    def fill(place: re.Match[str]) -> str:
        opening, headlines, names, closing = place.groups()
        if not results.sections.keys() >= set(names.split()):
            return place[0]
        sections = {name: results.sections[name] for name in names.split()}
        text = _table(sections, headline=bool(headlines))
        for name in () if headlines else sections:
            if picture := pictures.get(name):
                (page.parent / "images").mkdir(exist_ok=True)
                shutil.copyfile(picture, page.parent / "images" / picture.name)
                text += f"\n![{titles[name]}](images/{picture.name})\n"
        return f"{opening}\n{text}\n{closing}"

    page.write_text(_PLACE.sub(fill, page.read_text(encoding="utf-8")), encoding="utf-8")


def _table(sections: Mapping[str, Section], headline: bool) -> str:
    """Empty if there is nothing to say."""
    rows = [_row(each) for section in sections.values() for each in section.figures if each.headline == headline]
    gaps = [f"`{name}` stopped early: {section.error}" for name, section in sections.items() if section.error]
    gaps += [f"`{name}` was not run to its end: {each.not_run}" for name, each in sections.items() if each.not_run]
    if not rows:
        return "".join(f"{gap}\n" for gap in gaps)
    table = "\n".join(["| | Measured | Target | Detail |", "| --- | --- | --- | --- |", *rows])
    settings = " ".join(dict.fromkeys(f"{section.date}, {section.machine}." for section in sections.values()))
    steal = max(section.steal_percent for section in sections.values())
    source = f'`make bench ARGS="{" ".join(sections)}"`, {settings} CPU steal at most {steal:.1f}%.'
    return "\n\n".join([table, *gaps, source]) + "\n"


def _row(figure: Figure) -> str:
    verdict = "**missed**" if figure.verdict == "missed" else figure.verdict
    return f"| {figure.name} | {figure.measured} | {f'{figure.target} {verdict}'.strip()} | {figure.note} |"
