"""Session numbers, compared with a scan of each user's rows."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from simulator.events import Batch
from simulator.sessions import SessionTracker


def create_batch(user, time_us):
    unused = dict.fromkeys(["key", "cluster", "clicked", "delay_us", "ad_type", "dwell_us", "value", "ids", "numeric"])
    return Batch(row=np.arange(len(user)), time_us=time_us, user=user, **unused)


@given(seed=st.integers(0, 999), start_us=st.sampled_from([-50, 0, 10**15]), split_row=st.integers(0, 60))
def test_a_session_starts_at_the_first_row_and_after_an_interval_above_the_gap(seed, start_us, split_row):
    rng, gaps_us = np.random.default_rng(seed), [9, 3, 9, 1000]
    user, time_us = rng.integers(0, 4, 60, np.int32), start_us + np.sort(rng.integers(0, 100, 60))
    tracker = SessionTracker(gaps_us)

    chunks = [
        tracker.assign_sessions(create_batch(user[rows], time_us[rows]))
        for rows in (slice(split_row), slice(split_row, None))
    ]

    histories = [time_us[: row + 1][user[: row + 1] == user[row]] for row in range(len(user))]
    for gap_us in gaps_us:
        expected = [1 + sum(later - earlier > gap_us for earlier, later in pairwise(times)) for times in histories]
        assert np.concatenate([chunk[gap_us] for chunk in chunks]).tolist() == expected
