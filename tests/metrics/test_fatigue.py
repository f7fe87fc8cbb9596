"""The fatigue estimator, on logs with known ground truth."""

from copy import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from replay import Scenario, read_log, run
from replay.experiments.generate import generate_table
from replay.metrics.fatigue import sample
from replay.metrics.fatigue.estimator import FatigueEstimator
from replay.metrics.fatigue.fit import EXPOSURE_KNOTS, MINUTE_KNOTS, PARAMETER_COUNT, Design, evaluate_equations
from replay.metrics.fatigue.histories import HALF_LIVES_US, UserHistories
from replay.output.descriptions import describe_fatigue, iter_fatigue_charts
from simulator.durations import HOUR, MINUTE, SECOND
from simulator.sessions import SessionTracker

NO_FATIGUE = {"fatigue": 0, "bursts": 0, "type_fatigue": 0}
STRONG_FATIGUE = NO_FATIGUE | {"fatigue": 0.8, "patience": 4, "recovery": "1h", "pace_spread": 0.5}
TRUE_TENTH_AD_EFFECT = -0.8 * (1 - 2 ** (-8.5 / 4))  # in odds; the nine ads decay to an exposure of about 8.5


@cache
def generate_frame(rows=150_000, **world):
    return generate_table(rows, **{"ctr": 0.08, "features": 3, "ads_per_session": 10} | world).to_pandas()


def iter_batches(log, batch_rows=2**16):
    tracker = SessionTracker([30 * MINUTE])
    for batch in log.iter_batches(batch_rows):
        yield replace(batch, session=tracker.assign_sessions(batch)[30 * MINUTE])


def build_estimator(table, batch_rows=2**16):
    """Add one arm that withholds every third ad, and one that shows all."""
    log = read_log(table)
    estimator = FatigueEstimator(log.summary, log.schema)
    for batch in iter_batches(log, batch_rows):
        estimator.add_batch(batch, {"arm": batch.row % 3 > 0, "all": np.ones(len(batch), np.bool_)}, ())
    return estimator


def covers_value(estimate, truth):
    return estimate.low < truth < estimate.high


def test_the_curve_and_half_life_match_the_ground_truth():
    fatigue = build_estimator(generate_frame(**STRONG_FATIGUE)).estimate_fatigue()
    assert fatigue.reference_point.ad == 10
    assert fatigue.reference_point.measured.value == pytest.approx(TRUE_TENTH_AD_EFFECT, abs=0.1)
    assert covers_value(fatigue.half_life_seconds, HOUR / SECOND)
    assert fatigue.limit is None
    assert "fewer clicks because of the nine before it" in next(describe_fatigue(fatigue))
    [chart] = iter_fatigue_charts(fatigue)
    assert len(chart.points) == 2 * len(fatigue.curve)


@pytest.mark.parametrize(
    "confounder",
    [{"keen_stay": 0.8}, {"click_ends_session": 0.7, "click_pause": "5m"}, {"attention_fade": 0.7, "pace_spread": 0.7}],
)
def test_a_confounder_biases_the_raw_curve_but_not_the_estimate(confounder):
    fatigue = build_estimator(generate_frame(**NO_FATIGUE, **confounder)).estimate_fatigue()
    assert covers_value(fatigue.reference_point.measured, 0)
    assert not covers_value(fatigue.reference_point.measured, fatigue.reference_point.raw)
    assert fatigue.half_life_seconds is None


def compute_positions(table):
    starts_session = ~(table.groupby("user_id").timestamp.diff() <= pd.Timedelta("30min"))
    return table.groupby([table.user_id, starts_session.groupby(table.user_id).cumsum()]).cumcount()


def test_a_counter_column_does_not_change_the_estimate():
    table = generate_frame(**STRONG_FATIGUE)
    counted = table.assign(depth="ad " + compute_positions(table).astype(str))
    assert build_estimator(counted).estimate_fatigue() == build_estimator(table).estimate_fatigue()


def test_worse_ads_late_in_a_session_are_not_fatigue():
    table, random = generate_frame(**NO_FATIGUE, pace_spread=0.5), np.random.default_rng(0)
    poor_ad_mask = random.random(len(table)) < np.minimum(0.05 + 0.08 * compute_positions(table), 0.8)
    table = table.assign(click_time=table.click_time.mask(poor_ad_mask & (random.random(len(table)) < 0.8))).drop(
        columns="dwell"
    )
    assert build_estimator(table).estimate_fatigue().reference_point.measured.sign < 0
    assert covers_value(
        build_estimator(table.assign(slot=np.where(poor_ad_mask, "footer", "top")))
        .estimate_fatigue()
        .reference_point.measured,
        0,
    )


def test_the_adjustment_is_independent_of_batch_size_and_zero_if_all_ads_are_shown():
    small_batches, large_batches = (
        build_estimator(generate_frame(30_000, **STRONG_FATIGUE), rows) for rows in (700, 2**16)
    )
    assert small_batches.estimate_fatigue() == large_batches.estimate_fatigue()
    assert np.array_equal(small_batches.compute_adjustment("arm"), large_batches.compute_adjustment("arm"))
    assert small_batches.compute_adjustment("arm").any()
    assert not small_batches.compute_adjustment("all").any()


def test_sampling_users_keeps_the_estimate_and_widens_its_interval(monkeypatch):
    total = build_estimator(generate_frame(**STRONG_FATIGUE)).compute_adjustment("arm")[0, :, 0]
    monkeypatch.setattr(sample, "MIN_ROWS", 1000)
    estimator = build_estimator(generate_frame(**STRONG_FATIGUE))
    sampled = estimator.compute_adjustment("arm")[0, :, 0]
    assert estimator.estimate_fatigue().sampled_share == pytest.approx(0.1)
    assert sampled.std() > 1.5 * total.std()
    assert sampled.sum() == pytest.approx(total.sum(), abs=2.5 * sampled.std() * len(sampled) ** 0.5)


def test_the_sample_never_exceeds_its_capacity():
    user_sample = sample.UserSample(10**9, 10**6, [], 0)
    batch = next(iter_batches(read_log(generate_frame(30_000, **STRONG_FATIGUE))))
    batch = replace(batch, cluster=np.zeros_like(batch.cluster))
    for _ in range(2 * sample.MAX_ROWS // len(batch)):
        user_sample.add_batch(batch, {}, ())
    assert len(user_sample.rows) == 1.5 * sample.MAX_ROWS


def equalize_gaps(table):
    position = compute_positions(table)
    start = table.timestamp.where(position == 0).groupby(table.user_id).ffill()
    time = start + pd.to_timedelta(40 * position, unit="s")
    return table.assign(timestamp=time, click_time=table.click_time + (time - table.timestamp))


@pytest.mark.parametrize(
    ("limit", "degrade", "message"),
    [
        ("no_users", lambda table: table.drop(columns="user_id"), "no user ids"),
        ("coarse_times", lambda table: table.assign(timestamp=table.timestamp.dt.floor("h")), "too coarse"),
        ("short_sessions", lambda table: table[compute_positions(table) < 2], "few of its sessions are long"),
        ("few_clicks", lambda table: table[:5000], "few clicks"),
        ("even_pace", equalize_gaps, "so even a pace"),
        (None, lambda table: table, "fewer clicks"),
    ],
)
def test_an_uninformative_log_reports_its_limitation(limit, degrade, message):
    fatigue = build_estimator(degrade(generate_frame(30_000, **STRONG_FATIGUE))).estimate_fatigue()
    assert fatigue.limit == limit
    assert message in " ".join(describe_fatigue(fatigue))


@pytest.mark.parametrize("unit", ["min", "10min", "h"])
def test_coarse_times_widen_the_interval_enough_to_cover_strong_fatigue(unit):
    table = generate_frame(**STRONG_FATIGUE)
    precise = build_estimator(table).compute_adjustment("arm")[0, :, 0]
    coarse = build_estimator(table.assign(timestamp=table.timestamp.dt.floor(unit))).compute_adjustment("arm")[0, :, 0]
    assert coarse.std() > precise.std()
    assert coarse.sum() == pytest.approx(precise.sum(), abs=1.96 * coarse.std() * len(coarse) ** 0.5)


def test_the_correction_changes_no_count_and_is_independent_of_other_arms():
    log = read_log(generate_frame(30_000, **STRONG_FATIGUE))
    scenario = Scenario(model="lr", arms="static,trimmed", by=["placement"])
    corrected, plain = (run(log, scenario.having(fatigue_correction=switch)).findings for switch in ("on", "off"))
    [comparison], [replayed] = corrected.comparisons, plain.comparisons
    assert corrected.arms == plain.arms
    assert (comparison.fatigue_corrected, replayed.fatigue_corrected, plain.fatigue) == (True, False, None)
    for name in ("ctr_lift", "clicks_change", "revenue_change"):
        assert getattr(comparison, name).value > getattr(replayed, name).value
        assert getattr(comparison.fatigue.users_differ, name).value == pytest.approx(getattr(replayed, name).value)

    def compute_segment_gain(result):
        segments = [segment for segment in result.segments if segment.column == "placement"]
        return sum(segment.comparisons[0].clicks_change.value * segment.arms["static"].clicks for segment in segments)

    total = (comparison.clicks_change.value - replayed.clicks_change.value) * plain.arms["static"].clicks
    assert compute_segment_gain(corrected) - compute_segment_gain(plain) == pytest.approx(total)
    with_more_arms = run(log, scenario.having(arms="static,trimmed,feedback", publish_every="1d")).findings
    assert (with_more_arms.comparisons[0], with_more_arms.fatigue) == (comparison, corrected.fatigue)


def test_the_correction_adds_no_revenue_under_cpm():
    scenario = Scenario(model="lr", arms="static,trimmed", pricing="cpm")
    [comparison] = run(read_log(generate_frame(30_000, **STRONG_FATIGUE)), scenario).findings.comparisons
    assert comparison.revenue_change.value == comparison.fatigue.users_differ.revenue_change.value


def test_exposure_is_the_decayed_count_of_ads_ignored_at_earlier_timestamps():
    random, row_count = np.random.default_rng(1), 300
    time_us, user = (
        np.sort(random.integers(0, 150, row_count)) * 50 * SECOND,
        random.integers(1, 4, row_count, np.int32),
    )
    clicked, shown = random.random((2, row_count)) < [[0.2], [0.7]]
    session, bucket = np.ones(row_count, np.int32), user.astype(np.int16)
    rows = sample.SampledRows(time_us, user, session, bucket, clicked, np.ones(row_count), np.zeros((row_count, 0)))
    histories = UserHistories(rows)
    age_us = time_us[:, None] - time_us
    counts = (user[:, None] == user) & (age_us > 0) & shown & ~clicked
    expected = (counts * np.exp2(-age_us.clip(min=0) / HALF_LIVES_US[:, None, None])).sum(axis=2)
    exposure = histories.compute_exposure(np.ones(row_count, np.bool_), shown[histories.order])
    assert exposure == pytest.approx(expected[:, histories.order], abs=1e-4)


def test_the_jacobian_matches_finite_differences_of_the_scores():
    random = np.random.default_rng(2)
    clicked = (random.random(200) < 0.3) | (np.arange(200) % 10 == 4)

    def draw_positions(knots, row_count):
        return random.uniform(0, len(knots) - 1, row_count).astype(np.float32)

    independent, real = (
        [draw_positions(knots, row_count) for knots in (EXPOSURE_KNOTS, MINUTE_KNOTS)]
        for row_count in (200, clicked.sum())
    )
    ad_score = random.standard_normal(200, np.float32)
    design = Design(np.arange(0, 201, 10), np.arange(20, dtype=np.int16), clicked, ad_score, *independent, *real)
    parameters = random.normal(0, 0.3, PARAMETER_COUNT)
    finite_differences = [
        (evaluate_equations(parameters - step, design)[1] - evaluate_equations(parameters + step, design)[1]).sum(
            axis=0
        )
        / 0.02
        for step in np.eye(PARAMETER_COUNT) * 0.01
    ]
    assert evaluate_equations(parameters, design)[2] == pytest.approx(np.transpose(finite_differences), abs=0.01)
