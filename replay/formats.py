"""Formats numbers, times and lists of names as text. None is formatted as a dash."""

import re
from collections.abc import Callable, Iterable
from math import floor, log10
from typing import Protocol

from simulator.durations import SECOND, format_approx_duration

MISSING = "-"
type Formatter = Callable[[float], str]
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class Estimate(Protocol):
    """A value and its interval. The model in `replay.metrics` is in a higher layer than this module."""

    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float | None: ...
    @property
    def high(self) -> float | None: ...


def format_count(value: float | None) -> str:
    return MISSING if value is None else f"{round(value):,}"


def format_signed_count(value: float) -> str:
    return f"{round(value):+,}" if round(value) else "0"


def format_plural(count: int, noun: str) -> str:
    """Return `1 click` or `2,000 clicks`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_number(value: float | None, decimals: int = 4) -> str:
    return MISSING if value is None else f"{value:,.{decimals}f}"


def format_metric(value: float | None) -> str:
    """Format `value` to the six significant digits that a baseline stores."""
    if value is None:
        return MISSING
    return f"{value:,.0f}" if abs(value) >= 100_000 else f"{value:,.6g}"


def format_share(value: float | None) -> str:
    """Format `value` to three significant digits, as in `80.0%` and `0.0761%`. Only exactly 1 gives `100%`."""
    if value is None:
        return MISSING
    if value in (0, 1):
        return f"{value:.0%}"
    if 0.999 < value < 1:
        return ">99.9%"
    return f"{value:.{min(max(-floor(log10(abs(value))), 1), 6)}%}"


def format_money(value: float | None, sign: str = "") -> str:
    """Format an amount in the log's currency, to at least three significant digits: `1,204`, `12.5`, `0.0312`."""
    if not value:
        return MISSING if value is None else "0"
    return f"{value:{sign},.{min(max(2 - floor(log10(abs(value))), 0), 6)}f}"


def format_signed_money(value: float) -> str:
    return format_money(value, sign="+")


def format_change(value: float | None) -> str:
    """Format a relative change, such as `+12.1%` or `-0.35%`."""
    return MISSING if value is None else f"{_format_points(value, value)}%"


def format_magnitude(value: float) -> str:
    """Format a relative change without its sign, for a sentence that gives the direction."""
    return format_change(value).lstrip("+-")


def _format_points(value: float, reference: float) -> str:
    """Format `value` in percentage points, with the precision of `reference`, or more if its sign would not show."""
    min_decimals = 0 if abs(reference) >= 0.9995 else 1 if abs(reference) >= 0.00995 else 2
    decimals = next((count for count in range(min_decimals, 3) if round(100 * value, count)), 3)
    return f"{100 * value:+,.{decimals}f}" if value else "0"


def format_estimate(estimate: Estimate | None, formatter: Formatter | None = None) -> str:
    """Format a change for a table: `+12.1% [+10.0, +14.2]`. An absolute amount needs a `formatter`."""
    if estimate is None:
        return MISSING
    bounds = _format_bounds(estimate, formatter, "") if estimate.low != estimate.high else None
    return (formatter or format_change)(estimate.value) + (f" [{bounds[0]}, {bounds[1]}]" if bounds else "")


def format_interval(estimate: Estimate, formatter: Formatter | None = None) -> str:
    """Format an interval for a sentence: `95% interval +10.0% to +14.2%`."""
    bounds = _format_bounds(estimate, formatter, "%")
    return f"95% interval {bounds[0]} to {bounds[1]}" if bounds else "no interval"


def format_with_interval(estimate: Estimate, formatter: Formatter | None = None) -> str:
    return f"{(formatter or format_change)(estimate.value)} ({format_interval(estimate, formatter)})"


def _format_bounds(estimate: Estimate, formatter: Formatter | None, unit: str) -> list[str]:
    if estimate.low is None or estimate.high is None:
        return []
    bounds = estimate.low, estimate.high
    return [formatter(bound) if formatter else _format_points(bound, estimate.value) + unit for bound in bounds]


def format_seconds(value: float | None) -> str:
    return MISSING if value is None else format_approx_duration(value * SECOND)


def format_timestamp(iso_time: str) -> str:
    """Return `2025-03-04 12:30`, in UTC."""
    return iso_time[:16].replace("T", " ")


def escape_controls(text: str) -> str:
    """Replace control characters with escape sequences: a terminal would execute them, and XML cannot hold them."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def join_names(names: Iterable[str], max_count: int = 40) -> str:
    """Return `a, b and c`. Names beyond `max_count` are only counted."""
    items = list(names)
    if len(items) > max_count:
        items[max_count:] = [f"{len(items) - max_count:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


UNIT_FORMATTERS: dict[str, Callable[[float | None], str]] = {
    "number": format_number,
    "share": format_share,
    "change": format_change,
    "count": format_count,
    "money": format_money,
    "seconds": format_seconds,
}
