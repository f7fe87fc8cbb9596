"""Describes a log: which notes apply to it, and how each column was read."""

from collections.abc import Iterator
from pathlib import Path

from replay.logs.columns.decoding import USER, Decoder
from replay.logs.columns.layout import INTERNAL_PREFIX, list_columns
from replay.logs.ordering.statistics import LogStatistics
from replay.logs.summary import ColumnUsage, LogSummary
from replay.logs.validation import find_dominant_user, has_relative_times
from replay.notes import format_note
from simulator.durations import DAY, HOUR, MINUTE, format_approx_duration, format_time

_TIME_UNITS = {DAY: "days", HOUR: "hours", MINUTE: "minutes"}
_ROLE_DESCRIPTIONS = {"clicked": "labels", "event": "impression or click", "value": "numbers"}


def describe_reading(
    decoder: Decoder, statistics: LogStatistics, shared_id_count: int, skipped_files: list[Path]
) -> Iterator[str]:
    """Yield the notes on how the sources were interpreted, which cannot be derived from the joined rows."""
    for path in skipped_files:
        yield format_note("output_file_skipped", path=path)
    if has_relative_times(decoder, statistics):
        duration_us = statistics.quantiles_us[-1] - statistics.quantiles_us[0]
        yield format_note("relative_times", duration=format_approx_duration(duration_us))
    for name, profile in decoder.profiles.items():
        if profile.kind == "text" and (profile.has_text_among_numbers or profile.has_fractions):
            yield format_note("text_among_numbers", name=name)
    for name, column in decoder.layout.features.items():
        if sources := [source for source in decoder.sources if column not in source.names and not source.is_sparse]:
            yield format_note("feature_missing_from_file", name=name, file=sources[0].label)
    if shared_id_count:
        yield format_note("shared_impression_ids", count=shared_id_count, columns="+".join(decoder.layout.id_columns))


def describe_content(decoder: Decoder, statistics: LogStatistics, summary: LogSummary) -> list[str]:
    notes = []
    for span in summary.uncovered[:3]:
        code = "span_without_clicks" if span.reason == "no clicks" else "span_cut_at_export"
        notes.append(format_note(code, start=span.start[:19], end=span.end[:19]))
    if notes:
        notes[-1] += " " + format_note("uncovered_total", count=summary.uncovered_impressions)
    notes += [*_describe_times(statistics), *_describe_users(decoder, statistics, summary)]
    if summary.other_events:
        events = ", ".join(f"{name} ({count:,})" for name, count in list(summary.other_events.items())[:10])
        notes.append(format_note("other_events_skipped", events=events))
    if summary.orphan_clicks > summary.clicks:
        notes.append(format_note("orphan_clicks", orphan_count=summary.orphan_clicks, click_count=summary.clicks))
    return notes


def _describe_times(statistics: LogStatistics) -> Iterator[str]:
    times_us = statistics.quantiles_us
    start_us, p1_us, p99_us, end_us = times_us[[0, len(times_us) // 100, len(times_us) * 99 // 100, -1]]
    if start_us == end_us and statistics.impressions > 1:
        yield format_note("identical_times")
    elif len(times_us) >= 20 and (step_us := next((step for step in _TIME_UNITS if not (times_us % step).any()), 0)):
        yield format_note("rounded_times", unit=_TIME_UNITS[step_us], step=format_approx_duration(step_us))
    for time_us, gap_us in ((start_us, p1_us - start_us), (end_us, end_us - p99_us)):
        if gap_us > max(365 * DAY, 10 * (p99_us - p1_us)):
            yield format_note("outlier_time", time=format_time(time_us))


def _describe_users(decoder: Decoder, statistics: LogStatistics, summary: LogSummary) -> Iterator[str]:
    if not summary.users:
        yield format_note("log_without_users")
    elif summary.anonymous:
        share = summary.anonymous / summary.impressions
        amount = f"{share:.1%}" if share >= 0.001 else f"{summary.anonymous:,}"
        code = "placeholder_user_ids" if summary.no_user else "anonymous_impressions"
        yield format_note(code, amount=amount, user_ids=" or ".join(summary.no_user))
    if dominant_user := find_dominant_user(decoder, statistics):
        user_id, share = dominant_user
        yield format_note("dominant_user", user_id=user_id, share=share)


def describe_columns(decoder: Decoder) -> tuple[ColumnUsage, ...]:
    layout, names = decoder.layout, list_columns(decoder.sources)
    usages = {name: ColumnUsage(name=name, used_as=[]) for name in names if not name.startswith(INTERNAL_PREFIX)}
    for role, column in [*layout.roles.items(), *(("impression_id", name) for name in layout.id_columns)]:
        usage = usages[column]
        if role not in usage.used_as:
            usage.used_as.append(role)
        if role in ("timestamp", "click_time"):
            parsers = (decoder.time_parsers[source, column] for source in decoder.sources)
            usage.read_as = ", ".join(dict.fromkeys(parser.description for parser in parsers if parser)) or "empty"
        elif role in ("dwell", "delay"):
            usage.read_as = "durations in ms" if column.endswith("ms") else "durations"
        else:
            usage.read_as = usage.read_as or _ROLE_DESCRIPTIONS.get(role, "ids")
        # A prepared log also stores a role's column under its original name.
        if role in layout.roles and (original := usages.get(layout.aliases[role])) and not original.used_as:
            original.used_as, original.read_as = [role], usage.read_as
    for name, column in layout.features.items():
        usages[column].used_as.append("feature")
        if decoder.feature_columns[name] != USER:
            profile = decoder.profiles[name]
            usages[column].read_as = {
                "whole": "categories (whole numbers)",
                "text": "categories (text)",
                "numeric": "numbers",
                "list": f"lists of up to {profile.width} categories",
            }[profile.kind]
    return tuple(usages.values())
