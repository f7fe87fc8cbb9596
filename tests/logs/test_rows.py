"""Anonymous users, shared impression ids, aggregated or sampled rows, filters, and encoded batches."""

import pickle
from copy import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from replay.logs import prepare, read_log
from simulator.errors import InputError
from tests.logs.sample import (
    DAY_SECONDS,
    START_SECONDS,
    assert_reads_as,
    assert_same_rows,
    make_traffic,
    read_impressions,
    to_labels,
)

LOG = make_traffic(4000)
ANONYMOUS_MASK = LOG.index % 4 == 0


@pytest.mark.parametrize("placeholder", ["0", "-1", "Unknown", "00000000-0000-0000-0000-000000000000"])
def test_a_placeholder_user_id_is_anonymous(placeholder):
    users = LOG.user_id.astype(str)
    log = read_log(LOG.assign(user_id=users.where(~ANONYMOUS_MASK, placeholder)))
    assert_same_rows(log, read_log(LOG.assign(user_id=users.where(~ANONYMOUS_MASK))))
    assert (log.summary.no_user, log.summary.anonymous, log.schema.has_anonymous) == ([placeholder], 1000, True)
    assert "25.0% of the impressions have no user" in log.summary.notes[0]


def test_a_real_user_0_is_kept_and_a_dominant_user_is_reported():
    assert read_log(LOG.assign(user_id=LOG.user_id - 1)).summary.anonymous == 0
    skewed = LOG.assign(user_id=LOG.user_id.where(~ANONYMOUS_MASK, 999))
    assert "--no-user 999" in read_log(skewed).summary.notes[0]
    assert read_log(skewed, no_user=999).summary.anonymous == 1000
    assert read_log(skewed.replace({"user_id": {999: 0}}), no_user="").summary.anonymous == 0


@pytest.mark.parametrize("out_of_core", [False, True])
def test_rows_that_share_an_id_are_duplicates_only_if_their_content_matches(request, out_of_core):
    if out_of_core:
        request.getfixturevalue("low_memory")
    slates = LOG[:300].assign(impression_id=np.arange(300) // 3, slot=np.arange(300) % 3)
    duplicated = pd.concat([slates.assign(ingested_at=1), slates[:30].assign(ingested_at=2)])
    log = read_log(duplicated)
    assert (log.summary.impressions, log.summary.duplicate_impressions) == (300, 30)
    assert (log.summary.clicks, len(set(read_impressions(log).key))) == (slates.click_time.count(), 300)
    assert_same_rows(log, read_log(duplicated[::-1]))


def test_clicks_that_match_several_impressions_are_rejected():
    pages = LOG.assign(impression_id=LOG.index // 3, slot=LOG.index % 3)
    impressions, clicks = pages.drop(columns="click_time"), pages.dropna()[["impression_id", "slot", "click_time"]]
    with pytest.raises(InputError, match=r"--column impression_id=impression_id\+slot"):
        read_log(impressions, clicks=clicks)
    log = read_log(impressions, clicks=clicks, columns={"impression_id": "impression_id + slot"})
    assert (log.summary.impressions, log.summary.clicks) == (len(LOG), len(clicks))
    assert log.summary.features == ["site", "slot", "user_id"]


def test_reused_ids_without_distinguishing_columns_are_rejected():
    with pytest.raises(InputError, match="may not identify an impression"):
        read_log(LOG[["timestamp", "click_time"]].assign(impression_id=LOG.index % 600))


def test_aggregated_rows_are_rejected_but_an_impression_count_feature_is_accepted():
    totals = pd.DataFrame(
        {"timestamp": START_SECONDS + 3600 * np.arange(50), "impressions": 90, "clicks": np.arange(50) % 2}
    )
    with pytest.raises(InputError, match="are totals"):
        read_log(totals, columns={"clicked": "clicks"})
    assert "impressions" in read_log(LOG.assign(impressions=90)).summary.features


def test_a_sample_is_rejected_unless_sampled_by_user():
    with pytest.raises(InputError, match=r"sampled by label: weight is 1 for clicks and 10.*whole history"):
        read_log(LOG.assign(weight=np.where(LOG.click_time.notna(), 1, 10)))
    with pytest.raises(InputError, match="--sampled-by user"):
        read_log(LOG.assign(sample_rate=0.1))
    assert read_log(LOG.assign(sample_rate=0.1, weight=LOG.site), sampled_by="user").summary.impressions == len(LOG)


@pytest.mark.parametrize("round_times", [lambda t: t.map("{:.5E}".format), lambda t: t.round(-4)])
def test_timestamps_that_lost_precision_are_rejected(round_times):
    with pytest.raises(InputError, match="lost digits"):
        read_log(to_labels(LOG).assign(timestamp=round_times(LOG.timestamp)))


def test_a_time_of_day_requires_a_date_column():
    expected, times = to_labels(LOG), pd.to_datetime(LOG.timestamp, unit="s").dt
    undated = expected.drop(columns="timestamp").assign(time=times.strftime("%H:%M:%S"))
    assert_reads_as(undated.assign(date=times.date), expected, time_format="%H:%M:%S")
    assert_reads_as(undated.assign(on=times.strftime("%Y%m%d")), expected, columns={"timestamp": "on+time"})
    with pytest.raises(InputError, match="has no date"):
        read_log(undated, time_format="%H:%M:%S")


def test_filters_select_impressions_by_column_and_by_time():
    expected = LOG[
        LOG.site.isin([1, 2])
        & LOG.timestamp.between(START_SECONDS + DAY_SECONDS, START_SECONDS + 3 * DAY_SECONDS, "left")
    ]
    assert_reads_as(LOG, expected, where={"Site": "1,2.0"}, since="2025-03-04", until="2025-03-06T01:00+01:00")
    assert_same_rows(read_log(LOG).filter_rows({"site": [1]}), read_log(LOG[LOG.site == 1]))
    impressions, clicks = LOG[["timestamp", "impression_id"]], LOG.dropna()[["impression_id", "click_time"]]
    assert (
        read_log(impressions, clicks=clicks, until="2025-03-04").summary.impressions
        == (LOG.timestamp < START_SECONDS + DAY_SECONDS).sum()
    )


def concat_batches(log, batch_size):
    return type(next(log.iter_batches())).concat(list(log.iter_batches(batch_size)))


@pytest.mark.parametrize("ids", [LOG.impression_id, LOG.impression_id // 2, None])
def test_a_prepared_or_pickled_log_yields_the_same_batches(ids, tmp_path):
    frame = LOG.assign(timestamp=LOG.timestamp // 10 * 10, bid=LOG.site / 7, cents=LOG.index % 99, converted=0)
    frame = frame.assign(uid="u" + frame.pop("user_id").astype(str), tags=[[1, 2], [3], [], None] * 1000)
    frame.assign(impression_id=ids).dropna(axis=1, how="all").to_parquet(tmp_path / "log.parquet")
    log = read_log(tmp_path / "log.parquet")
    prepare(log, tmp_path / "prepared.parquet")
    prepared = read_log(tmp_path / "prepared.parquet")
    assert prepared.is_portable
    assert (prepared.exclude_leaks().summary, set(prepared.pre_impression_columns)) == (
        log.exclude_leaks().summary,
        set(log.pre_impression_columns),
    )
    for extra_columns in ({}, {"raw": ["uid", "bid", "converted"]}, {"features": "converted"}):
        expected = concat_batches(log.exclude_leaks().with_columns(**extra_columns), 700)
        for other in (prepared, pickle.loads(pickle.dumps(prepared))):
            actual = concat_batches(other.exclude_leaks().with_columns(**extra_columns), 1500)
            assert expected.raw == actual.raw
            for name, array in vars(replace(expected, raw=None)).items():
                np.testing.assert_array_equal(array, getattr(replace(actual, raw=None), name), name)


def test_values_are_encoded_in_order_of_first_appearance():
    log = read_log(LOG.assign(user_id=LOG.user_id.where(~ANONYMOUS_MASK), page=LOG.index * 7919 % 3000, zone="a"))
    hashes = read_impressions(log).categories
    expected_ids, _ = pd.factorize(np.append(np.uint64(0), hashes))
    np.testing.assert_array_equal(concat_batches(log, 300).ids.ravel(), expected_ids[1:])


def test_only_a_log_that_streams_from_parquet_is_portable(tmp_path):
    times = pd.to_datetime(LOG.timestamp, unit="s").dt.strftime("%d.%m.%Y %H:%M:%S")
    LOG.assign(timestamp=times, user_id=LOG.user_id.map("u{}".format)).to_parquet(tmp_path / "log.parquet")
    log = read_log(tmp_path / "log.parquet")
    assert (log.is_portable, read_log(LOG).is_portable) == (True, False)
    pickled = pickle.dumps(log)
    assert len(pickled) < 8 * len(LOG)
    assert_same_rows(pickle.loads(pickled), log)
    assert pickle.loads(pickled).get_time_at_rank(99) == log.get_time_at_rank(99)


def test_an_edited_prepared_log_is_scanned_again(tmp_path):
    prepare(read_log(LOG), path := tmp_path / "log.parquet")
    table = pq.read_table(path)
    pq.write_table(table.set_column(table.column_names.index("site"), "site", [np.zeros(len(LOG), int)]), path)
    assert_same_rows(read_log(path), read_log(LOG.assign(site=0)))
