from copy import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simulator.durations import MINUTE, SECOND
from simulator.serving.features import FEEDBACK_FEATURES, FeedbackState
from simulator.sessions import SessionTracker
from tests.engine.harness import make_plan, make_source, make_tied_log, simulate_arms
from tests.engine.reference import NaiveFault, NaiveSimulator

ONLINE_ONLY = {"warmup": 0, "retrain_every": "never", "guard": "off"}
SETTINGS = st.fixed_dictionaries(
    {
        "arms": st.sampled_from(["feedback", "online"]),
        "window": st.sampled_from(["10s", "0", "1s", "1m"]),
        "publish_every": st.sampled_from(["7s", "0", "1s", "1m", "never"]),
        "emit": st.sampled_from(["at-close", "on-click"]),
        "keep": st.sampled_from([0.7, 1]),
        "policy": st.sampled_from(["threshold", "backoff", "frequency-cap"]),
        "feedback": st.sampled_from(["all", "session"]),
        "session_gap": st.sampled_from(["12s", "30m"]),
        "negative_rate": st.sampled_from([1, 0.5]),
        "sample_rate": st.sampled_from([1, 0.7]),
    }
)
FULL_SYSTEM_SETTINGS = st.fixed_dictionaries(
    {
        "arms": st.sampled_from(["online", "feedback"]),
        "warmup": st.sampled_from(["15m", "0"]),
        "window": st.sampled_from(["10s", "3m"]),
        "emit": st.sampled_from(["at-close", "on-click"]),
        "late_clicks": st.sampled_from(["drop", "rescale", "resend"]),
        "publish_every": st.sampled_from(["1m", "20s", "25m", "never"]),
        "retrain_every": st.sampled_from(["40m", "never"]),
        "offline_lag": st.sampled_from(["20m", "0", "1h", "3m"]),
        "retrain_takes": st.sampled_from(["0", "5m", "50m"]),
        "keep": st.sampled_from([1, 0.8]),
        "negative_rate": st.sampled_from([1, 0.5]),
    }
)
# The prefix of each fault's spec, and the equivalent `NaiveFault.size`.
FAULTS = {
    "click-outage:": 0,
    "click-loss:rate=1,": 0,
    "click-lag:delay=3m,": 3 * MINUTE,
    "click-flood:rate=1,": 0,
    "impression-outage:": 0,
    "crash:": 0,
    "overflow:capacity=2,": 2,
    "clock-skew:offset=-9s,": -9 * SECOND,
    "clock-skew:offset=5s,": 5 * SECOND,
}


def assert_matches_reference(training_examples, log, scenario, chunk_rows=None, has_dwell=False, fault=None):
    """Assert that the engine matches the naive simulator, and return the engine's records."""
    (spec,) = make_plan(log, **scenario).specs
    naive = NaiveSimulator(next(make_source(log).batches()), spec, has_dwell, fault)
    training_examples.clear()

    (trace,) = simulate_arms(log, chunk_rows, has_dwell, **scenario).values()

    np.testing.assert_allclose(trace.score, naive.score[naive.scored], rtol=1e-5)
    assert trace.shown.tolist() == naive.shown[naive.scored].tolist()
    assert training_examples == naive.trainer.learned
    for name in ("joined", "late", "lost", "peak_size"):
        assert getattr(trace.records, name) == getattr(naive, name)
    for name in ("discarded", "publishes", "retrains_us"):
        assert getattr(trace.records, name) == getattr(naive.trainer, name)
    assert [[trip.at_us, trip.resumed_us] for trip in trace.records.trips] == naive.trainer.trips
    return trace.records


def assert_matches_under_fault(fault, training_examples, seed, scenario, chunk_rows):
    log = make_tied_log(seed, rows=1000, seconds=9000, users=60)
    start_us = int(log.time_us[0]) + 65 * MINUTE
    naive_fault = NaiveFault(fault.partition(":")[0], start_us, start_us + 35 * MINUTE, FAULTS[fault])
    return assert_matches_reference(
        training_examples, log, scenario | {"fault": f"{fault}start=65m,duration=35m"}, chunk_rows, fault=naive_fault
    )


@settings(max_examples=40)
@given(seed=st.integers(0, 999), scenario=SETTINGS, chunk_rows=st.sampled_from([None, 1, 37]), has_dwell=st.booleans())
def test_the_engine_matches_the_naive_simulator(training_examples, seed, scenario, chunk_rows, has_dwell):
    assert_matches_reference(training_examples, make_tied_log(seed), ONLINE_ONLY | scenario, chunk_rows, has_dwell)


@pytest.mark.parametrize("fault", FAULTS)
@settings(max_examples=4)
@given(seed=st.integers(0, 999), scenario=FULL_SYSTEM_SETTINGS, chunk_rows=st.sampled_from([None, 37]))
def test_the_engine_matches_with_warm_up_retrains_a_fault_and_the_guard(
    training_examples, fault, seed, scenario, chunk_rows
):
    assert_matches_under_fault(fault, training_examples, seed, scenario, chunk_rows)


@pytest.mark.parametrize("delays", [{"offline_lag": "0"}, {"offline_lag": "20m", "retrain_takes": "20m"}])
def test_the_engine_matches_when_the_guard_trips_and_reconnects(training_examples, delays):
    scenario = {"arms": "online", "warmup": "15m", "window": "1m", "retrain_every": "1h"} | delays
    (trip,) = assert_matches_under_fault("click-outage:", training_examples, 0, scenario, 37).trips
    assert trip.resumed_us


@given(seed=st.integers(0, 999), has_dwell=st.booleans(), gap=st.sampled_from([5, 12, 1000]))
def test_session_features_match_a_scan_of_the_history(seed, has_dwell, gap):
    log = make_tied_log(seed)
    batch = next(make_source(log).batches())
    (spec,) = make_plan(log, **ONLINE_ONLY, arms="feedback", session_gap=f"{gap}s", keep=0.6).specs
    naive = NaiveSimulator(batch, spec, has_dwell)

    values = np.zeros((len(batch), len(FEEDBACK_FEATURES)), np.float32)
    batch = replace(batch, session=SessionTracker([gap * SECOND]).assign_sessions(batch)[gap * SECOND])
    FeedbackState(has_dwell=has_dwell).replay_batch(batch, naive.shown, batch.clicked, values)

    np.testing.assert_allclose(values, naive.values[:, 1:], rtol=1e-5)
