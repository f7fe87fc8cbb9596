"""The click join, deduplication and row order."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest

from replay.logs import prepare, read_log
from simulator.durations import SECOND
from tests.logs.sample import (
    assert_reads_as,
    assert_same_rows,
    make_sample,
    read_chunks,
    read_ids,
    read_impressions,
    to_labels,
)

FRAME = make_sample()
IMPRESSIONS = FRAME.drop(columns=["click_time", "dwell"])
CLICKS = FRAME.dropna(subset="click_time")[["impression_id", "click_time", "dwell"]].rename(
    columns={"click_time": "timestamp"}
)


def test_clicks_may_be_a_separate_file_or_event_rows(tmp_path):
    assert_reads_as(IMPRESSIONS, FRAME, clicks=CLICKS)
    assert_reads_as(to_labels(FRAME), FRAME, clicks=CLICKS)
    events = pd.concat([IMPRESSIONS.assign(event="impression"), CLICKS.assign(event="Click", user_id="someone else")])
    assert_reads_as(events.sort_values("timestamp"), FRAME)
    IMPRESSIONS.to_csv(tmp_path / "shown.csv")
    CLICKS.to_csv(tmp_path / "clicks.csv")
    assert_reads_as(tmp_path, FRAME, clicks=tmp_path / "clicks.csv")


def test_labels_without_click_times_get_assumed_delays():
    log = read_log(to_labels(FRAME), click_delay="30s")
    assert (log.summary.click_times, log.summary.click_delay, log.assumed_delay.median_us) == (
        "assumed",
        "30s",
        30 * SECOND,
    )
    assert not read_impressions(log).delay_us.any()
    assert read_impressions(log).clicked.tolist() == read_impressions(read_log(FRAME)).clicked.tolist()
    assert read_log(FRAME).assumed_delay is None


def make_unordered_log(seed, rows=300):
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, rows // 2, rows)
    impressions = pd.DataFrame(
        {
            "timestamp": 1_700_000_000 + rng.integers(0, 12, rows),
            "impression_id": ids,
            "user_id": ids % 3,
            "site": ids % 7,
            "retry": rng.integers(0, 9, rows),
        }
    )
    clicks = pd.DataFrame(
        {"impression_id": rng.integers(0, rows, rows), "timestamp": 1_700_000_003 + rng.integers(0, 60, rows)}
    )
    return impressions, clicks


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("out_of_core", [False, True])
def test_the_earliest_duplicate_is_joined_to_the_first_click(request, seed, out_of_core):
    if out_of_core:
        request.getfixturevalue("low_memory")
    impressions, clicks = make_unordered_log(seed)
    earliest = impressions.groupby("impression_id").timestamp.min().to_dict()
    click_times = defaultdict(list)
    for impression_id, click_time in clicks.itertuples(index=False):
        click_times[impression_id].append(click_time)
    order = sorted(earliest, key=lambda impression_id: (earliest[impression_id], impression_id))
    first_clicks = {
        impression_id: min(click_times[impression_id]) for impression_id in order if impression_id in click_times
    }

    log = read_log(impressions, clicks=clicks)
    rows, summary = read_impressions(log, min_rows=7), log.summary
    assert read_ids(log) == list(map(str, order))
    assert (
        rows.time_us.tolist()
        == [earliest[impression_id] * SECOND for impression_id in order]
        == [log.get_time_at_rank(n) for n in range(len(order))]
    )
    assert rows.clicked.tolist() == [impression_id in first_clicks for impression_id in order]
    assert rows.delay_us.tolist() == [
        max(first_clicks.get(impression_id, 0) - earliest[impression_id], 0) * SECOND for impression_id in order
    ]
    assert (summary.impressions, summary.clicks, summary.users) == (len(order), len(first_clicks), len(set(rows.user)))
    assert summary.duplicate_impressions == len(impressions) - len(order)
    assert summary.repeat_clicks == sum(len(click_times[impression_id]) - 1 for impression_id in first_clicks)
    assert summary.orphan_clicks == sum(
        len(times) for impression_id, times in click_times.items() if impression_id not in earliest
    )
    assert summary.early_clicks == sum(
        click_time < earliest[impression_id] for impression_id, click_time in first_clicks.items()
    )
    for rearranged in (impressions[::-1], impressions.sort_values("timestamp")):
        assert_same_rows(log, read_log(rearranged, clicks=clicks[::-1]))


def test_rows_without_ids_get_unique_ids_independent_of_row_order(low_memory):
    frame = make_unordered_log(0)[0].drop(columns="impression_id").assign(clicked=np.arange(300) % 2)
    log = read_log(frame)
    assert len(set(read_ids(log))) == len(set(read_impressions(log).key)) == 300
    assert_same_rows(log, read_log(frame.sort_values("timestamp")))
    assert read_impressions(log).key.tolist() == read_impressions(read_log(frame.assign(clicked=0))).key.tolist()


@pytest.mark.parametrize("rows", [1, 5, 37, 1000])
def test_rows_with_equal_timestamps_are_in_the_same_chunk(low_memory, rows):
    log = read_log(make_unordered_log(0)[0].drop(columns="impression_id").assign(clicked=0).sort_values("timestamp"))
    chunks = list(read_chunks(log, min_rows=rows))
    assert all(len(chunk) >= rows for chunk in chunks[:-1])
    assert all((chunk.time_us[rows - 1 :] == chunk.time_us[-1]).all() for chunk in chunks)
    assert sum(len(set(chunk.time_us)) for chunk in chunks) == 12
    assert np.concatenate([chunk.key for chunk in chunks]).tolist() == read_impressions(log).key.tolist()


def test_the_fingerprint_depends_on_every_column():
    fingerprints = {read_log(FRAME.assign(**{name: np.roll(FRAME[name], 1)})).fingerprint for name in FRAME}
    assert len(fingerprints | {read_log(FRAME).fingerprint}) == len(FRAME.columns) + 1


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (make_unordered_log(1)[0], {"clicks": make_unordered_log(1)[1]}),
        (FRAME.assign(tags=[[1, 2], []] * 60, share=FRAME.bid.round()), {"numeric": "share"}),
        (FRAME, {"features": "ad_type,value,site"}),
        (FRAME.assign(label="sale"), {"columns": {"clicked": ""}}),
        (to_labels(FRAME).drop(columns=["impression_id", "user_id"]), {"click_delay": "1m"}),
    ],
)
def test_a_prepared_log_round_trips(tmp_path, source, options):
    log = read_log(source, **options)
    prepare(log, tmp_path / "log.parquet")
    reloaded = read_log(tmp_path / "log.parquet")
    assert_same_rows(log, reloaded)
    assert (reloaded.summary, reloaded.assumed_delay) == (log.summary, log.assumed_delay)
    assert reloaded.exclude_leaks().summary == log.exclude_leaks().summary
