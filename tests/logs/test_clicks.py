"""Implausible click times, and clicks that do not cover the time span of the impressions."""

import numpy as np
import pandas as pd
import pytest

from replay.experiments.inspection import inspect_log
from replay.logs import prepare, read_log
from simulator.durations import MINUTE, SECOND, parse_time
from simulator.errors import InputError
from tests.logs.sample import DAY_SECONDS, START_SECONDS, assert_reads_as, make_traffic, read_impressions

LOG = make_traffic()
IMPRESSIONS, CLICKS = LOG.drop(columns="click_time"), LOG.dropna(subset="click_time")[["impression_id", "click_time"]]
DELAY = LOG.click_time - LOG.timestamp


def to_day_offset(time):
    return parse_time(time) / SECOND / DAY_SECONDS - START_SECONDS / DAY_SECONDS


@pytest.mark.parametrize("time_column", ["timestamp", "click_time"])
@pytest.mark.parametrize(("start", "end"), [(0, 2), (3, 4), (5, 7)])
def test_a_span_without_logged_clicks_is_excluded(time_column, start, end, tmp_path):
    lost_mask = LOG[time_column].between(
        START_SECONDS + start * DAY_SECONDS, START_SECONDS + end * DAY_SECONDS + DAY_SECONDS * (end == 7)
    )
    log = read_log(IMPRESSIONS, clicks=CLICKS[~lost_mask[CLICKS.index]])
    (span,) = log.summary.uncovered
    assert (to_day_offset(span.start), to_day_offset(span.end)) == pytest.approx((start, end), abs=0.03)
    assert log.summary.clicks / log.summary.impressions == pytest.approx(len(CLICKS) / len(LOG), rel=0.05)
    assert len(read_impressions(log)) == log.summary.impressions == len(LOG) - log.summary.uncovered_impressions
    prepare(log, tmp_path / "log.parquet")
    assert read_log(tmp_path / "log.parquet", features=log.summary.features).summary == log.summary
    assert read_log(IMPRESSIONS, clicks=CLICKS[~lost_mask[CLICKS.index]], span="all").summary.impressions == len(LOG)


def test_a_real_ctr_drop_is_not_excluded():
    frame = LOG.assign(
        click_time=LOG.click_time.where((LOG.timestamp < START_SECONDS + 4 * DAY_SECONDS) | (LOG.index % 20 == 0))
    )
    assert read_log(frame).summary.impressions == len(LOG)


def test_impressions_whose_clicks_are_truncated_at_export_are_excluded():
    delayed = LOG.assign(
        click_time=LOG.timestamp + np.random.default_rng(0).exponential(DAY_SECONDS / 2, len(LOG)) + 0 * DELAY
    )
    assert not read_log(delayed).summary.uncovered
    log = read_log(
        delayed.assign(click_time=delayed.click_time.where(delayed.click_time < START_SECONDS + 7 * DAY_SECONDS))
    )
    assert log.summary.uncovered[0].reason == "cut at export"
    assert to_day_offset(log.summary.end) == pytest.approx(7 + np.log(0.05) / 2, abs=0.4)


@pytest.mark.parametrize(("hours", "offset"), [(-5, "5h"), (1, "-1h"), (5.5, "-5h30m")])
def test_a_click_clock_offset_is_rejected_unless_specified(hours, offset):
    shifted = LOG.assign(click_time=LOG.click_time + hours * 3600)
    with pytest.raises(InputError, match=f"--click-offset {offset}"):
        read_log(shifted)
    assert_reads_as(shifted, LOG, click_offset=offset)


def test_inspect_reports_validation_errors_instead_of_raising():
    log = read_log(LOG.assign(click_time=LOG.click_time + 3600), ask=False)
    inspection = inspect_log(log, session_gap_us=30 * MINUTE)
    assert (inspection.overall.clicks, "--click-offset -1h" in inspection.questions[0]) == (len(CLICKS), True)


def test_click_times_equal_to_the_impression_times_are_rejected():
    clicks = pd.DataFrame({"ref": CLICKS.impression_id, "time": LOG.timestamp[CLICKS.index], "at": CLICKS.click_time})
    with pytest.raises(InputError, match=r"own time.*--click-column timestamp="):
        read_log(IMPRESSIONS, clicks=clicks, click_columns={"impression_id": "ref"})
    assert_reads_as(IMPRESSIONS, LOG, clicks=clicks, click_columns={"impression_id": "ref", "timestamp": "at"})


def test_delays_are_rejected_as_click_times_but_accepted_in_the_delay_role():
    with pytest.raises(InputError, match="--column delay="):
        read_log(LOG.assign(click_time=DELAY))
    assert_reads_as(LOG.assign(click_time=DELAY.fillna(-1)), LOG, columns={"delay": "click_time"})
    assert_reads_as(IMPRESSIONS.assign(click_delay_ms=DELAY * 1000), LOG)


def test_delays_are_assumed_if_timestamps_have_hourly_resolution():
    log = read_log(LOG.assign(timestamp=LOG.timestamp // 3600 * 3600))
    assert (log.summary.click_times, log.summary.clicks, read_impressions(log).delay_us.any()) == (
        "assumed",
        len(CLICKS),
        False,
    )


@pytest.mark.parametrize(
    "sentinel", ["0000-00-00 00:00:00", "0001-01-01", "9999-12-31 23:59:59", "1970-01-01 01:00", "-1"]
)
def test_a_sentinel_click_time_means_no_click(sentinel):
    frame = LOG[:200]
    assert_reads_as(
        frame.assign(click_time=pd.to_datetime(frame.click_time, unit="s").astype("str").fillna(sentinel)), frame
    )


def test_minus_one_means_no_click_with_relative_times():
    relative = LOG.assign(
        timestamp=LOG.timestamp - START_SECONDS, click_time=(LOG.click_time - START_SECONDS).fillna(-1)
    )
    assert read_log(relative).summary.clicks == len(CLICKS)
