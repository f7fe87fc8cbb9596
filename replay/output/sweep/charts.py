"""A sweep's charts. Each plots at most `max_count` settings, and its caption says if some are omitted."""

from collections.abc import Iterator, Sized
from dataclasses import replace

from replay.experiments.sweep.decisions import get_relative_withheld_share, get_reportable_change, rank_alternatives
from replay.experiments.sweep.schema import ComparisonGroup, MaxLossChoice, Objective, SweepResult, format_settings
from replay.formats import format_estimate, format_number, format_share
from replay.metrics.registry import METRICS
from replay.metrics.schema import MIN_CLICKS, Comparison, Estimate
from replay.output.comparison import format_title
from replay.output.page import BLUE, GLOSSARY, GREEN, GREY, ORANGE, PALETTE, Axis, Chart, Mark, Point
from replay.output.sweep.phrases import format_percent, pair_objective
from replay.results.decision import select_cost_metric

type Datum = tuple[Estimate | None, str]  # the plotted value, and its text in the tooltip
_WITHHELD_AXIS = Axis("ads withheld", "share", zero=True)
_ZOOM_RATIO = 3  # to the limit; a rule that loses half of the revenue would flatten the range that decides
_PASSED, _FAILED, _HELD_OUT = "within the limit", "over the limit", "the choice, on the other half"


def iter_group_charts(group: ComparisonGroup, margin: float, max_count: int) -> Iterator[Chart]:
    """The setting with the most values is the axis, and each combination of the other settings is a series."""
    candidates = group.standings
    if group.best is None or len(candidates) < 2 or (group.delivery and not group.has_equal_volume):
        return
    best, chosen = candidates[group.best], None if group.cheapest is None else candidates[group.cheapest]
    axis_name = max(best.vary, key=lambda name: len({row.vary[name] for row in candidates}))

    def format_series(settings: dict[str, str]) -> str:
        return format_settings({name: value for name, value in settings.items() if name != axis_name})

    series = list(dict.fromkeys(format_series(row.vary) for row in [best, chosen or best, *candidates]))[: len(PALETTE)]
    rows = [row for row in candidates if format_series(row.vary) in series][:max_count]

    def build_chart(title: str, caption: str, y: Axis, data: list[Datum], marks: list[Mark], has_ring: bool) -> Chart:
        points = []
        for row, (datum, text) in zip(rows, data, strict=True):
            if datum:
                point = Point(row.vary[axis_name], datum.value, datum.low, datum.high, format_series(row.vary))
                ring = "chosen" if has_ring and row is chosen else ""
                points.append(replace(point, tooltip=row.vary | {title: text}, ring=ring))
        caption += _describe_truncation(rows, candidates)
        if any(row.vary[axis_name][:1].isdigit() for row in rows):  # a line between categories would mean nothing
            return Chart(title, caption, Axis(axis_name, "label"), y, points, "lines", marks)
        points = [replace(point, x=point.y, y=point.x) for point in points]
        return Chart(title, caption, y, Axis("", "label"), points, "dots", [replace(mark, axis="x") for mark in marks])

    for objective in _select_objectives(group):
        metric, marks = METRICS[objective], [Mark("y", 0)]
        has_margin = chosen is not None and objective == group.by
        if has_margin:
            bound = margin if objective == "ne" else -margin
            marks.append(Mark("y", 0, bound, f"within {format_percent(margin)}", GREEN))
        changes = [get_reportable_change(objective, row.against_best) for row in rows]
        if any(changes):
            data = [
                _build_datum(0, "the reference") if row is best else (change, format_estimate(change))
                for row, change in zip(rows, changes, strict=True)
            ]
            caption = f"{metric.description} The reference is {format_settings(best.vary)}. Bars are 95% intervals."
            y = Axis("change against the reference", "change")
            yield build_chart(format_title(metric), caption, y, data, marks, has_margin)
        if objective == "ne":
            data = [_build_datum(row.calibration, format_number(row.calibration, 3)) for row in rows]
            yield build_chart("Calibration", GLOSSARY["calibration"], Axis("calibration"), data, [Mark("y", 1)], False)


def _select_objectives(group: ComparisonGroup) -> list[Objective]:
    objectives: list[Objective] = [group.by] if group.delivery else [group.by, "ne"]
    if any(candidate.show_rate != 1 for candidate in group.standings):
        objectives += pair_objective("ctr", group.standings[rank_alternatives(group)[0]].against_best)
    return list(dict.fromkeys(objectives))


def _build_datum(value: float | None, text: str) -> Datum:
    """Return a datum without an interval."""
    return None if value is None else Estimate(value=value, low=None, high=None), text


def _describe_truncation(plotted: Sized, available: Sized) -> str:
    return f" {len(plotted)} of {len(available):,} settings are drawn." if len(plotted) < len(available) else ""


def iter_tradeoff_charts(result: SweepResult, max_count: int) -> Iterator[Chart]:
    """Plot each policy's changes against the baseline, by the share of ads that it withholds."""
    curves = result.tradeoff
    available = [
        (curve, point)
        for curve in curves
        for point in curve.points
        if result.runs[point.run].result.arms[curve.arm].clicks >= MIN_CLICKS
    ]
    rows, has_series = available[:max_count], len(curves) <= len(PALETTE)
    parameter_count = sum("policy." in name for name in result.varied)  # two parameters do not lie along one line
    has_lines = has_series and parameter_count < 2 and any(len(curve.points) != 1 for curve in curves)

    def build_chart(title: str, caption: str, y: Axis, data: list[Datum]) -> Chart:
        points = []
        for (curve, point), (datum, text) in zip(rows, data, strict=True):
            if datum:
                x, series = 1 - point.show_rate, curve.name if has_series else ""
                tooltip = result.runs[point.run].vary | {"withheld": format_share(x), title: text}
                points.append(Point(x, datum.value, datum.low, datum.high, series, tooltip))
        caption += f" At any one share of ads, higher is better.{_describe_truncation(rows, available)}"
        return Chart(f"{title} by ads withheld", caption, _WITHHELD_AXIS, y, points, "lines" if has_lines else "dots")

    if not any(point.ctr_lift for _, point in rows):  # there is no baseline to compare with
        data = [_build_datum(point.clicks_kept, format_share(point.clicks_kept)) for _, point in rows]
        yield build_chart("Clicks kept", "Of those that showing every ad brings.", Axis("clicks kept", "share"), data)
        data = [_build_datum(point.ctr, format_share(point.ctr)) for _, point in rows]
        yield build_chart("CTR", METRICS["ctr"].description, Axis("CTR", "share"), data)
        return
    y = Axis(f"change against {result.runs[0].result.scenario.arms[0]}", "change", zero=True)
    for metric in (METRICS[select_cost_metric(*(point for _, point in rows))], METRICS["ctr"]):
        changes = [metric.get_change(point) for _, point in rows]
        data = [(change, format_estimate(change)) for change in changes]
        yield build_chart(format_title(metric), f"{metric.description} Bars are 95% intervals.", y, data)


def iter_frontier_charts(choice: MaxLossChoice, group: ComparisonGroup, max_count: int) -> Iterator[Chart]:
    """Plot every setting on the half of the users that made the choice, and the chosen one on the held-out half."""
    label, limit = METRICS[group.by].label, choice.max_loss

    def build_point(index: int, comparison: Comparison, change: Estimate, series: str) -> Point:
        loss, x = change.scale(-1), get_relative_withheld_share(comparison)
        tooltip = group.standings[index].vary | {"withheld": format_share(x), label: format_estimate(change)}
        if series == _HELD_OUT:
            return Point(x, loss.value, loss.low, loss.high, series, tooltip)
        return Point(x, loss.value, series=series, tooltip=tooltip, ring="chosen" if index == choice.chosen else "")

    available = [
        build_point(index, trial, change, _PASSED if choice.within_limit[index] else _FAILED)
        for index, trial in enumerate(choice.trials)
        if (change := get_reportable_change(group.by, trial))
    ]
    points = sorted(available, key=lambda point: (not point.ring, abs(float(point.y or 0) - limit)))[:max_count]
    caption = "Each dot is a setting, on the half of the users that chose. Lower and further right is better."
    caption += _describe_truncation(points, available)
    if choice.chosen is not None and choice.held_out and (change := get_reportable_change(group.by, choice.held_out)):
        points.append(build_point(choice.chosen, choice.held_out, change, _HELD_OUT))
    y, colours = Axis(f"{label} lost", "share", zero=True), {_PASSED: BLUE, _FAILED: GREY, _HELD_OUT: ORANGE}
    marks = [Mark("y", limit, label=f"the limit, {format_percent(limit)}")]
    chart = Chart(f"Ads withheld against {label} lost", caption, _WITHHELD_AXIS, y, points, "dots", marks, colours)
    yield chart
    zoom_limit = _ZOOM_RATIO * limit
    zoomed = [point for point in points if point.series == _HELD_OUT or float(point.y or 0) <= zoom_limit]
    if 1 < len(zoomed) < len(points):
        caption = f"The settings that lose at most {format_percent(zoom_limit)}. The bar is the choice's 95% interval."
        yield replace(chart, title="Near the limit", caption=caption, points=zoomed)
