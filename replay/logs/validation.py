"""Validates a log's rows: that each is one impression, and that its times, ids and clicks are plausible."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from replay.logs.columns.decoding import CLICK, USER, Decoder
from replay.logs.columns.formats import strip_separators
from replay.logs.columns.layout import ColumnLayout, list_columns
from replay.logs.ordering.join import ClickJoin
from replay.logs.ordering.statistics import LogStatistics
from replay.logs.rows import LogRows
from replay.logs.sources.source import Source
from replay.logs.summary import UncoveredSpan
from replay.logs.values.arrays import combine_chunks, to_numpy, to_string_array
from replay.logs.values.hashing import hash_values
from replay.logs.values.scalars import is_numeric_type, parse_floats, try_parse_floats
from replay.logs.values.times import PRECISION_LOSS_HINT
from simulator.durations import DAY, MINUTE, NEVER, SECOND, format_approx_duration, format_duration, format_time
from simulator.errors import InputError
from simulator.events import HashArray, IntArray

_YEAR = 365 * DAY
_COUNT_RE = re.compile(r"(n|num|total|sum|ad)?(impressions|imps|imprs|views)|(impressions?|imp)(count|cnt)")
_SAMPLING_RE = re.compile(r"sampl(e|ing)_?(rate|weight|ratio|factor|prob|frac|interval|pct|percent)|(down|sub)_?sampl")
_WEIGHT_RE = re.compile(r"weight|^(w|wt|ipw|multiplier)$")
_SAMPLING_HINT = "A replay needs each user's whole history, so export every impression of a sample of the users."

_NULL_IDS = ("unknown", "anonymous", "anon", "guest", "undefined", "(not set)", "(null)", "nil", "missing", "-", "?")
_ZERO_UUID = "00000000-0000-0000-0000-000000000000"
# An id is anonymous if its impression count exceeds this multiple of the top user's. A real user's id may be 0.
_PLACEHOLDERS = {
    **{variant: 0 for word in _NULL_IDS for variant in (word, word.title(), word.upper())},
    **{_ZERO_UUID: 0, f"{{{_ZERO_UUID}}}": 0, "-1": 1, str(2**32 - 1): 1, str(2**64 - 1): 1},
    **{"0" * digits: 3 if digits < 12 else 0 for digits in range(1, 65)},
}

_MIN_CLICKS = 20
_MAX_GAP_SAMPLES = 2**14  # clicks, at evenly spaced ranks
_ZONE_STEP_US = 15 * MINUTE
_GAP_FACTOR = 30  # among a million clicks, no gap is this many times as long as its neighbours by chance
_MIN_MATURITY = 0.95  # the share of an impression's clicks that must have had time to arrive
_ASSUMED_DELAY_HINT = "--click-delay 30s to ignore the click times and assume delays"


def validate_not_aggregated(layout: ColumnLayout, source: Source) -> None:
    """Reject rows that are totals. An impression count is a valid feature if the label is that of a single ad."""
    is_count_label = strip_separators(layout.roles.get("clicked", "")).endswith(("clicks", "count", "clks"))
    if layout.roles.keys() & {"impression_id", "user_id", "click_time"} and not is_count_label:
        return
    for column in filter(lambda name: _COUNT_RE.fullmatch(strip_separators(name)), layout.unassigned):
        batch = next(source.iter_batches([column]), None)
        counts = batch.convert_column(column, try_parse_floats) if batch else None
        if counts is not None and np.mean(counts > 1) > (0.01 if is_count_label else 0.9):
            raise InputError(
                f"The rows of {source.label} are totals: its column {column} counts several impressions in each. "
                "A replay needs one row for each impression, so export the event-level log."
            )


def iter_time_errors(decoder: Decoder, statistics: LogStatistics) -> Iterator[str]:
    resolution_us, times_us = statistics.resolution_us, statistics.quantiles_us
    if (seconds := resolution_us / SECOND) >= 128 and resolution_us % MINUTE and not times_us[0] % resolution_us:
        exponents = np.log10(seconds), np.log2(seconds), np.log2(seconds * 1000)
        if any(np.isclose(power, round(power), 0, 1e-9) for power in exponents) and times_us[0] > 25 * _YEAR:
            resolution = format_approx_duration(resolution_us)
            yield f"The times have lost digits: all are multiples of {resolution}. {PRECISION_LOSS_HINT}"
    if has_relative_times(decoder, statistics) and times_us[-1] - times_us[0] > _YEAR:
        yield "The times are too small for epoch timestamps, so their unit is not known. Pass --time-format s or ms."


def has_relative_times(decoder: Decoder, statistics: LogStatistics) -> bool:
    is_unit_inferred = any(parser and parser.is_unit_inferred for parser in decoder.time_parsers.values())
    return bool(is_unit_inferred and np.median(statistics.quantiles_us) < 25 * _YEAR)


def iter_id_errors(decoder: Decoder, join: ClickJoin) -> Iterator[str]:
    layout, column = decoder.layout, "+".join(decoder.layout.id_columns)
    if join.ambiguous_click_count > join.statistics.clicks / 100:
        click_columns = list_columns(decoder.click_layouts or decoder.sources)
        example = next((name for name in layout.unassigned if name in click_columns), "SLOT")
        yield (
            f"{join.shared_id_count:,} impressions have the same {column} as one with another user, ad or slot, so "
            f"{join.ambiguous_click_count:,} clicks are ambiguous. Specify the columns that together identify an "
            f"impression, in the log and in its clicks, as in --column impression_id={column}+{example}"
        )
    suspect_count = join.duplicate_impressions if layout.id_inferred else join.distant_duplicate_count
    if suspect_count > max(50, join.statistics.impressions / 20):
        drop_hint = f"--column impression_id={column} to drop them as duplicates, or " if layout.id_inferred else ""
        yield (
            f"{suspect_count:,} rows repeat an earlier {column}, so it may not identify an impression. Pass {drop_hint}"
            f"--column impression_id= to keep them, or add a column to it: --column impression_id={column}+NAME"
        )


def iter_sampling_errors(rows: LogRows, sampled_by_user: bool) -> Iterator[str]:
    """Detect a sample by its weight column. Without one, a sample cannot be distinguished from a full log."""
    needs_confirmation = "user_id" in rows.decoder.layout.roles and not sampled_by_user
    for column in rows.decoder.layout.unassigned:
        is_sampling_rate = _SAMPLING_RE.search(column)
        if not is_sampling_rate and not _WEIGHT_RE.search(column):
            continue
        clicked, unclicked = _sample_by_label(rows.with_columns({}, [column]), column)
        click_weight, other_weight = _find_dominant_value(clicked), _find_dominant_value(unclicked)
        if click_weight > 0 and other_weight > 0 and click_weight != other_weight:
            weights = f"{click_weight:g} for clicks and {other_weight:g} for the rest"
            yield f"The log was sampled by label: {column} is {weights}. {_SAMPLING_HINT}"
        elif is_sampling_rate and needs_confirmation and not np.isin(unclicked, [1, 100]).all():
            yield f"The column {column} shows that the log is a sample. {_SAMPLING_HINT} Then pass --sampled-by user."


def _sample_by_label(rows: LogRows, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return up to 1,000 numbers of `column` from clicked rows, and as many from unclicked rows."""
    name, positives, negatives = rows.decoder.raw_columns[column], np.zeros(0), np.zeros(0)
    for table in rows.iter_unsorted_tables([name]):
        if not is_numeric_type(table[name].type):
            break
        values, clicked = parse_floats(combine_chunks(table[name])), to_numpy(table[CLICK]) != NEVER
        positives = np.append(positives, values[clicked & ~np.isnan(values)])[:1000]
        negatives = np.append(negatives, values[~clicked & ~np.isnan(values)])[:1000]
        if len(positives) == len(negatives) == 1000:
            break
    return positives, negatives


def _find_dominant_value(values: np.ndarray) -> float:
    """Return the value that 95% of `values` have. Returns NaN if there is none, or with fewer than 10 values."""
    if len(values) < 10:
        return np.nan
    median = float(np.median(values))
    return median if np.mean(values == median) >= 0.95 else np.nan


def hash_user_ids(ids: Sequence[str]) -> HashArray:
    return hash_values(to_string_array(ids), "user_id")


def find_anonymous_ids(statistics: LogStatistics, declared_ids: Sequence[str], detect_placeholders: bool) -> list[str]:
    """Return the ids in the log that denote no user: any of `declared_ids`, and frequent placeholders."""
    thresholds = dict(_PLACEHOLDERS) if detect_placeholders else {}
    thresholds |= dict.fromkeys(filter(None, declared_ids), 0)
    users = hash_user_ids(list(thresholds))
    max_user_rows, _ = statistics.find_top_user(excluded=users)
    row_counts = dict(zip(thresholds, np.where(users != 0, statistics.count_impressions(users), 0), strict=True))
    return [user_id for user_id in thresholds if row_counts[user_id] > thresholds[user_id] * max(max_user_rows, 5)]


def find_dominant_user(decoder: Decoder, statistics: LogStatistics) -> tuple[str, float] | None:
    """Return the id and the impression share of a user who has far more impressions than average, if there is one."""
    row_count, user = statistics.find_top_user(excluded=np.zeros(0, np.uint64))
    if row_count < max(50, statistics.impressions / 20, 10 * statistics.impressions / max(statistics.user_count, 1)):
        return None
    for source in decoder.sources:
        for batch in source.iter_batches([decoder.source_columns[USER]]):
            if (user_mask := decoder.hash_users(batch) == user).any():
                user_id = decoder.decode_column(batch, USER)[int(user_mask.argmax())].as_py()
                return str(user_id).strip(), row_count / statistics.impressions
    return None


def is_too_coarse_for_delays(statistics: LogStatistics) -> bool:
    """Return whether the rounding of timestamps hides click delays, or inflates them by the rounding error."""
    (time_us, click_us), resolution_us = statistics.click_pairs_us, statistics.resolution_us
    if not len(time_us) or (statistics.quantiles_us % MINUTE).any():
        return False
    is_hidden = len(time_us) >= _MIN_CLICKS and np.mean(click_us == time_us) >= 0.9
    return bool(is_hidden or (resolution_us >= 5 * MINUTE and np.median(click_us - time_us) < 5 * resolution_us))


def find_delay_error(statistics: LogStatistics, flag: str, clock_confirmed: bool) -> str | None:
    """Return why the click delays are implausible, if they are. `flag` is the one that sets the click time column."""
    time_us, click_us = statistics.click_pairs_us
    if ((click_us < _YEAR) & (time_us > 10 * _YEAR)).any():
        return "Some click times are in 1970, so they look like delays. If they are, pass --column delay=NAME."
    if len(time_us) < _MIN_CLICKS:
        return None
    delay_us = click_us - time_us
    p1_us, median_us = map(int, np.quantile(delay_us, [0.01, 0.5]))
    skew_us = round(p1_us / _ZONE_STEP_US) * _ZONE_STEP_US or p1_us // SECOND * SECOND
    offset_hint = f"--click-offset {'-' if skew_us > 0 else ''}{format_duration(abs(skew_us))}"
    if np.mean(delay_us == 0) >= 0.9:
        return (
            f"{np.mean(delay_us == 0):.0%} of the clicks have their impression's own time. "
            f"Specify the click time column with {flag}=NAME, or pass {_ASSUMED_DELAY_HINT}."
        )
    if (early_count := np.count_nonzero(delay_us < -SECOND)) >= max(10, len(delay_us) / 10):
        return (
            f"{early_count / len(delay_us):.0%} of the clicks precede their impressions. If they use another clock, "
            f"pass {offset_hint}. If the column holds delays, pass --column delay=NAME. Or pass {_ASSUMED_DELAY_HINT}."
        )
    if not clock_confirmed and p1_us >= _ZONE_STEP_US and median_us < 1.5 * p1_us:
        return (
            f"Almost no click delay is below {format_approx_duration(p1_us)}, and most are just above that. If the "
            f"clicks use another clock, pass {offset_hint}. If the delays are real, pass --click-offset 0."
        )
    return None


def find_uncovered_spans(statistics: LogStatistics, has_click_times: bool) -> dict[tuple[int, int], UncoveredSpan]:
    """Find the spans whose impressions lack some or all of their clicks. Keys are half-open intervals."""
    if statistics.clicks < 3 * _MIN_CLICKS:
        return {}
    (time_us, click_us), quantiles_us = statistics.click_pairs_us, statistics.quantiles_us
    spans: list[tuple[int, int, str]] = [(*span, "no clicks") for span in _iter_gaps(quantiles_us, time_us)]
    if has_click_times:
        p90_delay_us = int(np.quantile(click_us - time_us, 0.9))
        for start_us, end_us in _iter_gaps(quantiles_us, click_us):
            # Slow clicks, and clicks that are logged in bursts, also leave gaps, but none of them is missing.
            click_count = np.count_nonzero((time_us >= start_us) & (time_us < end_us))
            impression_share = np.diff(quantiles_us.searchsorted([start_us, end_us]))[0] / len(quantiles_us)
            if end_us != NEVER and click_count < 0.7 * statistics.clicks * impression_share:
                spans.append((max(start_us - p90_delay_us, -NEVER), end_us, "no clicks"))
        if (cutoff_us := _find_export_cutoff(statistics)) is not None:
            spans.append((cutoff_us, NEVER, "cut at export"))

    merged: list[tuple[int, int, str]] = []
    for start_us, end_us, reason in sorted(spans):
        if merged and start_us <= merged[-1][1]:
            start_us, previous_end_us, reason = merged.pop()
            end_us = max(end_us, previous_end_us)
        merged.append((start_us, end_us, reason))
    uncovered = {}
    for start_us, end_us, reason in merged:
        start, end = format_time(max(start_us, int(quantiles_us[0]))), format_time(min(end_us, int(quantiles_us[-1])))
        uncovered[start_us, end_us] = UncoveredSpan(start=start, end=end, reason=reason)
    return uncovered


def _iter_gaps(quantiles_us: IntArray, times_us: IntArray) -> Iterator[tuple[int, int]]:
    """Yield the gaps between `times_us` that contain far more impressions (`quantiles_us`) than their neighbours."""
    ranks = np.linspace(0, len(times_us) - 1, min(len(times_us), _MAX_GAP_SAMPLES)).round().astype(np.int64)
    edges_us = np.concatenate([[-NEVER - 1], np.sort(times_us)[ranks], [NEVER]])
    left, right = quantiles_us.searchsorted(edges_us), quantiles_us.searchsorted(edges_us, "right")
    gap_sizes, mean_size = left[1:] - right[:-1], len(quantiles_us) / len(ranks)
    for index in np.flatnonzero(gap_sizes > max(_GAP_FACTOR * mean_size, len(quantiles_us) / 500)):
        sides = left[max(index - _GAP_FACTOR, 1) : index + 1], left[index + 1 : -1][:_GAP_FACTOR]
        # Use medians, because a few slow clicks may fall into a gap.
        local_size = max(np.median(np.diff(side)) / np.log(2) if len(side) > _GAP_FACTOR / 2 else 0 for side in sides)
        duration_us = quantiles_us[left[index + 1] - 1] - quantiles_us[right[index]]
        if gap_sizes[index] > _GAP_FACTOR * local_size and duration_us >= 10 * MINUTE:
            yield int(edges_us[index]) + 1, int(edges_us[index + 1])


def _find_export_cutoff(statistics: LogStatistics) -> int | None:
    """Return the time from which impressions are immature at export, if at least 1% of all clicks are lost.

    Long delays are observable only for early impressions. The Lynden-Bell estimator corrects for that truncation.
    """
    time_us, click_us = statistics.click_pairs_us
    last_us = int(click_us.max())
    covered_us = statistics.quantiles_us[statistics.quantiles_us <= time_us.max()]
    delays_us = np.sort(np.maximum(click_us - time_us, 0))
    risk_set_sizes = np.arange(1, len(delays_us) + 1) - np.sort(last_us - time_us).searchsorted(delays_us)
    # cdf[n] is the share of clicks whose delay is below delays_us[n].
    cdf = np.append(np.cumprod(1 - 1 / np.maximum(risk_set_sizes, 2)[::-1])[::-1], 1)
    lost_share = 1 - cdf[delays_us.searchsorted(last_us - covered_us, "right")].mean()
    if lost_share < max(0.01, _MIN_CLICKS / statistics.clicks):
        return None
    mature_us = last_us - int(delays_us[min(int(cdf.searchsorted(_MIN_MATURITY)), len(delays_us)) - 1])
    return max(mature_us, int(covered_us[len(covered_us) // 4]))
