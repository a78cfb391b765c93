"""The page of `tokenwire eval --report`, in Chromium."""

import random

import pytest

from tests.support.browser import DESKTOP, PHONE, scrolls_sideways
from tokenwire._cli.commands.evaluation.held_out import Answered
from tokenwire._cli.commands.evaluation.measure import Measure
from tokenwire._cli.commands.evaluation.page.document import write_page
from tokenwire._cli.commands.evaluation.report import Measured, build_report
from tokenwire._cli.rows.row import Row

MARKUP = "</title></style><img src=x onerror=alert(1)>&amp;<script>alert(1)</script>"
# Whatever has a box that leaves its plot's card.
MISPLACED = """[...document.querySelectorAll("figure svg :is(text, line, circle)")].filter(mark => {
    const [own, card] = [mark, mark.closest("figure")].map(each => each.getBoundingClientRect());
    return own.left < card.left || own.right > card.right || own.top < card.top || own.bottom > card.bottom;
}).map(mark => mark.outerHTML)"""


def show(page, folder, losses, count=30):
    draw, models = random.Random(0), []
    examples = [Answered(Row(n), "line", {"prompt": MARKUP + "x" * 150}, "gold") for n in range(count)]
    for name, loss in losses.items():
        figures = [{"exact_match": draw.random() > loss, "f1": draw.random() * 1e6} for _ in examples]
        measures = [Measure(loss * draw.uniform(2, 6), 4, each, MARKUP, MARKUP) for each in figures]
        models.append(Measured(name, name, measures))
    report = build_report(examples, models, {99: MARKUP}, {MARKUP: MARKUP}, "loss", 2)
    write_page(folder / "report.html", report, MARKUP)
    page.goto((folder / "report.html").as_uri())
    return report


def middle(locator):
    box = locator.evaluate("mark => mark.getBoundingClientRect().toJSON()")
    return (box["top"] + box["bottom"]) / 2, box["height"]


def test_the_marks_are_where_the_axis_puts_the_figures(page, tmp_path):
    losses = {"@base": 9, "run/checkpoint-50": 0.8, "run/checkpoint-100": 0.4, "run": 0.6}
    report = show(page, tmp_path, losses)
    assert page.locator("h3").all_inner_texts() == ["loss", "exact match", "f1"]
    assert "run/checkpoint-100 has the lowest loss on 30 examples." in page.inner_text(".verdict")
    assert f"@base, at {report.models[0].figures['loss'].value:.4f}, is off the scale" in page.inner_text(
        "figure"
    )
    for plot, name in zip(page.locator("figure").all(), report.is_rate, strict=True):
        assert plot.locator(".name").all_text_contents() == ["@base", "50", "100", "final"]
        low, *_, high = (float(t.replace("%", "e-2")) for t in plot.locator(".tick").all_text_contents())
        (bottom, _), (top, _) = middle(plot.locator(".grid").first), middle(plot.locator(".grid").last)
        scale = (bottom - top) / (high - low)
        for point, model in zip(plot.locator(".point").all(), report.models[name == "loss" :], strict=True):
            estimate = model.figures[name]
            assert middle(point.locator("circle"))[0] == pytest.approx(
                bottom - (estimate.value - low) * scale, abs=1
            )
            bar = (
                bottom - ((estimate.low + estimate.high) / 2 - low) * scale,
                (estimate.high - estimate.low) * scale,
            )
            assert middle(point.locator("line")) == pytest.approx(bar, abs=1)
        assert plot.locator(".best title").text_content().startswith("run/checkpoint-100: ")


@pytest.mark.parametrize(
    ("losses", "count"),
    [
        ({f"{'long/' * 20}checkpoint-{step}000": 1 / step for step in range(1, 41)}, 30),
        ({MARKUP: 0.5, "W" * 80: 0.6}, 2),
        ({"@base": 0}, 1),
    ],
)
def test_any_run_fits_any_width_and_its_text_stays_text(page, tmp_path, losses, count):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    show(page, tmp_path, losses, count)
    for size in (DESKTOP, PHONE):
        page.set_viewport_size(size)
        assert not scrolls_sideways(page)
        assert page.evaluate(MISPLACED) == []
    assert (requests, page.locator("img, script").count()) == ([page.url], 0)
    assert page.title() == f"Evaluation on {MARKUP}"
    assert page.locator("tbody th").all_inner_texts() == [*losses]
    page.click("summary")
    assert f"line 99: {MARKUP}" in page.inner_text("details")
    assert page.locator("dd", has_text=MARKUP).count() == (8 if len(losses) > 1 else 0)
