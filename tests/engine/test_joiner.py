import numpy as np
import pytest

from simulator.durations import HOUR, MINUTE, SECOND
from tests.engine.harness import make_impressions, make_stationary_log, simulate_arms

ONLINE_ONLY = {"arms": "online", "warmup": 0, "keep": 1, "retrain_every": "never", "guard": "off", "publish_every": 0}
WINDOW_US = 10 * MINUTE


def run_joiner(training_examples, time_us, delay_us, **settings):
    """Return the training labels and the (joined, late, lost) counts. A final impression advances the clock."""
    log = make_impressions([*time_us, 5 * HOUR], [*delay_us, -1])
    records = simulate_arms(log, **ONLINE_ONLY | settings)["online"].records
    return [label for _, label in training_examples[:-1]], (records.joined, records.late, records.lost)


def test_a_click_joins_if_its_delay_is_at_most_the_window(training_examples):
    assert run_joiner(training_examples, [0, 1, 2], [WINDOW_US - 1, WINDOW_US, WINDOW_US + 1]) == (
        [True, True, False],
        (2, 1, 0),
    )


@pytest.mark.parametrize("emit", ["at-close", "on-click"])
def test_a_joined_click_emits_one_positive_and_no_negative(training_examples, emit):
    assert run_joiner(training_examples, [0], [SECOND], emit=emit) == ([True], (1, 0, 0))


def test_a_resent_click_follows_its_negative(training_examples):
    assert run_joiner(training_examples, [0], [HOUR], late_clicks="resend") == ([False, True], (0, 1, 0))


@pytest.mark.parametrize(
    ("fault", "labels", "clicks"),
    [
        ("click-outage:", [False, False, False, True], (1, 0, 2)),
        ("click-loss:rate=1,", [False, False, False, True], (1, 0, 2)),
        ("click-lag:delay=9m,", [False, True, False, True], (2, 1, 0)),
        ("clock-skew:offset=9m,", [False, True, False, True], (2, 1, 0)),
        ("clock-skew:offset=-1m,", [True, False, False, True], (2, 0, 1)),
        ("click-flood:rate=1,", [True, True, True, True], (3, 0, 0)),
        ("impression-outage:", [True, True], (2, 0, 1)),
        ("overflow:capacity=2,", [True, True, True], (3, 0, 0)),
        ("crash:", [True], (1, 0, 2)),
    ],
)
def test_each_fault_changes_labels_and_click_counts_as_specified(training_examples, fault, labels, clicks):
    """The fault runs from minute 1 to minute 5: over the first ad's click and the next two ads."""
    time_us, delay_us = [0, 2 * MINUTE, 3 * MINUTE, 6 * MINUTE], [2 * MINUTE, SECOND, -1, SECOND]
    assert run_joiner(training_examples, time_us, delay_us, fault=f"{fault}start=1m,duration=4m") == (labels, clicks)


def test_peak_size_and_label_age_are_counted():
    log = make_impressions([0, MINUTE, WINDOW_US, 2 * HOUR], [-1] * 4)
    records = simulate_arms(log, **ONLINE_ONLY | {"publish_every": "1h"})["online"].records
    assert records.peak_size == 3
    assert (records.served_label_count, records.total_label_age_ms) == (3, (60 + 59 + 50) * 60_000)


def test_a_click_is_invisible_to_features_until_it_arrives():
    def compute_score_at_20s(delay_us):
        rng = np.random.default_rng(0)
        past = np.sort(rng.integers(0, HOUR, 500))
        log = make_impressions(
            [*past, HOUR + 5 * SECOND, HOUR + 20 * SECOND], [*rng.integers(-9, 9, 500), delay_us, -1]
        )
        return simulate_arms(log, **ONLINE_ONLY | {"arms": "feedback"})["feedback"].score[-1]

    assert (
        compute_score_at_20s(45 * SECOND)
        == compute_score_at_20s(15 * SECOND)
        == compute_score_at_20s(-1)
        != compute_score_at_20s(SECOND)
    )


@pytest.mark.parametrize("correction", ["rescale", "resend"])
@pytest.mark.parametrize(
    "settings", [{}, {"negative_rate": 0.2, "retrain_every": "12h"}, {"emit": "on-click", "model": "gbdt-lr"}]
)
def test_corrections_restore_calibration_when_the_window_catches_half_the_clicks(correction, settings):
    log = make_stationary_log(1, 200_000, 48, 0.1)
    settings = {"arms": "online", "keep": 1, "window": "25s", "retrain_every": "never", "trees": 8} | settings
    corrected = simulate_arms(log, late_clicks=correction, **settings)["online"]
    assert corrected.compute_calibration() == pytest.approx(1, abs=0.03)
    assert corrected.records.trips == []
    assert simulate_arms(log, **settings)["online"].compute_calibration() < 0.7


def test_emit_on_click_starts_without_an_excess_of_positives():
    log = make_stationary_log(2, 100_000, 12, 0.05)
    trace = simulate_arms(log, arms="online", keep=1, window="1h", emit="on-click")["online"]
    assert trace.compute_calibration(slice(0, 10_000)) == pytest.approx(1, abs=0.15)
