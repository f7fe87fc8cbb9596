"""Computes a log's traffic, click delays and user behaviour (Yang's five analyses) in one pass."""

from collections.abc import Mapping
from copy import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay.binomial import compute_wilson_bound
from replay.logs import Log
from replay.metrics.fatigue.estimator import FatigueEstimator
from replay.notes import format_note
from replay.results.inspection import (
    Analysis,
    AnalysisLevel,
    ClickRate,
    Coverage,
    DelayCoverage,
    Inspection,
    TrafficPeriod,
)
from simulator.durations import SECOND, format_time, parse_duration
from simulator.events import Batch, IntArray
from simulator.serving.features import FEEDBACK_FEATURES, FeedbackState
from simulator.sessions import SessionTracker

_BUCKET_COUNT = 1024
_MIN_BUCKETS = 10  # for a confidence interval
_Z_95 = 1.96
_MAX_PERIODS = 200
_PERIODS = ("1s", "10s", "1m", "10m", "1h", "6h", "1d", "7d", "30d", "365d", "3650d")
_WINDOWS = (
    *("1s", "2s", "5s", "10s", "30s", "1m", "2m", "5m", "10m", "30m"),
    *("1h", "2h", "6h", "12h", "1d", "3d", "7d", "30d"),
)


class _ClickCounter:
    """Counts unclicked and clicked impressions, by group and by hash bucket of users."""

    def __init__(self, group_count: int) -> None:
        self._counts = np.zeros((group_count, _BUCKET_COUNT, 2), np.int64)

    def add_batch(self, batch: Batch, group: IntArray) -> None:
        """Count each row in its `group`. Rows whose group is out of range are skipped."""
        bucket = (batch.cluster % np.uint64(_BUCKET_COUNT)).astype(np.int64)
        cells = (group * _BUCKET_COUNT + bucket) * 2 + batch.clicked
        valid_mask = (group >= 0) & (group < len(self._counts))
        self._counts += np.bincount(cells[valid_mask], minlength=self._counts.size).reshape(self._counts.shape)

    def compute_rate(self, group: int) -> ClickRate:
        """Return the CTR with its Wilson interval, at the effective sample size from a jackknife over buckets."""
        counts = self._counts[group][self._counts[group].any(axis=1)]
        shown, clicked = counts.sum(axis=1), counts[:, 1]
        impressions, clicks = int(shown.sum()), int(clicked.sum())
        ctr = clicks / impressions if impressions else None
        if ctr is None or len(counts) < _MIN_BUCKETS:
            return ClickRate(impressions=impressions, clicks=clicks, ctr=ctr, low=None, high=None)
        variance = (len(counts) - 1) * ((clicks - clicked) / (impressions - shown)).var()
        effective_size = min(impressions, ctr * (1 - ctr) / variance) if variance else impressions
        low, high = (float(compute_wilson_bound(ctr, effective_size, z)) for z in (-_Z_95, _Z_95))
        low, high = min(max(low, 0), ctr), max(min(high, 1), ctr)
        return ClickRate(impressions=impressions, clicks=clicks, ctr=ctr, low=low, high=high)


# Each analysis's title and the labels of its levels.
_ANALYSES: dict[Any, tuple[str, list[str]]] = {
    "earlier_clicks": ("Earlier clicks", ["0", "1", "2", "3", "4 or more"]),
    "ads_ignored": ("Ads ignored", ["0", "1", "2", "3 to 4", "5 to 9", "10 to 19", "20 or more"]),
    "time_since_click": ("Time since the last click", ["up to 10s", "10s to 1m", "1m to 5m", "5m to 15m", "over 15m"]),
    "dwell": ("Last dwell", ["up to 5s", "5s to 15s", "15s to 30s", "30s to 2m", "over 2m"]),
    "ad_types_clicked": (
        "Ad types clicked",
        ["none", "one other type", "several other types", "this type, once", "this type, more often"],
    ),
}


def _assign_levels(features: Mapping[str, NDArray[np.float32]]) -> dict[str, IntArray]:
    """Return each row's index in the labels of each analysis, or -1 where the analysis does not apply."""

    def bin_feature(name: str, upper_bounds: list[int]) -> IntArray:
        return np.where(np.isnan(features[name]), -1, np.searchsorted(upper_bounds, features[name]))

    same_type, type_count = features["type_clicks"], features["types_clicked"]
    return {
        "earlier_clicks": bin_feature("session_clicks", [0, 1, 2, 3]),
        "ads_ignored": bin_feature("session_ignored", [0, 1, 2, 4, 9, 19]),
        "time_since_click": bin_feature("seconds_since_click", [10, 60, 300, 900]),
        "dwell": bin_feature("last_dwell_seconds", [5, 15, 30, 120]),
        "ad_types_clicked": np.select([same_type > 1, same_type == 1, type_count > 1, type_count == 1], [4, 3, 2, 1]),
    }


class _BehaviourAnalyzer:
    def __init__(self, has_dwell: bool) -> None:
        self._feedback = FeedbackState(has_dwell)
        self._counters = {name: _ClickCounter(len(labels)) for name, (_, labels) in _ANALYSES.items()}
        self._has_dwell, self._has_users, self._has_types = has_dwell, False, False

    def add_batch(self, batch: Batch) -> None:
        values = np.empty((len(batch), len(FEEDBACK_FEATURES)), np.float32)
        self._feedback.replay_batch(batch, np.ones(len(batch), np.bool_), batch.clicked, values)
        self._has_users |= bool(batch.user.any())
        self._has_types |= bool(batch.ad_type.any())
        for name, levels in _assign_levels(dict(zip(FEEDBACK_FEATURES, values.T, strict=True))).items():
            self._counters[name].add_batch(batch, np.where(batch.user != 0, levels, -1))

    def build_analysis(self, name: Any) -> Analysis:
        title, labels = _ANALYSES[name]
        rates = {label: self._counters[name].compute_rate(index) for index, label in enumerate(labels)}
        levels = [AnalysisLevel(label=label, **dict(rate)) for label, rate in rates.items() if rate.impressions]
        note = None
        if not self._has_users:
            note = format_note("analysis_without_users")
        elif name == "ad_types_clicked" and not self._has_types:
            levels, note = [], format_note("analysis_without_ad_types")
        elif not levels:
            note = format_note("no_ad_after_click")
        elif name == "dwell" and not self._has_dwell:
            note = format_note("dwell_until_next_ad")
        return Analysis(name=name, title=title, levels=levels, note=note)


def inspect_log(log: Log, *, session_gap_us: int, seed: int = 0) -> Inspection:
    """`seed` draws the delays of a log that has no click times, as a replay with that seed would."""
    log = log.exclude_leaks()
    periods_us = _select_periods(log)
    overall, by_period = _ClickCounter(1), _ClickCounter(len(periods_us))
    behaviour, fatigue = _BehaviourAnalyzer(log.schema.has_dwell), FatigueEstimator(log.summary, log.schema)
    tracker, delays_us = SessionTracker([session_gap_us]), []
    for batch in log.iter_batches():
        batch = replace(batch, session=tracker.assign_sessions(batch)[session_gap_us])
        if log.assumed_delay:
            batch = log.assumed_delay.assign_delays(seed, batch)
        overall.add_batch(batch, np.zeros(len(batch), np.int64))
        by_period.add_batch(batch, (batch.time_us - periods_us.start) // periods_us.step)
        behaviour.add_batch(batch)
        fatigue.add_warmup_batch(batch)
        delays_us.append(batch.delay_us[batch.clicked])
    rates = {format_time(start_us): by_period.compute_rate(index) for index, start_us in enumerate(periods_us)}
    return Inspection(
        log=log.summary,
        questions=list(log.validation_errors),
        columns=list(log.columns),
        overall=overall.compute_rate(0),
        period_seconds=periods_us.step / SECOND,
        traffic=[TrafficPeriod(time=time, **dict(rate)) for time, rate in rates.items() if rate.impressions],
        strays=log.summary.impressions - sum(rate.impressions for rate in rates.values()),
        delays=_compute_delay_coverage(np.sort(np.concatenate(delays_us))) if log.summary.clicks else None,
        session_gap_seconds=session_gap_us / SECOND,
        behaviour=[behaviour.build_analysis(name) for name in _ANALYSES],
        fatigue=fatigue.estimate_fatigue(),
    )


def _select_periods(log: Log) -> range:
    """Return the start times of the traffic periods, in microseconds."""
    # Outliers are excluded, so that one timestamp in 1970 does not put the rest of the log in a single period.
    low_us, high_us = (log.get_time_at_rank(log.summary.impressions * percent // 100) for percent in (1, 99))
    max_distance_us = max(high_us - low_us, parse_duration("1d"))
    start_us = log.start_us if low_us - log.start_us <= max_distance_us else low_us - max_distance_us // 10
    end_us = log.end_us if log.end_us - high_us <= max_distance_us else high_us + max_distance_us // 10
    step_us = next(step for step in map(parse_duration, _PERIODS) if end_us - start_us < step * _MAX_PERIODS)
    return range(start_us - start_us % step_us, end_us + 1, step_us)


def _compute_delay_coverage(sorted_delays_us: IntArray) -> DelayCoverage:
    click_count, curve = len(sorted_delays_us), []
    for window_us in map(parse_duration, _WINDOWS):
        joined_count = int(sorted_delays_us.searchsorted(window_us, "right"))
        curve.append(Coverage(window_seconds=window_us / SECOND, coverage=joined_count / click_count))
        if joined_count == click_count:
            break
    needed = [
        Coverage(window_seconds=sorted_delays_us[(click_count * percent - 1) // 100] / SECOND, coverage=percent / 100)
        for percent in (90, 95, 99)
    ]
    return DelayCoverage(curve=curve, needed=needed)
