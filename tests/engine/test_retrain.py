import numpy as np
import pytest

from simulator.durations import DAY, HOUR, MINUTE, SECOND
from simulator.models.lr import LogisticRegression
from tests.engine.harness import START_US, make_impressions, make_stationary_log, simulate_arms

ONLINE = {"arms": "online", "keep": 1, "guard": "off"}
NO_WARMUP_OR_LAG = ONLINE | {"warmup": 0, "offline_lag": 0}


@pytest.fixture
def retrain_samples(monkeypatch):
    """The sample that each retrain receives."""
    samples, retrain = [], LogisticRegression.retrain

    def record_and_retrain(model, training, *args):
        samples.append(training.sample)
        return retrain(model, training, *args)

    monkeypatch.setattr(LogisticRegression, "retrain", record_and_retrain)
    return samples


def test_a_retrain_takes_impressions_older_than_the_window_with_the_clicks_that_have_arrived(retrain_samples):
    time_us = np.array([0, 1, 2, 50, 51, 70]) * MINUTE
    log = make_impressions(time_us, [SECOND, 59 * MINUTE, 58 * MINUTE + 1, SECOND, SECOND, -1])
    simulate_arms(log, **NO_WARMUP_OR_LAG, retrain_every="1h")
    assert [sample.labels.tolist() for sample in retrain_samples] == [[True, True, False, True]]


def test_offline_lag_moves_the_cutoff_earlier_and_the_new_model_catches_up(retrain_samples, training_examples):
    log = make_impressions(np.arange(0, 100) * MINUTE, [29 * MINUTE] * 100, ad=np.arange(1, 101))
    simulate_arms(log, **NO_WARMUP_OR_LAG | {"offline_lag": "25m"}, retrain_every="1h")
    # More recent ads get no weight, because no click has had so short a delay.
    assert retrain_samples[0].labels.tolist() == [True] * 7
    ads = np.array([ad for ad, _ in training_examples]) - 1
    assert (np.flatnonzero(np.unique(ads, return_counts=True)[1] == 2)).tolist() == list(range(26, 50))


def test_a_retrain_uses_at_most_train_rows_and_only_shown_ads(retrain_samples):
    log = make_stationary_log(0, 30_000, 48, 0.02)
    simulate_arms(log, 1000, **NO_WARMUP_OR_LAG, train_rows=1000, retrain_every="12h")
    assert [len(sample) for sample in retrain_samples] == [1000] * 3
    retrain_samples.clear()
    trace = simulate_arms(log, arms="online", keep=0.5, warmup=0, retrain_every="1d")["online"]
    assert len(retrain_samples[0]) == np.count_nonzero(
        trace.shown & (trace.time_us <= log.time_us[0] + DAY - 70 * MINUTE)
    )


def test_a_retrained_model_serves_only_after_retrain_takes():
    time_us = np.arange(0, 3 * HOUR, MINUTE)
    log = make_impressions(time_us, np.where(np.arange(len(time_us)) % 9, -1, 0))
    settings = NO_WARMUP_OR_LAG | {"publish_every": "never", "retrain_every": "1h", "retrain_takes": "20m"}
    trace = simulate_arms(log, **settings)["online"]
    changes = trace.time_us[1:][np.diff(trace.score) != 0] - START_US
    assert changes.tolist() == [81 * MINUTE, 141 * MINUTE]


def test_a_retrained_model_learns_each_label_since_its_cutoff_once(training_examples):
    log = make_impressions(np.arange(0, 100) * MINUTE, [-1] * 100, ad=np.arange(1, 101))
    simulate_arms(log, **NO_WARMUP_OR_LAG, retrain_every="1h", retrain_takes="20m", publish_every="5m")
    ads, counts = np.unique([ad for ad, _ in training_examples], return_counts=True)
    repeated = np.flatnonzero(counts == 2)  # by the old model and by the new, which went live after the publish at 75m
    assert (len(ads), counts.max(), repeated.tolist()) == (96, 2, list(range(51, 66)))


@pytest.mark.parametrize("model", ["lr", "gbdt-lr"])
@pytest.mark.parametrize("train_rows", [500_000, 2000])
def test_a_model_swap_keeps_the_log_loss_on_rare_ids(model, train_rows):
    rng = np.random.default_rng(0)
    user = rng.integers(1, 3001, 120_000)
    clicked = rng.random(len(user)) < np.where(user % 2, 0.7, 0.1)
    log = make_impressions(np.sort(rng.integers(0, 30 * HOUR, len(user))), np.where(clicked, SECOND, -1), user)
    settings = ONLINE | {"model": model, "trees": 8, "warmup": "4h", "train_rows": train_rows}
    kept, swapped = (simulate_arms(log, **settings, retrain_every=interval)["online"] for interval in ("never", "1d"))
    after_swap_mask = kept.time_us > log.time_us[0] + 28 * HOUR
    assert not np.array_equal(swapped.score[after_swap_mask], kept.score[after_swap_mask])
    assert swapped.compute_log_loss(after_swap_mask) < 1.01 * kept.compute_log_loss(after_swap_mask)


def test_a_retrain_restores_calibration_after_an_outage():
    log = make_stationary_log(3, 100_000, 36, 0.05)
    settings = ONLINE | {"warmup": "6h", "fault": "click-outage:start=20h,duration=9h", "publish_every": "10m"}
    trace = simulate_arms(log, **settings, retrain_every="1d")["online"]
    hour = (trace.time_us - log.time_us[0]) // HOUR
    assert trace.compute_calibration(hour == 28) < 0.3
    assert trace.compute_calibration(hour == 30) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("model", ["lr", "gbdt", "gbdt-lr"])
@pytest.mark.parametrize("sampling", [{}, {"negative_rate": 0.025}, {"sample_rate": 0.2, "train_rows": 3000}])
def test_down_sampling_is_corrected_exactly_once(model, sampling):
    log = make_stationary_log(4, 300_000, 72, 0.06)
    arms = simulate_arms(log, arms="static,online", keep=1, model=model, trees=16, window="1h", warmup="1d", **sampling)
    assert arms["static"].compute_calibration() == pytest.approx(1, abs=0.03)
    assert arms["online"].compute_calibration() == pytest.approx(1, abs=0.03)
