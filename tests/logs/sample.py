"""Sample logs, and assertions that compare logs."""

import csv
from dataclasses import fields
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd

from replay.logs import read_log
from simulator.events import Impressions

START = datetime(2025, 3, 20, 9, 30, tzinfo=UTC)
START_US = int(START.timestamp()) * 10**6
DAY_SECONDS = 86_400
START_SECONDS = int(datetime(2025, 3, 3, tzinfo=UTC).timestamp())


def make_sample(row_count=120, seed=0):
    """Return a log in time order, with tied timestamps, missing values and every kind of column."""
    rng = np.random.default_rng(seed)
    times = [START + timedelta(seconds=int(s)) for s in np.sort(rng.integers(0, row_count, row_count)) * 307]
    clicked = rng.random(row_count) < 0.3
    clicks = [
        t + timedelta(seconds=int(rng.integers(1, 900))) if c else None for t, c in zip(times, clicked, strict=True)
    ]
    return pd.DataFrame(
        {
            "timestamp": pd.to_datetime(times),
            "impression_id": rng.permutation(row_count) + 1,
            "user_id": [f"u{n}" if n else None for n in rng.integers(0, 12, row_count)],
            "click_time": pd.to_datetime(clicks, utc=True),
            "ad_type": rng.choice(["banner", "video"], row_count),
            "dwell": np.where(clicked, rng.integers(1, 400, row_count) / 4, np.nan),
            "value": rng.integers(1, 300, row_count) / 100,
            "site": rng.choice(["news", "café", "a, b", 'the "best"'], row_count),
            "slot": pd.array([n or None for n in rng.integers(0, 6, row_count)], "Int64"),
            "bid": rng.integers(1, 20_000, row_count) / 8,
        }
    )


def make_traffic(row_count=20_000):
    """Return one week of impressions in epoch seconds, with a CTR of 8% and delays of about 25 seconds."""
    rng = np.random.default_rng(0)
    times = np.sort(rng.integers(START_SECONDS, START_SECONDS + 7 * DAY_SECONDS, row_count))
    clicks = np.where(rng.random(row_count) < 0.08, times + np.ceil(rng.lognormal(3.2, 1.5, row_count)), np.nan)
    users, sites = rng.integers(1, row_count // 20, row_count), rng.integers(0, 9, row_count)
    return pd.DataFrame(
        {
            "timestamp": times,
            "impression_id": np.arange(row_count),
            "user_id": users,
            "click_time": clicks,
            "site": sites,
        }
    )


def to_labels(frame):
    return frame.drop(columns="click_time").assign(clicked=frame.click_time.notna().astype(int))


def write_csv(path, *rows, delimiter=","):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def read_chunks(log, **chunk_options):
    """Yield the rows in batch order, with hashed values in place of encoded ids."""
    return (chunk.to_impressions(log.schema) for chunk in log.rows.iter_chunks(**chunk_options))


def read_impressions(log, **chunk_options):
    return Impressions.concat(list(read_chunks(log, **chunk_options)))


def read_ids(log):
    return [impression_id for array in log.iter_impression_ids() for impression_id in array.to_pylist()]


def assert_same_rows(log, other):
    assert log.schema == other.schema
    actual, expected = read_impressions(log), read_impressions(other)
    for field in fields(Impressions):
        np.testing.assert_array_equal(getattr(actual, field.name), getattr(expected, field.name), field.name)
    assert log.fingerprint == other.fingerprint
    assert read_ids(log) == read_ids(other)


def assert_reads_as(source, frame, **options):
    log, expected_log = read_log(source, **options), read_log(frame)
    assert_same_rows(log, expected_log)
    assert log.summary == expected_log.summary
