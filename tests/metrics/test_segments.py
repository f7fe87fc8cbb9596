from copy import replace

import numpy as np
import pyarrow as pa
import pytest

from replay.metrics.arms import compute_arm_metrics
from replay.metrics.comparisons import compare_arms
from replay.metrics.segments import compute_segments
from simulator.durations import HOUR
from tests.metrics.harness import SyntheticRows


def compare_segments(rows, arms, paced=False, **columns):
    rows.batch = replace(rows.batch, raw=pa.table(columns))
    aggregates_by_arm = dict(
        zip(
            "ab",
            ([aggregates] for aggregates in rows.aggregate_arms(arms, by=tuple(columns), batch_starts=(5000,))),
            strict=True,
        )
    )
    overall = compare_arms("a", "b", aggregates_by_arm["a"], aggregates_by_arm["b"], equal_volume=paced)
    return compute_segments(aggregates_by_arm, [overall]), overall, aggregates_by_arm


def test_segments_sum_to_the_total_with_separate_rare_and_missing_values():
    rows = SyntheticRows.generate()
    site = np.where(rows.random.random(20_000) < 0.7, rows.random.integers(0, 3, 20_000), rows.batch.row + 10)
    missing = rows.random.random(20_000) < 0.1
    tags = [["x", "y"][:count] for count in rows.random.integers(0, 3, 20_000)]
    arms = [rows.serve(rows.probability, keep) for keep in (0.8, 1)]
    segments, _, aggregates_by_arm = compare_segments(
        rows, arms, site=pa.array(site, mask=missing), tags=tags, wide=rows.batch.row % 100
    )
    by_site = {segment.value or segment.kind: segment for segment in segments if segment.column == "site"}
    assert by_site.keys() == {"0", "1", "2", "missing", "other"}
    clicked_mask = (site == 1) & ~missing & arms[0].clicked
    assert by_site["1"].comparisons[0].clicks_change.value == pytest.approx(arms[0].shown[clicked_mask].mean() - 1)
    assert {segment.value for segment in segments if segment.column == "tags"} == {"x", "x, y", None}
    assert sum(segment.column == "wide" for segment in segments) == 25
    for column in ("site", "tags", "wide", "(user)"):
        for arm, overall in ((arm, compute_arm_metrics(aggregates)) for arm, aggregates in aggregates_by_arm.items()):
            segment_arms = [segment.arms[arm] for segment in segments if segment.column == column]
            assert (
                sum(segment_arm.shown for segment_arm in segment_arms),
                sum(segment_arm.clicks for segment_arm in segment_arms),
            ) == (
                overall.shown,
                overall.clicks,
            )
            assert sum(segment_arm.revenue for segment_arm in segment_arms) == pytest.approx(overall.revenue)


def test_a_user_is_new_until_their_first_session_ends():
    rows = SyntheticRows.generate(user_count=500)
    segments, *_ = compare_segments(rows, [rows.serve(rows.probability)] * 2, constant=np.zeros(20_000, int))
    times = [rows.batch.time_us[rows.batch.user == user] for user in range(1, 501)]
    new = sum(1 + np.argmax(np.append(np.diff(time) > HOUR, True)) for time in times)
    assert {segment.value: segment.opportunities for segment in segments[1:]} == {"new": new, "returning": 20_000 - new}


def test_a_segment_with_all_rows_has_the_overall_changes_at_equal_volume():
    rows = SyntheticRows.generate()
    arms = [rows.serve(rows.draw_scores(noise), keep) for noise, keep in ((0.2, 0.799), (1, 0.801))]
    segments, overall, _ = compare_segments(rows, arms, paced=True, constant=np.zeros(20_000, int))
    assert overall.volume == "corrected"
    assert segments[0].comparisons[0].ctr_lift.model_dump() == pytest.approx(overall.ctr_lift.model_dump())


def test_holm_adjustment_rejects_false_positives_and_keeps_a_real_effect():
    unadjusted_count = adjusted_count = 0
    for seed in range(5):
        rows = SyntheticRows.generate(row_count=40_000, log_odds=-1.5, seed=seed)
        arms = [rows.serve(rows.draw_scores(0.5), 0.8) for _ in "ab"]
        segments, *_ = compare_segments(rows, arms, paced=True, site=rows.batch.row % 20)
        unadjusted_count += any(comparison.ctr_lift.sign for segment in segments for comparison in segment.comparisons)
        adjusted_count += any(
            comparison.significant or comparison.stands_out
            for segment in segments
            for comparison in segment.comparisons
        )
    assert (unadjusted_count >= 2, adjusted_count) == (True, 0)

    site = rows.batch.row % 20
    arms[0] = rows.serve(np.where(site == 7, rows.random.permutation(arms[0].score), arms[0].score), 0.8)
    segments, *_ = compare_segments(rows, arms, paced=True, site=site)
    assert [segment.value for segment in segments if "ctr_lift" in segment.comparisons[0].stands_out] == ["7"]


def test_timestamps_are_segmented_by_date():
    rows = SyntheticRows.generate()
    time = pa.array(rows.batch.time_us, pa.timestamp("us", "UTC"))
    segments, *_ = compare_segments(rows, [rows.serve(rows.probability)] * 2, time=time)
    assert {segment.value for segment in segments if segment.column == "time"} == {"1970-01-02", "1970-01-03"}


def test_floats_are_segmented_into_quintiles():
    rows = SyntheticRows.generate()
    price = pa.array(rows.batch.value, mask=rows.batch.row % 10 == 0)
    segments, *_ = compare_segments(rows, [rows.serve(rows.probability)] * 2, price=price)
    assert [segment.opportunities for segment in segments[:6]] == pytest.approx([3600] * 5 + [2000], rel=0.01)
    low, high = map(float, segments[1].value.strip("[)").split(","))
    assert segments[1].opportunities == sum(low <= value < high for value in price.drop_null().to_pylist())
