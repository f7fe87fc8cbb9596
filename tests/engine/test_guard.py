from copy import replace
from functools import cache

import numpy as np
import pytest

from simulator.durations import DAY, HOUR
from simulator.training.detectors import Cusum, RiverDetector
from tests.engine.harness import make_stationary_log, simulate_arms

ONLINE = {"arms": "online", "keep": 1, "warmup": "12h"}
CLICKS_PER_HOUR = 200


@cache
def make_log(day_count, seed=0):
    return make_stationary_log(seed, day_count * 24 * 4000, day_count * 24, CLICKS_PER_HOUR / 4000)


def simulate_online(log, **settings):
    return simulate_arms(log, **ONLINE | settings)["online"]


def select_hours(log, trace, start, stop):
    return (trace.time_us >= log.time_us[0] + start * HOUR) & (trace.time_us < log.time_us[0] + stop * HOUR)


@pytest.mark.parametrize("lag_hours", [0, 1, 4])
def test_the_guard_prevents_most_of_an_outages_loss_and_reconnects_after_the_offline_lag(lag_hours):
    log, fault = make_log(2), "click-outage:start=20h,duration=6h"
    fault_free, unguarded = simulate_online(log), simulate_online(log, fault=fault, guard="off")
    guarded = simulate_online(log, fault=fault, offline_lag=f"{lag_hours}h")
    assert unguarded.compute_calibration(select_hours(log, unguarded, 23, 26)) < 0.4
    assert guarded.compute_log_loss() - fault_free.compute_log_loss() < 0.1 * (
        unguarded.compute_log_loss() - fault_free.compute_log_loss()
    )
    (trip,) = guarded.records.trips
    assert 0 < trip.resumed_us - (log.time_us[0] + (26 + lag_hours) * HOUR) < HOUR
    assert guarded.records.discarded == pytest.approx((6.3 + lag_hours) * 4000, rel=0.1)


@pytest.mark.parametrize(
    ("fault", "clicks"), [("click-outage:", 50), ("click-loss:rate=0.5,", 200), ("click-flood:rate=0.1,", 50)]
)
def test_the_guard_trips_within_a_few_expected_clicks(fault, clicks):
    records = simulate_online(make_log(1), fault=f"{fault}start=16h,duration=4h").records
    assert 0 <= records.trips[0].at_us - records.impacts[0].first_us[0] < clicks / CLICKS_PER_HOUR * HOUR


@pytest.mark.parametrize("guard", ["adwin", "page-hinkley"])
@pytest.mark.parametrize("fault", ["click-outage:", "click-flood:rate=0.2,"])
def test_rivers_detectors_trip_once_and_reconnect(guard, fault):
    log = make_log(1)
    (trip,) = simulate_online(log, guard=guard, fault=f"{fault}start=18h,duration=3h").records.trips
    assert 18 * HOUR < trip.at_us - log.time_us[0] < 20 * HOUR < 21 * HOUR < trip.resumed_us - log.time_us[0]


@pytest.mark.parametrize("kind", ["cusum", "adwin", "page-hinkley"])
def test_every_detector_discards_exactly_the_audited_periods(kind):
    def has_alarm(unaudited_periods):
        """Each period expects 8 clicks and gets none."""
        detector, alarm = Cusum() if kind == "cusum" else RiverDetector(kind), False
        for _ in range(40):
            alarm |= detector.update(np.full(16, 0.5), np.zeros(16, bool))
            detector.end_period()
            detector.discard_periods(keep_count=unaudited_periods)
        return alarm

    assert not has_alarm(0)
    assert not has_alarm(1)
    assert has_alarm(20)


@pytest.mark.parametrize("window", ["5s", "1h"])
def test_a_short_window_does_not_trip_the_guard_and_scores_are_unchanged(window):
    guarded, unguarded = (simulate_online(make_log(3), window=window, guard=guard) for guard in ("cusum", "off"))
    assert guarded.records.trips == []
    assert np.array_equal(guarded.score, unguarded.score)


@pytest.mark.parametrize("retrain_every", ["1d", "never"])
def test_a_real_ctr_drop_is_learned_but_a_long_click_loss_is_not(retrain_every):
    log = make_log(4)
    removed_mask = (log.time_us > log.time_us[0] + DAY) & (np.arange(len(log)) % 2 == 0)
    ctr_drop = simulate_online(replace(log, clicked=log.clicked & ~removed_mask), retrain_every=retrain_every)
    assert ctr_drop.compute_calibration(select_hours(log, ctr_drop, 30, 48)) == pytest.approx(1, abs=0.1)

    click_loss = simulate_online(log, retrain_every=retrain_every, fault="click-loss:rate=0.5,start=1d,duration=48h")
    assert click_loss.compute_calibration(select_hours(log, click_loss, 24, 72)) == pytest.approx(1, abs=0.1)
    assert len(click_loss.records.trips) == 1


def test_the_guard_reads_labels_at_any_publish_cadence():
    fault = "click-outage:start=16h,duration=2h"
    frequent, infrequent = (
        simulate_online(make_log(1), fault=fault, publish_every=interval).records for interval in ("1m", "10h")
    )
    assert abs(frequent.trips[0].at_us - infrequent.trips[0].at_us) < HOUR / 20
    assert infrequent.impacts[0].learned_count == 0 < frequent.impacts[0].learned_count


def test_a_stream_fault_hides_clicks_from_feedback_features():
    log = make_stationary_log(0, 40_000, 24, 0.3, users=20)
    settings = {"arms": "feedback", "policy": "backoff", "publish_every": "never", "guard": "off"}
    fault_free, joiner, stream = (
        simulate_arms(log, **settings, fault=fault)["feedback"]
        for fault in ([], "click-outage:start=9h,duration=6h", "click-outage:start=9h,duration=6h,scope=stream")
    )
    assert np.array_equal(fault_free.shown, joiner.shown)
    assert np.array_equal(fault_free.clicked, stream.clicked)
    assert (fault_free.shown != stream.shown)[select_hours(log, fault_free, 9, 15)].mean() > 0.1
