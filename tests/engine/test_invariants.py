"""Invariants that hold for any scenario."""

import gc
from copy import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simulator.durations import SECOND
from simulator.events import Impressions
from simulator.training.trainer import Trainer
from tests.engine.harness import START_US, make_stationary_log, make_tied_log, simulate_arms

FAULTS = st.builds(
    "{}{}{}".format,
    st.sampled_from(
        [
            "click-outage:",
            "click-loss:rate=0.6,",
            "click-lag:delay=40s,",
            "click-flood:rate=0.7,",
            "impression-outage:",
            "crash:",
            "clock-skew:offset=-6s,",
            "clock-skew:offset=9s,",
        ]
    ),
    st.sampled_from(["start=20m,duration=15m", "start=25m,duration=30s", "start=15m,duration=20m,mtbf=3m,mttr=1m"]),
    st.sampled_from(["", ",scope=stream"]),
) | st.just("overflow:capacity=3,start=20m,duration=10m")
SCENARIOS = st.fixed_dictionaries(
    {
        "model": st.sampled_from(["gbdt-lr", "lr", "gbdt"]),
        "trees": st.just(4),
        "warmup": st.sampled_from(["10m", "0"]),
        "window": st.sampled_from(["10s", "0", "5m"]),
        "emit": st.sampled_from(["at-close", "on-click"]),
        "late_clicks": st.sampled_from(["drop", "rescale", "resend"]),
        "publish_every": st.sampled_from(["1m", "7s", "25m", "never"]),
        "retrain_every": st.sampled_from(["20m", "never"]),
        "offline_lag": st.sampled_from(["0", "15m"]),
        "retrain_takes": st.sampled_from(["0", "5m", "30m"]),
        "train_rows": st.sampled_from([100, 100_000]),
        "negative_rate": st.sampled_from([1, 0.4]),
        "keep": st.sampled_from([0.8, 1]),
        "guard": st.sampled_from(["cusum", "off"]),
        "fault": st.lists(FAULTS, max_size=3),
    }
)


def make_long_log(seed):
    return make_tied_log(seed, rows=3000, seconds=7200, users=40)


def summarize_records(records):
    impacts = [
        (impact.wrong_label_count, impact.learned_count, impact.first_us.tolist(), impact.last_us.tolist())
        for impact in records.impacts
    ]
    return vars(records) | {"impacts": impacts}


@settings(max_examples=30)
@given(seed=st.integers(0, 999), scenario=SCENARIOS, chunk_rows=st.sampled_from([53, 700]))
def test_the_result_does_not_depend_on_chunks_or_threads(seed, scenario, chunk_rows):
    log = make_long_log(seed)
    unchunked, chunked = simulate_arms(log, **scenario), simulate_arms(log, chunk_rows, threads=3, **scenario)
    for arm, trace in unchunked.items():
        assert np.array_equal(trace.score, chunked[arm].score)
        assert np.array_equal(trace.shown, chunked[arm].shown)
        assert not trace.records or summarize_records(trace.records) == summarize_records(chunked[arm].records)


@settings(max_examples=30)
@given(seed=st.integers(0, 999), scenario=SCENARIOS, second=st.sampled_from([600, 1800, 1801, 3000, 4321]))
def test_future_events_do_not_affect_earlier_scores_and_decisions(seed, scenario, second):
    log, other, now_us = make_long_log(seed), make_long_log(seed + 1), START_US + second * SECOND
    past = log[log.time_us <= now_us]
    # Clicks that have not arrived are future events too, so move, remove or add them at random.
    pending_mask = ~past.clicked | (past.time_us + past.delay_us >= now_us)
    rng = np.random.default_rng(seed)
    past = replace(
        past,
        clicked=np.where(pending_mask, rng.random(len(past)) < 0.3, past.clicked),
        delay_us=np.where(pending_mask, now_us - past.time_us + rng.integers(0, 30, len(past)) * SECOND, past.delay_us),
    )
    changed = Impressions.concat([past, other[other.time_us > now_us]])

    before, after = simulate_arms(log, has_dwell=True, **scenario), simulate_arms(changed, has_dwell=True, **scenario)

    for arm, trace in before.items():
        past_count = np.count_nonzero(trace.time_us <= now_us)
        assert np.array_equal(trace.score[:past_count], after[arm].score[:past_count])
        assert np.array_equal(trace.shown[:past_count], after[arm].shown[:past_count])
    assert not np.array_equal(before["static"].clicked, after["static"].clicked)


@settings(max_examples=40)
@given(seed=st.integers(0, 999), scenario=SCENARIOS, faults=st.lists(FAULTS, min_size=1, max_size=4))
def test_under_any_faults_clicks_are_conserved_scores_are_finite_and_learning_resumes(seed, scenario, faults):
    log = make_long_log(seed)
    scenario = scenario | {"fault": faults, "arms": "online,feedback", "model": "lr", "publish_every": "1m"}
    for trace in simulate_arms(log, **scenario | {"window": "10s", "retrain_every": "never"}).values():
        records = trace.records
        assert records.joined + records.late + records.lost == np.count_nonzero(trace.shown & trace.clicked)
        assert np.array_equal(trace.clicked, log.clicked[-len(trace.clicked) :])
        assert ((trace.score > 0) & (trace.score < 1)).all()
        assert all(trip.resumed_us for trip in records.trips)
        assert records.publishes > 45  # the faults end with over 80 minutes to go


@pytest.mark.parametrize(
    "change", [{"window": "1s"}, {"negative_rate": 0.1}, {"train_rows": 100}, {"emit": "on-click"}]
)
def test_the_static_arm_is_independent_of_online_training_settings(change):
    log = make_long_log(0)
    default, changed = (simulate_arms(log, model="gbdt-lr", trees=4, **settings) for settings in ({}, change))
    assert np.array_equal(default["static"].score, changed["static"].score)
    assert np.array_equal(default["static"].score, default["trimmed"].score)


def test_every_trimming_arm_holds_its_share_and_explores_the_same_impressions():
    arms = simulate_arms(make_stationary_log(0, 125_000, 24, 0.05), keep=0.3, explore=0.3 - 1e-9)
    trimming = [arms[arm].shown for arm in ("trimmed", "online", "feedback")]
    assert all(abs(shown.mean() - 0.3) < 0.003 for shown in trimming)
    assert np.logical_and.reduce(trimming).mean() > 0.295
    for arm, trace in simulate_arms(make_stationary_log(0, 125_000, 24, 0.05)).items():
        assert abs(trace.shown.mean() - (1 if arm == "static" else 0.8)) < 0.001


def test_min_score_replaces_the_pacer():
    log = make_stationary_log(0, 20_000, 24, 0.05)
    trace = simulate_arms(log, arms="feedback", min_score=0.04, explore=0)["feedback"]
    assert np.array_equal(trace.shown, trace.score >= 0.04)
    assert 0 < trace.shown.mean() < 1


def test_a_finished_arm_is_freed_without_a_garbage_collection():
    gc.collect()
    gc.disable()
    try:
        simulate_arms(make_long_log(0), retrain_every="20m", retrain_takes="50m")
        assert not any(type(instance) is Trainer for instance in gc.get_objects())
    finally:
        gc.enable()
