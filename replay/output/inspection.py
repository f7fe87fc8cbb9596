"""The page of `inspect`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from math import ceil

from replay.formats import (
    MISSING,
    format_count,
    format_plural,
    format_seconds,
    format_share,
    format_timestamp,
    join_names,
)
from replay.output.comparison import build_delay_chart
from replay.output.descriptions import build_log_notes, describe_fatigue, explain_few_clicks, iter_fatigue_charts
from replay.output.page import Answer, Axis, Chart, Conclusion, KeyFigure, Page, PageNote, Point, Section, Table
from replay.results.inspection import MIN_IMPRESSIONS, Analysis, ClickRate, Inspection, TrafficPeriod
from simulator.durations import SECOND, format_time, parse_time

_MAX_COLUMNS = 300
_MIN_CLICKS_PER_PERIOD = 5  # on average, for a chart of CTR over time
_MAX_PERIODS = 14
_ROUND_STEPS_SECONDS = (60, 600, 3600, 21_600, 86_400, 172_800, 604_800)


def build_inspection_page(result: Inspection) -> Page:
    traffic_lead = f"Each point covers {format_seconds(result.period_seconds)}."
    sections = [
        Section("The log", notes=build_log_notes(result.log)),
        Section("How it was read", tables=[_build_columns_table(result).truncate(_MAX_COLUMNS)]),
        Section("Over time", traffic_lead, _iter_traffic_charts(result), [_build_traffic_table(result)]),
        _build_delay_section(result),
        _build_behaviour_section(result),
    ]
    if result.fatigue and result.has_enough_clicks:
        note = PageNote("Fatigue", " ".join(describe_fatigue(result.fatigue)))
        sections.append(Section("Fatigue", charts=iter_fatigue_charts(result.fatigue), notes=[note]))
    subject = f"a log in the {result.log.format} format"
    return Page("inspect", subject, _build_answer(result), sections, "adreplay inspect --log YOUR_LOG")


def _build_answer(result: Inspection) -> Answer:
    log, ctr = result.log, format_share(result.overall.ctr)
    sentence = (
        f"{format_plural(log.impressions, 'impression')} from {format_timestamp(log.start)} to "
        f"{format_timestamp(log.end)} UTC, with {format_plural(log.clicks, 'click')}, for a CTR of {ctr}."
    )
    if result.questions:
        return Answer(sentence, Conclusion("inconclusive", " ".join(result.questions), "Not ready to replay"))
    if not result.has_enough_clicks:
        return Answer(sentence, Conclusion("inconclusive", explain_few_clicks(log), "Too few clicks to replay"))
    values = {"impressions": format_count(log.impressions), "users": format_count(log.users), "CTR": ctr}
    key_figures = [KeyFigure(value, label) for label, value in values.items()]
    if result.delays and log.click_times == "logged":
        window = format_window(result.delays.needed[1].window_seconds)
        sentence += f" A window of {window} joins 95% of the clicks."
        value = f"{window[:-1]} min" if window.endswith("m") else window  # beside counts, 11.6m reads as millions
        key_figures.append(KeyFigure(value, "window", "for 95% of the clicks"))
    return Answer(sentence, key_figures=key_figures)


def _build_columns_table(result: Inspection) -> Table:
    left_out, rows = result.log.left_out, []
    for column in result.columns:
        if roles := ["left out" if role == "feature" and column.name in left_out else role for role in column.used_as]:
            rows.append((column.name, ", ".join(roles), column.read_as))
    footnotes = [f"{name} is left out: {reason}." for name, reason in left_out.items()]
    if unused := [column.name for column in result.columns if not column.used_as]:
        footnotes.append(f"Not used: {join_names(unused)}.")
    return Table(("column", "used as", "read as"), rows, footnotes, 3, f"Columns ({result.log.format} format)")


def _iter_traffic_charts(result: Inspection) -> Iterator[Chart]:
    volume_points, ctr_points = [], []
    for period in result.traffic:
        tooltip = {"from": format_timestamp(period.time)} | _format_rate(period)
        volume_points.append(Point(period.time, period.impressions, tooltip=tooltip))
        if period.has_enough_impressions:
            point = Point(period.time, period.ctr, period.low, period.high, tooltip=tooltip)
            ctr_points.append(Point(period.time, None) if period.low is None else point)
    yield Chart("Impressions", "", Axis(unit="time"), Axis("impressions", zero=True), volume_points, wide=True)
    if result.has_enough_clicks and result.log.clicks >= _MIN_CLICKS_PER_PERIOD * len(result.traffic):
        yield Chart("CTR", "With its 95% interval.", Axis(unit="time"), Axis("CTR", "share"), ctr_points, wide=True)


def _build_traffic_table(result: Inspection) -> Table:
    """Sum adjacent periods into at most `_MAX_PERIODS` rows, with a round step if there is one."""

    def floor_time_us(period: TrafficPeriod, step: float) -> int:
        return int(parse_time(period.time) / SECOND // step * step) * SECOND

    steps: list[float] = [step for step in _ROUND_STEPS_SECONDS if step % result.period_seconds == 0]
    steps += [result.period_seconds * 2**power for power in range(30)]
    step = next(step for step in steps if len({floor_time_us(row, step) for row in result.traffic}) <= _MAX_PERIODS)
    rows, footnotes = [], []
    for start_us, periods in groupby(result.traffic, lambda period: floor_time_us(period, step)):
        impressions, clicks = map(sum, zip(*((period.impressions, period.clicks) for period in periods), strict=True))
        ctr = clicks / impressions if impressions >= MIN_IMPRESSIONS and result.has_enough_clicks else None
        start = format_timestamp(format_time(start_us))
        rows.append((start, format_count(impressions), format_count(clicks), format_share(ctr)))
    if result.strays:
        footnotes.append(f"Too far from the rest to be shown: {format_plural(result.strays, 'impression')}.")
    headers = (f"{format_seconds(step)} from (UTC)", "impressions", "clicks", "CTR")
    return Table(headers, rows, footnotes, title="Traffic")


def _build_delay_section(result: Inspection) -> Section:
    if not (delays := result.delays):
        return Section("The waiting window")
    windows = [(format_window(point.window_seconds), point) for point in delays.needed]
    needed = join_names(f"{window} for {point.coverage:.0%}" for window, point in windows)
    footnotes, charts = [f"The window needed is {needed}."], []
    if result.has_enough_clicks:
        curve = sorted((point.window_seconds, point.coverage) for point in [*delays.curve, *delays.needed])
        marks = {f"{point.coverage:.0%}: {window}": point.window_seconds for window, point in windows}
        chart = build_delay_chart(curve, marks, "The share of clicks that each window would join.")
        charts.append(replace(chart, wide=True))
    else:
        footnotes.append(f"These figures are rough, as they rest on {format_plural(result.log.clicks, 'click')}.")
    if result.log.click_times == "assumed":
        footnotes.append("These delays are assumed, and say nothing of this log's users.")
    rows = [(format_seconds(point.window_seconds), format_share(point.coverage)) for point in delays.curve]
    table = Table(("window", "coverage"), rows, footnotes, title="Click delays")
    return Section("The waiting window", "", charts, [table])


def format_window(seconds: float) -> str:
    """Round `seconds` up, so that the formatted window still reaches its coverage."""
    unit = next((unit for unit in (86_400, 3600, 60, 1) if seconds >= unit), 0.001)
    return format_seconds(ceil(round(seconds / unit * 10, 9)) * unit / 10)


def _build_behaviour_section(result: Inspection) -> Section:
    if not result.has_enough_clicks:
        return Section("Behaviour", notes=[PageNote("Not shown", "There are too few clicks to show users' behaviour.")])
    analyses = [analysis for analysis in result.behaviour if analysis.levels]
    skip_reasons = dict.fromkeys(analysis.note for analysis in result.behaviour if not analysis.levels)
    gap = format_seconds(result.session_gap_seconds)
    caption = f"CTR by what the user did earlier in the session, which ends after {gap} without an ad."
    caption += " Users differ, so a pattern here need not be a cause."
    if result.log.click_times == "assumed":
        caption += " Click times are assumed, and these figures move with them."
    notes = [PageNote("Behaviour", caption)] if analyses else []
    notes += [PageNote("Not shown", reason) for reason in skip_reasons if reason]
    tables = list(map(_build_analysis_table, analyses))
    return Section("Behaviour", "", map(_build_analysis_chart, analyses), tables, notes)


def _build_analysis_chart(analysis: Analysis) -> Chart:
    points = []
    for level in analysis.levels:
        if level.low is not None and level.has_enough_impressions:
            tooltip = {analysis.title: level.label} | _format_rate(level)
            points.append(Point(level.ctr, level.label, level.low, level.high, tooltip=tooltip))
    x = Axis("CTR, with its 95% interval", "share", zero=True)
    return Chart(f"CTR by {analysis.title.lower()}", "", x, Axis(unit="label"), points, "dots")


def _build_analysis_table(analysis: Analysis) -> Table:
    rows = [(level.label, *_format_rate(level).values()) for level in analysis.levels]
    return Table((analysis.title, *_format_rate(analysis.levels[0])), rows, [analysis.note] if analysis.note else [])


def _format_rate(rate: ClickRate) -> dict[str, str]:
    has_interval = rate.has_enough_impressions and rate.low is not None
    return {
        "impressions": format_count(rate.impressions),
        "clicks": format_count(rate.clicks),
        "CTR": format_share(rate.ctr) if rate.has_enough_impressions else MISSING,
        "95% interval": f"{format_share(rate.low)} to {format_share(rate.high)}" if has_interval else MISSING,
    }
