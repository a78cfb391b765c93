"""Lays out the page: the verdict, a plot of each figure, the table and some examples."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from tokenwire._cli import failures
from tokenwire._cli.commands.evaluation import view
from tokenwire._cli.commands.evaluation.page.elements import element
from tokenwire._cli.commands.evaluation.page.plot import plot
from tokenwire._cli.commands.evaluation.report import Report, spelled

_POLICY = {
    "http-equiv": "Content-Security-Policy",
    "content": "default-src 'none'; style-src 'unsafe-inline'",
}
_MOST_CAUSES = 100


def write_page(path: Path, report: Report, source: str) -> None:
    title = f"Evaluation on {source}"
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", **_POLICY),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", title),
        element("style", files(__package__).joinpath("static/style.css").read_text()),
    )
    page = element("html", head, element("body", element("h1", title), *_sections(report)), lang="en")
    with failures.writing(path):
        text = tostring(page, "unicode", method="html")
        path.write_text(f"<!doctype html>\n{text}\n", "utf-8", "backslashreplace")


def _sections(report: Report) -> Iterator[Element]:
    verdict = [element("p", line) for line in view.winner_lines(report)]
    if comparison := report.comparison:
        leads = (element("li", line) for line in view.lead_lines(report, comparison))
        verdict += [element("p", view.verdict(comparison)), element("ul", *leads)]
    yield element("section.verdict", *verdict)
    causes = [f"{each['model']}: {each['cause']}" for each in report.failed]
    causes += [f"{report.unit} {each['line']}: {each['cause']}" for each in report.left_out]
    if causes:
        summary = element("summary", f"Models and examples that are left out: {len(causes)}")
        yield element("details", summary, element("ul", *(element("li", c) for c in causes[:_MOST_CAUSES])))
    yield element("h2", "By checkpoint")
    yield element("p.faint", "A bar is a 95% interval, and the best model is orange.")
    yield element("section.plots", *(plot(report, figure) for figure in report.is_rate))
    yield element("section.scrolls", _table(report), tabindex="0")
    if comparison:
        yield element("h2", "Where the best two differ most")
        for difference in comparison.differences:
            rows = (
                (element("dt", element("b", whose), element("span.faint", figures)), element("dd", text))
                for whose, figures, text in view.example_rows(report, difference)
            )
            yield element("dl", *(part for row in rows for part in row))


def _table(report: Report) -> Element:
    titles = (element("th", title, scope="col") for title in ("model", *map(spelled, report.is_rate)))
    rows = []
    for model in report.models:
        figures = (view.written(model.figures.get(name), is_rate) for name, is_rate in report.is_rate.items())
        cells = (element("td", value, element("div.faint", bounds)) for value, bounds in figures)
        name = element("th", model.name, scope="row")
        rows.append(element("tr.best" if model.name == report.best else "tr", name, *cells))
    return element("table", element("thead", element("tr", *titles)), element("tbody", *rows))
