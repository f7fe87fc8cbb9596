"""The metrics of one arm, in total and over time."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from replay.metrics.aggregates import CLICKS, DELAYS_US, LABELS, LEVELS, LOSS, REVENUE, ROWS, SCORE, SHOWN, PerSeed
from replay.metrics.registry import METRICS, RATE_METRICS, compute_auc, compute_rates, to_finite
from replay.metrics.schema import ArmMetrics, DelayPoint, IgnoredLevel, NullReason, ReliabilityPoint, TimelinePoint
from simulator.durations import SECOND, format_time, parse_time
from simulator.events import FloatArray

_LEVEL_LABELS = [str(low) if low + 1 == end else f"{low}-{end - 1}" for low, end in pairwise(LEVELS)]
_LEVEL_LABELS.append(f"{LEVELS[-1]}+")
_RELIABILITY_POINTS = 10
MIN_CLICKS_PER_POINT, _TARGET_CLICKS = 10, 50  # in a point of a pooled timeline
_POOL_SIZES = (1, 2, 3, 4, 6, 12, 24)  # in spans


@np.errstate(all="ignore")
def compute_arm_metrics(runs: PerSeed) -> ArmMetrics:
    sums = np.mean([run.by_bucket.sum(axis=0) for run in runs], axis=0)
    unreached_shares = [np.divide(run.user_count - run.reached_user_count, run.user_count) for run in runs]
    metric_values = compute_rates(sums) | {
        "auc": to_finite(np.mean([compute_auc(run.by_score.T) for run in runs])),
        "revenue": to_finite(sums[REVENUE]) if runs[0].has_value else None,
        "users_shown_none": to_finite(np.mean(unreached_shares)),
    }
    reasons = {"revenue": NullReason.NO_VALUES, "users_shown_none": NullReason.NO_USERS}
    return ArmMetrics(
        **_round_counts(sums),
        **metric_values,
        revenue_per_day=to_finite(sums[REVENUE] / runs[0].day_count) if runs[0].has_value else None,
        by_ignored=_compute_ignored_levels(np.mean([run.by_level for run in runs], axis=0)),
        reliability=_compute_reliability(np.mean([run.by_score for run in runs], axis=0)),
        delay_curve=_compute_delay_curve(np.mean([run.by_delay for run in runs], axis=0)),
        why_null={
            name: reasons.get(name) or get_null_reason(sums, is_delivery=name == "ctr")
            for name, value in metric_values.items()
            if value is None
        },
    )


@np.errstate(all="ignore")
def compute_timeline(arm: str, runs: PerSeed) -> list[TimelinePoint]:
    spans = np.mean([run.by_span for run in runs], axis=0)
    rates = {metric.name: metric.compute(spans) for metric in RATE_METRICS}
    return [
        TimelinePoint(
            arm=arm,
            time=format_time(runs[0].start_us + span * runs[0].span_us),
            **_round_counts(spans[span]),
            predicted_clicks=spans[span, SCORE],
            **{name: to_finite(values[span]) for name, values in rates.items()},
        )
        for span in np.flatnonzero(spans[:, ROWS]).tolist()
    ]


def get_null_reason(sums: FloatArray, *, is_delivery: bool) -> NullReason:
    """Return why a delivery metric (`is_delivery`), or else a model metric, is null."""
    if not sums[ROWS]:
        return NullReason.NOTHING_SCORED
    if is_delivery:
        return NullReason.NO_CLICK_SHOWN if sums[SHOWN] else NullReason.NOTHING_SHOWN
    return NullReason.ONLY_CLICKS if sums[LABELS] else NullReason.NO_CLICK


def _round_counts(sums: FloatArray) -> dict[str, Any]:
    return {"opportunities": round(sums[ROWS]), "shown": round(sums[SHOWN]), "clicks": round(sums[CLICKS])}


def _compute_ignored_levels(levels: FloatArray) -> list[IgnoredLevel]:
    points = []
    for ignored, label, sums in zip(LEVELS, _LEVEL_LABELS, levels, strict=True):
        if round(sums[ROWS]):
            rates = {name: to_finite(METRICS[name].compute(sums)) for name in ("show_rate", "ctr")}
            points.append(IgnoredLevel(ignored=ignored, label=label, **_round_counts(sums), **rates))
    return points


def _compute_reliability(by_score: FloatArray) -> list[ReliabilityPoint]:
    counts = by_score[:, 0] + by_score[:, 1]
    decile = ((np.cumsum(counts) - counts / 2) * _RELIABILITY_POINTS / max(counts.sum(), 1)).astype(np.int64)
    by_decile = [np.bincount(decile, sums) for sums in (counts, *by_score.T[1:])]
    return [
        ReliabilityPoint(opportunities=round(row_count), predicted=score_sum / row_count, observed=clicks / row_count)
        for row_count, clicks, score_sum in zip(*by_decile, strict=True)
        if round(row_count)
    ]


def _compute_delay_curve(clicks: FloatArray) -> list[DelayPoint]:
    arrived = np.cumsum(np.trim_zeros(clicks, "b"))
    return [
        DelayPoint(seconds=delay_us / SECOND, share=count / arrived[-1])
        for delay_us, count in zip(DELAYS_US, arrived, strict=False)
    ]


class PooledTimeline(NamedTuple):
    span_us: int
    metric_values: dict[str, dict[int, dict[str, float | None]]]  # by arm, then by the span's start, then by metric


@np.errstate(all="ignore")
def pool_timeline(timeline: Sequence[TimelinePoint]) -> PooledTimeline:
    """Merge adjacent spans until each has enough clicks to plot. `ne_change` is relative to the first arm."""
    starts_us = sorted({parse_time(point.time) for point in timeline})
    step_us = min((later - earlier for earlier, later in pairwise(starts_us)), default=1)
    mean_clicks = sum(map(_count_labels, timeline)) / len(timeline)
    span_us = step_us * next((size for size in _POOL_SIZES if size * mean_clicks >= _TARGET_CLICKS), _POOL_SIZES[-1])
    sums: dict[str, dict[int, FloatArray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(LOSS + 1)))
    for point in timeline:
        time_us, loss = parse_time(point.time), (point.log_loss or 0) * point.opportunities
        row = sums[point.arm][time_us - (time_us - starts_us[0]) % span_us]
        row[[ROWS, SHOWN, CLICKS]] += point.opportunities, point.shown, point.clicks
        row[[LABELS, SCORE, LOSS]] += _count_labels(point), point.predicted_clicks, loss
    rates = {arm: {time_us: _compute_pooled_rates(row) for time_us, row in rows.items()} for arm, rows in sums.items()}
    baseline = next(iter(rates.values()))
    for spans in rates.values():
        for time_us, values in spans.items():
            baseline_ne = baseline[time_us]["ne"]
            values["ne_change"] = values["ne"] / baseline_ne - 1 if values["ne"] and baseline_ne else None
    return PooledTimeline(span_us, rates)


def _compute_pooled_rates(sums: FloatArray) -> dict[str, float | None]:
    """A rate whose sample size is below `MIN_CLICKS_PER_POINT` is None."""
    sample_sizes = {"ctr": sums[CLICKS], "show_rate": sums[ROWS]}
    return {
        name: rate if sample_sizes.get(name, sums[LABELS]) >= MIN_CLICKS_PER_POINT else None
        for name, rate in compute_rates(sums).items()
    }


def _count_labels(point: TimelinePoint) -> float:
    """Return the clicks over all opportunities, shown or not."""
    return point.predicted_clicks / point.calibration if point.calibration else 0.0
