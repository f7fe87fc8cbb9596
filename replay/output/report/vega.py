"""Builds Vega-Lite specs. User-supplied text goes only into data and titles, never into a field or an expression."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, cycle
from typing import Any

from replay.formats import escape_controls, format_seconds
from replay.output.page import PALETTE, TEXT_COLOUR, Axis, Chart, Coordinate, Point

Spec = dict[str, Any]

_NUMBER_FORMATS = {"number": ",~f", "share": ".3~%", "change": "+.3~%"}
_TIME_FORMATS = {"seconds": "%H:%M:%S", "minutes": "%H:%M", "hours": "%H:%M"}
_TICK_SECONDS = (0.1, 1, 10, 60, 600, 3600, 6 * 3600, 86_400, 7 * 86_400, 30 * 86_400)
_MAX_DOTTED_POINTS = 30  # a line with fewer points also shows a dot at each
_LABEL_WIDTH, _MAX_LABEL_LENGTH = 25, 70
_LABEL_ORIENTATION = {"labelAngle": (270, 0), "labelAlign": ("right", "center"), "labelBaseline": ("middle", "top")}
_CONFIG = {
    "background": None,
    "font": "system-ui, sans-serif",
    "view": {"stroke": None},
    "axis": {"domain": False, "ticks": False, "gridColor": TEXT_COLOUR, "gridOpacity": 0.1, "labelPadding": 6}
    | {"labelColor": TEXT_COLOUR, "labelOpacity": 0.8, "labelFontSize": 11, "labelSeparation": 8, "labelLimit": 0}
    | {"titleColor": TEXT_COLOUR, "titleOpacity": 0.8, "titleFontSize": 11, "titleFontWeight": "normal"},
    "axisQuantitative": {"tickCount": 4, "labelExpr": "datum.value ? datum.label : replace(datum.label, '+', '')"},
    "line": {"strokeWidth": 1.75, "strokeJoin": "round"},
    "locale": {"number": {"decimal": ".", "thousands": ",", "grouping": [3], "currency": ["", ""], "minus": "-"}},
}


@dataclass(frozen=True)
class LegendEntry:
    """An entry of a legend. Legends are HTML, since Vega's do not wrap on a narrow page."""

    label: str
    colour: str
    shape: str = "line"


def build_legend(chart: Chart) -> list[LegendEntry]:
    shape = "line" if chart.style == "lines" else "dot"
    entries = [LegendEntry(series, colour, shape) for series, colour in _assign_colours(chart).items() if series]
    entries += [LegendEntry(mark.label, mark.colour, "rule" if mark.end is None else "band") for mark in chart.marks]
    entries += [LegendEntry(point.ring, TEXT_COLOUR, "ring") for point in chart.points]
    return [entry for entry in dict.fromkeys(entries) if entry.label]


def build_spec(chart: Chart, width: int | str = "container") -> Spec:
    colours = _assign_colours(chart)
    rows = [_build_row(chart, point, list(colours).index(point.series)) for point in chart.points]
    encodings = {"x": _encode_axis("x", chart.x, rows), "y": _encode_axis("y", chart.y, rows)}
    height = 170 if chart.wide else 220
    if chart.y.unit == "label":
        labels = Counter(row["y"] for row in rows)
        lines = max(label.count("\n") + 1 for label in labels)
        height = len(labels) * (14 + 12 * max(lines, min(max(labels.values()), 4)))
    return {
        "description": escape_controls(chart.title),
        "width": width,
        "height": height,
        "autosize": {"type": "fit-x", "contains": "padding"},
        "config": _CONFIG,
        "data": {"values": rows},
        "layer": [*_iter_mark_layers(chart, encodings), *_iter_data_layers(chart, encodings, rows)],
    }


def _build_row(chart: Chart, point: Point, series: int) -> Spec:
    lines = [point.series, *(f"{key}: {text}" for key, text in point.tooltip.items())]
    tooltip = "\n".join(escape_controls(line) for line in lines if line)
    x, y = _encode_coordinate(point.x, chart.x), _encode_coordinate(point.y, chart.y)
    row = {"x": x, "y": y, "series": series, "tooltip": tooltip}
    row |= {} if point.low is None else {"low": point.low, "high": point.high}
    return row | ({"ring": True} if point.ring else {})


def _assign_colours(chart: Chart) -> dict[str, str]:
    unused = chain((colour for colour in PALETTE if colour not in chart.colours.values()), cycle(PALETTE))
    names = dict.fromkeys(point.series for point in chart.points)
    return {name: chart.colours.get(name) or (next(unused) if name else TEXT_COLOUR) for name in names}


def _encode_coordinate(value: Coordinate | None, axis: Axis) -> Coordinate | None:
    if axis.unit == "label":
        label, half = escape_controls(str(value)), _MAX_LABEL_LENGTH // 2
        label = label if len(label) <= _MAX_LABEL_LENGTH else f"{label[:half]}…{label[-half:]}"
        return "\n".join(textwrap.wrap(label, _LABEL_WIDTH))
    if not isinstance(value, float | int):
        return value
    # A log scale has no zero. Five digits are finer than a pixel, and keep the page small.
    return float(f"{max(value, _TICK_SECONDS[0]) if axis.unit == 'seconds' else value:.5g}")


def _encode_axis(channel: str, axis: Axis, rows: list[Spec]) -> Spec:
    field_type = "quantitative"
    scale: Spec = {"zero": axis.zero, "padding": 8 if channel == "x" and not axis.zero else 0}
    ticks: Spec = {"format": _NUMBER_FORMATS.get(axis.unit), "labelOverlap": True}
    if axis.unit == "number" and all((row[channel] or 0) % 1 == 0 for row in rows):
        ticks["tickMinStep"] = 1
    elif axis.unit == "time":
        field_type, scale = "temporal", {"type": "utc"}
        formats = dict.fromkeys(("date", "week", "month"), "%b %d") | _TIME_FORMATS
        ticks |= {"format": formats, "grid": False, "ticks": True, "tickCount": {"expr": "ceil(width / 90)"}}
    elif axis.unit == "seconds":
        scale = {"type": "log", "nice": False, "padding": 8}
        names = " : ".join(f"datum.value == {tick} ? '{format_seconds(tick)}'" for tick in _TICK_SECONDS)
        ticks |= {"values": _TICK_SECONDS, "tickCount": 99, "labelExpr": f"{names} : ''"}
    elif axis.unit == "label":
        labels = list(dict.fromkeys(row[channel] for row in rows))
        field_type, scale = "nominal", {"domain": labels}
        ticks = {"labelExpr": r"split(datum.label, '\n')", "labelOverlap": False}
        if channel == "x":  # rotate labels that would overlap, so that none is dropped
            is_crowded = f"width < {len(labels) * (7 * min(max(map(len, labels)), _LABEL_WIDTH) + 4)}"
            for key, (vertical, horizontal) in _LABEL_ORIENTATION.items():
                ticks[key] = {"expr": f"{is_crowded} ? {vertical!r} : {horizontal!r}"}
    title = escape_controls(axis.title) or ("time (UTC)" if axis.unit == "time" else None)
    return {"field": channel, "type": field_type, "title": title, "scale": scale, "axis": ticks}


def _iter_mark_layers(chart: Chart, encodings: dict[str, Spec]) -> Iterator[Spec]:
    for name, axis in (("x", chart.x), ("y", chart.y)):
        for is_band in (True, False):
            rows = []
            for mark in chart.marks:
                if mark.axis == name and (mark.end is not None) == is_band:
                    start, end = _encode_coordinate(mark.start, axis), _encode_coordinate(mark.end, axis)
                    rows.append({name: start, "end": end, "colour": mark.colour})
            if rows:
                shape = {"type": "rect", "opacity": 0.18} if is_band else {"type": "rule", "strokeDash": [4, 3]}
                encoding = {name: encodings[name], "color": {"field": "colour", "scale": None}}
                encoding |= {f"{name}2": {"field": "end"}} if is_band else {}
                yield {"data": {"values": rows}, "mark": shape | {"aria": False}, "encoding": encoding}


def _iter_data_layers(chart: Chart, encodings: dict[str, Spec], rows: list[Spec]) -> Iterator[Spec]:
    value_channel, cross_channel = ("x", "y") if chart.y.unit == "label" else ("y", "x")
    colours = list(_assign_colours(chart).values())
    series: Spec = {"field": "series", "type": "nominal"}
    scale: Spec = {"domain": list(range(len(colours)))}
    shared = encodings | {"color": series | {"scale": scale | {"range": colours}, "legend": None}}
    has_intervals = any("low" in row for row in rows)
    has_overlap = len({row[cross_channel] for row in rows}) < len(rows)
    if has_intervals and has_overlap and encodings[cross_channel]["type"] == "nominal":
        padding = len(colours) if cross_channel == "x" else 1
        shared[f"{cross_channel}Offset"] = series | {"scale": scale | {"padding": padding}}

    def build_layer(mark: str, encoding: Spec, **style: Any) -> Spec:
        return {"mark": {"type": mark, "aria": False} | style, "encoding": shared | encoding}

    is_dotted = chart.style == "dots" or len(rows) < _MAX_DOTTED_POINTS * len(colours)
    if has_intervals:
        interval = {value_channel: encodings[value_channel] | {"field": "low"}, f"{value_channel}2": {"field": "high"}}
        if is_dotted:
            yield build_layer("rule", interval, strokeWidth=2, opacity=0.55)
        else:
            yield build_layer("area", interval, opacity=0.15)
    if chart.style == "lines":
        yield build_layer("line", {})
    # The page's script shows the description of the nearest point as a tooltip.
    description = {"description": {"field": "tooltip"}}
    if chart.style == "bars":
        yield build_layer("bar", description | {value_channel: encodings[value_channel] | {"stack": None}}, aria=True)
    else:
        size = 60 if chart.style == "dots" else 30 if is_dotted else 4
        yield build_layer("circle", description, aria=True, opacity=1, size=size)
    if any("ring" in row for row in rows):
        rings = build_layer("point", {"color": {"value": TEXT_COLOUR}}, size=220)
        yield rings | {"transform": [{"filter": "datum.ring"}]}
