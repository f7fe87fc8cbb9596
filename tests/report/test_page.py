"""Every type of page, rendered in a browser."""

import re
from contextlib import contextmanager
from dataclasses import replace

import pytest

from replay.api.report import build_result_page
from replay.formats import escape_controls
from replay.output.page import GLOSSARY, Answer, Axis, Chart, Page, Point, Section
from replay.output.report.page import render_notebook, render_report
from tests.report.results import RESULT_FACTORIES, UNSAFE_NAMES, run_inspection, run_replay, run_sweep

POINT_SELECTOR = ".role-mark > [aria-label]"
# Returns the elements that overflow the page or their container, and the chart labels that are clipped or overlap.
FIND_CLIPPED_JS = """() => {
  const boxes = new Map();
  const getBox = (node) => boxes.get(node) ?? boxes.set(node, node.getBoundingClientRect()).get(node);
  const clipped = [...document.querySelectorAll("main *:not(svg *)")].filter(
    (node) => getBox(node).right > innerWidth || (node.clientWidth && node.scrollWidth > node.clientWidth + 1));
  for (const svg of document.querySelectorAll(".chart svg")) {
    const texts = [...svg.querySelectorAll("text")].filter((node) => node.getAttribute("opacity") !== "0");
    const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 2
      && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
    clipped.push(...texts.filter((node) => getBox(node).left < getBox(svg).left - 1
      || getBox(node).right > getBox(svg).right + 1
      || texts.some((other) => other !== node && overlap(getBox(node), getBox(other)))));
  }
  return clipped.map((node) => node.outerHTML.slice(0, 300));
}"""
GET_BRIGHTNESS_JS = (
    r"(node, key) => getComputedStyle(node)[key].match(/\d+/g).slice(0, 3).reduce((a, b) => a + +b, 0) / 3"
)


@pytest.fixture(scope="module")
def mobile_context(browser):
    options = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "color_scheme": "dark"}
    with browser.new_context(offline=True, **options) as context:
        yield context


@pytest.fixture
def open_report(mobile_context, tmp_path):
    @contextmanager
    def open_page(page_model, command=None):
        """Yield the rendered page. On exit, assert that it logged nothing and requested no other URL."""
        path = tmp_path / "report.html"
        path.write_text(render_report(page_model, command), encoding="utf-8")
        errors, requests = [], []
        with mobile_context.new_page() as page:
            page.on("console", lambda message: errors.append(message.text))
            page.on("pageerror", lambda error: errors.append(str(error)))
            page.on("request", lambda request: requests.append(request.url))
            page.goto(path.as_uri())
            page.wait_for_selector("body.rendered")
            yield page
        assert errors == []
        assert requests == [path.as_uri()]

    return open_page


def tap_for_tooltip(page, element):
    """Tap `element`, assert that its tooltip is within the viewport, and return the tooltip's text."""
    element.scroll_into_view_if_needed()
    box = element.bounding_box()
    page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    tooltip = page.wait_for_selector("#tooltip")
    assert 0 <= tooltip.bounding_box()["x"] <= 360 - tooltip.bounding_box()["width"]
    return tooltip.text_content()


@pytest.mark.parametrize("kind", RESULT_FACTORIES)
def test_offline_on_a_narrow_dark_screen_nothing_is_clipped_and_charts_have_tooltips(open_report, kind):
    page_model = build_result_page(RESULT_FACTORIES[kind]())
    charts = [chart for section in page_model.sections for chart in section.charts if chart.points]
    with open_report(build_result_page(RESULT_FACTORIES[kind]())) as page:
        assert page.text_content("h1") == page_model.answer.sentence
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate(FIND_CLIPPED_JS) == []
        assert page.locator("body").evaluate(GET_BRIGHTNESS_JS, "backgroundColor") < 40
        assert page.locator("figure h3").all_text_contents() == [chart.title for chart in charts]
        for chart, element in zip(charts, page.locator(".chart").all(), strict=True):
            assert not re.search("NaN|undefined", element.inner_html())
            assert element.locator("text").first.evaluate(GET_BRIGHTNESS_JS, "fill") > 200
            labels = {point.x for point in chart.points if chart.x.unit == "label"}
            labels |= {point.y for point in chart.points if chart.y.unit == "label"}
            visible_labels = element.locator(".role-axis-label text:not([opacity='0'])").all_text_contents()
            assert {"".join(escape_controls(label).split()) for label in labels} <= {
                "".join(text.split()) for text in visible_labels
            }
        for element in page.locator(".chart").all()[:2]:
            point = element.locator(POINT_SELECTOR).last
            assert tap_for_tooltip(page, point) in element.locator(POINT_SELECTOR).evaluate_all(
                "all => all.map(node => node.ariaLabel)"
            )


def test_a_tap_on_a_ringed_point_opens_its_tooltip_and_a_tap_elsewhere_closes_it(open_report):
    points = [
        Point(f"setting number {n}", n, tooltip={"rank": str(n)}, ring="chosen" if n == 5 else "") for n in range(9)
    ]
    chart = Chart("Ranks", "", Axis("setting", "label"), Axis("rank"), points)
    with open_report(Page("sweep", "", Answer("An answer."), [Section("All", charts=[chart])])) as page:
        assert page.evaluate(FIND_CLIPPED_JS) == []
        assert tap_for_tooltip(page, page.locator(".role-mark.mark-symbol").last.locator("path")) == "rank: 5"
        page.locator("h1").tap()
        assert page.is_hidden("#tooltip")


def test_a_drill_is_charted_against_the_run_without_the_fault(open_report):
    page_model = build_result_page(RESULT_FACTORIES["drill"]())
    with open_report(replace(page_model, sections=page_model.sections[:1])) as page:
        first = page.locator("figure").first
        assert {"with the fault", "without it", "fault", "guard trips"} <= set(first.locator("li").all_inner_texts())
        assert first.locator(".role-mark.mark-rect > path").count() == 1
        page.emulate_media(color_scheme="light")
        assert page.locator("body").evaluate(GET_BRIGHTNESS_JS, "backgroundColor") == 255
        assert first.locator("text").first.evaluate(GET_BRIGHTNESS_JS, "fill") < 60


def test_each_term_is_explained_once_in_the_section_that_first_uses_it(open_report):
    with open_report(build_result_page(run_replay())) as page:
        section_texts = page.locator("header, section").all_inner_texts()
    for term in ("NE", "calibration", "coverage", "window"):
        first = next(text for text in section_texts if re.search(rf"\b{term}\b", text))
        assert [text for text in section_texts if GLOSSARY[term] in text] == [first]


@pytest.mark.parametrize(
    "create_result",
    [
        lambda: run_replay("unsafe_names"),
        lambda: run_inspection("unsafe_names"),
        lambda: run_sweep("unsafe_names", window="1m,1h"),
    ],
)
def test_column_names_and_the_command_are_escaped(open_report, create_result):
    command = f"adreplay replay --log '{UNSAFE_NAMES[0]}  <!-- .csv'"
    with open_report(build_result_page(create_result()), command) as page:
        assert page.locator("#injected").count() == 0
        assert all(name in page.text_content("main") for name in UNSAFE_NAMES)
        assert page.text_content("pre") == command


def test_a_column_name_is_escaped_in_charts_tooltips_and_notebooks(open_report, mobile_context):
    result = run_replay("unsafe_names", arms="static")
    with open_report(build_result_page(result)) as page:
        assert UNSAFE_NAMES[0] in tap_for_tooltip(
            page, page.locator(".role-mark.mark-rect > path[aria-label*=injected]")
        )
        assert set(UNSAFE_NAMES[1:5]) <= set(page.locator(".role-axis-label text").all_text_contents())
    with mobile_context.new_page() as page:
        page.set_content(f"<h1 id='host'>The notebook</h1>{render_notebook(build_result_page(result))}")
        assert page.locator("#injected, script").count() == 0
        assert set(UNSAFE_NAMES[1:5]) <= set(page.locator(".role-axis-label text").all_text_contents())
        assert page.locator("#host").evaluate("host => getComputedStyle(host).fontSize") == "32px"
