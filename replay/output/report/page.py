"""Renders a page with the Jinja templates."""

from dataclasses import replace
from functools import cache
from typing import Any

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from replay.output.page import Chart, Page, Table, TermExplainer
from replay.output.report.vega import build_legend, build_spec
from replay.version import VERSION


def render_report(page: Page, command: str | None = None) -> str:
    """Return a standalone file that embeds its styles, its data and Vega. `command` overrides `page.command`."""
    template = _create_environment().get_template("file.html")
    return template.render(_build_context(page), command=command or page.command, vega=_bundle_vega(), render_svg=None)


def render_notebook(page: Page) -> str:
    """Return a fragment with static SVG charts, since notebook viewers run no scripts."""

    def render_svg(chart: Chart) -> str:
        return vl_convert.vegalite_to_svg(build_spec(chart, width=720 if chart.wide else 340))

    return _create_environment().get_template("cell.html").render(_build_context(page), render_svg=render_svg)


def _build_context(page: Page) -> dict[str, Any]:
    explainer, answer = TermExplainer(page), page.answer
    texts = [answer.sentence, answer.conclusion.reason if answer.conclusion else ""]
    terms = explainer.pop_definitions([*texts, *(f"{figure.label} {figure.detail}" for figure in answer.key_figures)])
    sections = []
    for section in page.sections:
        charts = [chart for chart in section.charts if chart.points]
        section = replace(section, charts=charts, tables=list(filter(None, section.tables)))
        if charts or section.tables or section.notes:
            texts = [section.title, section.lead, *section.iter_texts()]
            for chart in charts:
                texts += [chart.title, chart.caption, *{point.series for point in chart.points}]
            sections.append((section, explainer.pop_definitions(texts)))
    return {"version": VERSION, "page": page, "terms": terms, "sections": sections}


def _classify_width(table: Table) -> str:
    """Return the CSS class that sets the page width below which each row becomes a card, so that none is clipped."""
    columns = zip(table.headers, *table.rows, strict=True)
    width = sum(min(max(*map(len, [*header.split(), *cells]), 0), 24) + 3 for header, *cells in columns)
    return "small" if width <= 38 else "medium" if width <= 72 else "large" if width <= 110 else "extra-large"


@cache
def _bundle_vega() -> str:
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("replay.output.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.globals.update(classify_width=_classify_width, build_legend=build_legend, build_spec=build_spec)
    return environment
