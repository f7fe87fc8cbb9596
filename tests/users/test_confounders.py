"""Each confounder that resembles fatigue has a measurable effect on a log without fatigue."""

import numpy as np
import pytest

from replay.experiments.generate import generate_table

NON_REACTIVE = {"fatigue": 0, "bursts": 0, "type_fatigue": 0, "ctr": 0.1, "users": 200_000, "features": 0}


def generate_sessions(**settings):
    log = generate_table(30_000, **NON_REACTIVE | settings).to_pandas().sort_values(["user_id", "timestamp"])
    gap = -log.groupby("user_id").timestamp.diff(-1).dt.total_seconds()
    last_mask = ~(gap < 1800)
    log = log.assign(
        clicked=log.click_time.notna(), gap=gap.mask(last_mask), last=last_mask, session=last_mask[::-1].cumsum()
    )
    return log.assign(length=log.groupby("session").clicked.transform("size"))


@pytest.fixture(scope="module")
def control_log():
    return generate_sessions()


def test_users_with_a_higher_ctr_have_longer_sessions(control_log):
    def compute_long_to_short_ctr_ratio(log):
        return log.clicked[log.length > 10].mean() / log.clicked[log.length < 4].mean()

    assert compute_long_to_short_ctr_ratio(control_log) == pytest.approx(1, abs=0.2)
    assert compute_long_to_short_ctr_ratio(generate_sessions(keen_stay=0.7)) > 2


def test_a_click_ends_the_session(control_log):
    ended = generate_sessions(click_ends_session=0.5)
    continue_rates = [1 - log["last"][log.clicked].mean() for log in (control_log, ended)]
    assert continue_rates[1] / continue_rates[0] == pytest.approx(0.5, abs=0.06)


def test_a_click_delays_the_next_ad():
    gaps = generate_sessions(click_pause="2m").groupby("clicked").gap.mean()
    assert gaps[True] - gaps[False] == pytest.approx(120, abs=15)


def test_sessions_differ_in_pace(control_log):
    def compute_pace_spread(log):
        return np.log(log.gap)[log.length > 20].groupby(log.session).mean().std()

    assert compute_pace_spread(control_log) < 0.3
    assert compute_pace_spread(generate_sessions(pace_spread=0.7)) > 0.55


@pytest.mark.parametrize("rows", [1, 3, 150_000])
def test_interrupted_sessions_keep_the_row_count_and_increasing_timestamps(rows):
    log = generate_table(rows, ctr=0.3, days=1, features=0, click_ends_session=0.9, click_pause="1h")
    times = log["timestamp"].to_numpy()
    assert len(times) == rows
    assert (np.diff(times).astype(int) > 0).all()
