import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from benchmarks.real_logs import DATA_DIRECTORY
from replay.logs import prepare, read_log
from tests.logs.sample import make_traffic, read_impressions
from tests.markers import requires_real_logs

ROW_COUNT = 20_000


def make_leaky_frame(ctr):
    rng = np.random.default_rng(0)
    strong = rng.normal(0, 2, ROW_COUNT)
    clicked = strong + rng.logistic(size=ROW_COUNT)
    clicked = clicked > np.quantile(clicked, 1 - ctr)
    return pd.DataFrame(
        {
            "timestamp": 1_700_000_000 + np.arange(ROW_COUNT),
            "clicked": clicked,
            "strong": strong,
            "strong_bands": [f"band {n}" for n in np.clip(strong, -2, 2).round()],
            "page": [f"p{n}" for n in rng.integers(0, 5000, ROW_COUNT)],
            "leak_seconds": rng.poisson(np.where(clicked, 30, 10)),
            "leak_rare": np.where(clicked & (rng.random(ROW_COUNT) < 0.06), "bought", "nothing"),
            "leak_missing": np.where(clicked & (rng.random(ROW_COUNT) < 0.2), rng.random(ROW_COUNT), np.nan),
            "leak_text": np.where(clicked | (rng.random(ROW_COUNT) < 0.03), "hovered", "passed"),
        }
    )


@pytest.mark.parametrize("ctr", [0.04, 0.45])
def test_leaks_are_excluded_and_strong_valid_features_are_kept(ctr):
    log = read_log(make_leaky_frame(ctr))
    checked = log.exclude_leaks()
    assert list(checked.summary.left_out) == ["leak_missing", "leak_rare", "leak_seconds", "leak_text"]
    assert checked.summary.features == ["page", "strong", "strong_bands"]
    expected = read_log(make_leaky_frame(ctr), features=checked.summary.features)
    assert checked.schema == expected.schema
    np.testing.assert_array_equal(read_impressions(checked).categories, read_impressions(expected).categories)
    np.testing.assert_array_equal(read_impressions(checked).numeric, read_impressions(expected).numeric)


def test_a_user_selected_feature_is_kept_even_if_it_leaks():
    log = read_log(make_leaky_frame(0.1), features=["leak_seconds"])
    assert log.exclude_leaks().summary.features == ["leak_seconds"]


def test_a_log_too_small_for_leak_checks_gets_a_note():
    assert "too few clicks" in read_log(make_leaky_frame(0.3)[:30]).exclude_leaks().summary.notes[-1]


@requires_real_logs
def test_kuairand_outcomes_are_excluded_when_the_format_is_not_detected():
    table = pq.read_table(DATA_DIRECTORY / "kuairand").rename_columns(
        {"time_ms": "ts", "is_click": "click", "video_id": "item"}
    )
    log = read_log(table)
    summary = log.exclude_leaks().summary
    assert {"play_time_ms", "watch_ratio", "long_view", "finish", "is_comment", "comment_stay_time"} <= set(
        summary.left_out
    )
    assert {"item", "tab", "duration_ms", "author_id", "tag", "user_id"} <= set(summary.features)


LOG = make_traffic()
CLICKED, UNIFORM = LOG.click_time.notna(), np.random.default_rng(1).random(len(LOG))


@pytest.mark.parametrize(
    "column",
    [
        pytest.param(CLICKED | (UNIFORM < 0.6), id="a value that is never clicked"),
        pytest.param(np.where(CLICKED, 0.2, 0.004) > UNIFORM, id="a value that nearly implies a click"),
        pytest.param(CLICKED.groupby(LOG.user_id).transform("sum"), id="a user's total"),
        pytest.param(CLICKED.groupby(LOG.user_id).transform("mean") + 0.01, id="a user's smoothed rate"),
        pytest.param([[n % 9, *[99] * leak] for n, leak in enumerate(CLICKED & (UNIFORM < 0.3))], id="a tag"),
        pytest.param(LOG.impression_id.map("s{}".format), id="a value for each row"),
    ],
)
def test_a_leaking_or_unique_column_is_detected_from_its_values(column):
    assert list(read_log(LOG.assign(x=column)).exclude_leaks().summary.left_out) == ["x"]


def test_an_outcome_is_excluded_by_name_but_user_history_is_kept():
    earlier_clicks = CLICKED.groupby(LOG.user_id).cumsum() - CLICKED
    log = read_log(LOG.assign(is_converted=0, past_conversions=earlier_clicks))
    assert list(log.exclude_leaks().summary.left_out) == ["is_converted"]
    assert "is_converted" not in log.pre_impression_columns


def test_an_unused_leaking_column_is_not_a_pre_impression_column():
    known = read_log(LOG.assign(x=CLICKED, y=UNIFORM), features="site").pre_impression_columns
    assert ("x" in known, "y" in known) == (False, True)


@pytest.mark.parametrize(
    ("value", "known"), [(UNIFORM, True), (UNIFORM * CLICKED, False), (UNIFORM / 1000 + CLICKED, False)]
)
def test_a_value_that_leaks_the_label_is_not_a_pre_impression_column(value, known):
    log = read_log(LOG.assign(value=value))
    assert (log.schema.value_known_before, "value" in log.pre_impression_columns) == (known, known)


def test_a_value_from_the_click_file_is_not_known_before_the_impression(tmp_path):
    clicks = LOG.dropna()[["impression_id", "click_time"]].assign(value=0.5)
    log = read_log(LOG.drop(columns="click_time").assign(value=np.where(UNIFORM < 0.9, 0.5, np.nan)), clicks=clicks)
    prepare(log, tmp_path / "log.parquet")
    assert not log.schema.value_known_before
    assert not read_log(tmp_path / "log.parquet", features="site").schema.value_known_before


def test_integers_are_numeric_by_name_or_ctr_trend_unless_named_like_ids():
    correlated = (1000 * UNIFORM ** (1 - CLICKED / 2)).astype(int)
    log = LOG.assign(
        floor_cents=LOG.index % 97, x=correlated, campaign_id=correlated, page=LOG.index % 997, bid=LOG.index % 31
    )
    assert read_log(log).exclude_leaks().summary.quantities == ["bid", "floor_cents", "x"]
    assert read_log(log, categorical="x,bid").exclude_leaks().schema.numeric == ("floor_cents",)
    declared = read_log(log, numeric="bid,floor_cents,x")
    np.testing.assert_array_equal(
        read_impressions(read_log(log).exclude_leaks()).numeric, read_impressions(declared).numeric
    )
