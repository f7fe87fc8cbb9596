"""The table columns, key figures and charts that the pages of several commands share."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle

from replay.formats import format_change, format_estimate, format_interval, format_seconds, format_share
from replay.metrics.registry import Metric
from replay.metrics.schema import Comparison, Estimate
from replay.output.page import ORANGE, PURPLE, RED, Axis, Chart, KeyFigure, Mark, Point


def format_title(metric: Metric) -> str:
    """Return the label with a capital first letter. `str.capitalize` would turn CTR into Ctr."""
    return metric.label[0].upper() + metric.label[1:]


def select_changes(record: object, metrics: Iterable[Metric]) -> dict[Metric, Estimate]:
    """Return the changes in `metrics` that `record`, such as a `Comparison`, holds."""
    return {metric: change for metric in metrics if (change := metric.get_change(record))}


def format_change_column(metric: Metric, rows: Iterable[Comparison | None], placeholder: str) -> list[str]:
    """Return a cell for each of `rows`, with `placeholder` for one that has too few clicks."""
    return [placeholder if row and row.too_few_clicks else format_estimate(metric.get_change(row)) for row in rows]


def build_key_figure(metric: Metric, change: Estimate, against: str, *details: str) -> KeyFigure:
    detail = "\n".join([format_interval(change), *details])
    return KeyFigure(format_change(change.value), f"{metric.label} against {against}", detail)


def build_change_point(label: str, change: Estimate, *, series: str = "", ring: str = "", suffix: str = "") -> Point:
    """Return a row of a change chart. `suffix` follows `label` on the axis, but not in the tooltip."""
    return Point(change.value, label + suffix, change.low, change.high, series, {label: format_estimate(change)}, ring)


def build_change_chart(title: str, caption: str, points: Sequence[Point]) -> Chart:
    x = Axis("change, with its 95% interval", "change")
    return Chart(title, caption, x, Axis(unit="label"), points, "dots", [Mark("x", 0)])


def build_delay_chart(curve: Sequence[tuple[float, float]], windows: Mapping[str, float], caption: str) -> Chart:
    """Plot the cumulative share of clicks by delay in seconds, with a labelled line at each of `windows`."""
    points = [
        Point(delay, share, tooltip={f"within {format_seconds(delay)}": format_share(share)}) for delay, share in curve
    ]
    colours = cycle((RED, ORANGE, PURPLE))
    marks = [Mark("x", seconds, None, label, next(colours)) for label, seconds in windows.items()]
    x, y = Axis("delay from impression to click (log scale)", "seconds"), Axis("clicks so far", "share", zero=True)
    return Chart("Click delays", caption, x, y, points, marks=marks)
