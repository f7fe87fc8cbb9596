import pickle

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from replay.metrics.accumulation import CellLayout
from replay.metrics.aggregates import BUCKET_COUNT, LEVELS
from replay.metrics.arms import compute_arm_metrics, compute_timeline
from simulator.durations import DAY, HOUR, MINUTE, SECOND
from tests.metrics.harness import SyntheticRows


@pytest.mark.parametrize("log_odds", [-6, -2.5, 1])
def test_metrics_agree_with_scikit_learn(log_odds):
    rows = SyntheticRows.generate(log_odds=log_odds)
    served = rows.serve(rows.draw_scores(0.5), keep=0.8)
    arm, label = compute_arm_metrics([rows.aggregate_arm(served)]), served.clicked
    loss = log_loss(label, served.score)
    assert (arm.opportunities, arm.shown, arm.clicks) == (20_000, 16_000, label[served.shown].sum())
    assert arm.ctr == pytest.approx(label[served.shown].mean())
    assert arm.log_loss == pytest.approx(loss, rel=1e-12)
    assert arm.ne == pytest.approx(loss / log_loss(label, np.full(len(label), label.mean())))
    assert arm.rig == pytest.approx(1 - arm.ne)
    assert arm.auc == pytest.approx(roc_auc_score(label, served.score), abs=5e-5)
    assert arm.calibration == pytest.approx(served.score.sum() / label.sum())


def test_revenue_counts_clicks_under_cpc_and_impressions_under_cpm():
    rows = SyntheticRows.generate()
    served, value = rows.serve(rows.draw_scores(0.5), keep=0.8), rows.batch.value
    assert compute_arm_metrics([rows.aggregate_arm(served)]).revenue == pytest.approx(
        value[served.shown & served.clicked].sum()
    )
    assert compute_arm_metrics([rows.aggregate_arm(served, pricing="cpm")]).revenue == pytest.approx(
        value[served.shown].sum()
    )
    assert compute_arm_metrics([rows.aggregate_arm(served, has_value=False)]).why_null == {
        "revenue": "the log has no value column"
    }


def test_batch_boundaries_do_not_change_the_aggregates():
    rows = SyntheticRows.generate(user_count=200)
    rows.batch.delay_us[:] = rows.random.integers(0, HOUR, 20_000)
    served = rows.serve(rows.draw_scores(0.5), keep=0.8)
    single_batch, many_batches = (
        rows.aggregate_arm(served, batch_starts=batch_starts) for batch_starts in ((), (1, 2, 777, 15_000))
    )
    for name, sums in vars(pickle.loads(pickle.dumps(many_batches))).items():
        assert np.array_equal(sums, getattr(single_batch, name)), name


def test_arms_in_one_pass_have_the_same_aggregates_as_in_separate_passes():
    rows = SyntheticRows.generate(user_count=200)
    score, other = rows.draw_scores(0.5), rows.draw_scores(0.5)
    diverging = np.where(rows.batch.row < 9000, score, other)
    arms = [rows.serve(scores, keep) for scores in (score, diverging, other) for keep in (1, 0.7)]
    arms.append(arms[1]._replace(clicked=rows.random.random(20_000) < 0.1))
    batch_starts = (5000, 10_000)
    for served, joint in zip(arms, rows.aggregate_arms(arms, batch_starts=batch_starts), strict=True):
        for name, sums in vars(rows.aggregate_arm(served, batch_starts=batch_starts)).items():
            assert np.array_equal(sums, getattr(joint, name)), name


@pytest.mark.parametrize("seed", range(3))
def test_ignored_ad_counts_match_the_naive_reference(seed):
    rows = SyntheticRows.generate(row_count=3000, user_count=12, log_odds=-1.5, seed=seed)
    rows.batch.time_us[:] -= rows.batch.time_us % (10 * MINUTE)
    rows.batch.delay_us[:] = rows.random.integers(0, 12, 3000) * 10 * MINUTE
    rows.batch.user[rows.random.random(3000) < 0.05] = 0
    warmup_rows, *batch_starts = np.flatnonzero(np.diff(rows.batch.time_us))[[50, 51, 52, 150]] + 1
    served = rows.serve(rows.draw_scores(0.5), keep=0.7)
    served.shown[:warmup_rows] = True
    scored = (rows.batch.user > 0) & (rows.batch.row >= warmup_rows)
    level = np.searchsorted(LEVELS, rows.count_ignored(served.shown, served.clicked), "right") - 1
    expected = [
        np.bincount(level[scored & mask], minlength=len(LEVELS))
        for mask in (True, served.shown, served.shown & served.clicked)
    ]
    assert (
        rows.aggregate_arm(served, batch_starts=batch_starts, warmup_rows=warmup_rows).by_level.T.tolist()
        == np.array(expected).tolist()
    )
    assert np.count_nonzero(expected[0]) > 8


def test_users_shown_none_excludes_anonymous_rows():
    rows = SyntheticRows.generate(row_count=6000)
    served = rows.serve(rows.draw_scores(0.5), keep=0.5)
    rows.batch.user[:100] = 0
    arm = compute_arm_metrics([rows.aggregate_arm(served)])
    assert sum(level.opportunities for level in arm.by_ignored) == 5900
    offered, reached = (set(rows.batch.user[mask]) - {0} for mask in (slice(None), served.shown))
    assert arm.users_shown_none == pytest.approx(1 - len(reached) / len(offered))


def test_a_log_with_only_dates_covers_a_day_for_each():
    rows = SyntheticRows.generate()
    rows.batch.time_us[:] = np.sort(rows.random.integers(1, 4, 20_000)) * DAY
    arm = compute_arm_metrics([rows.aggregate_arm(rows.serve(rows.probability))])
    assert arm.revenue_per_day == pytest.approx(arm.revenue / 3)


def test_the_reliability_curve_of_true_probabilities_is_the_diagonal():
    rows = SyntheticRows.generate(row_count=100_000)
    curve = compute_arm_metrics([rows.aggregate_arm(rows.serve(rows.probability))]).reliability
    assert [point.opportunities for point in curve] == pytest.approx([10_000] * 10, rel=0.02)
    assert [point.observed for point in curve] == pytest.approx([point.predicted for point in curve], abs=0.012)


def test_scores_of_exactly_0_and_1_have_a_finite_loss():
    rows = SyntheticRows.generate(row_count=1000)
    arm = compute_arm_metrics([rows.aggregate_arm(rows.serve(1.0 - rows.batch.clicked))])
    assert arm.log_loss > 30
    assert arm.auc == 0


def test_undefined_metrics_are_null_with_a_reason():
    rows = SyntheticRows.generate(log_odds=-30)
    arm = compute_arm_metrics([rows.aggregate_arm(rows.serve(rows.draw_scores(0.5)))])
    assert arm.ctr == 0
    assert arm.why_null == dict.fromkeys(["ne", "calibration", "rig", "auc"], "no scored impression was clicked")
    assert (
        compute_arm_metrics([rows.aggregate_arm(rows.serve(rows.probability), warmup_rows=20_000)]).why_null["ctr"]
        == "no impression was scored"
    )


def test_null_reasons_keep_their_released_order():
    rows = SyntheticRows.generate()
    arm = compute_arm_metrics([rows.aggregate_arm(rows.serve(rows.probability), warmup_rows=20_000)])
    assert list(arm.why_null) == ["ctr", "show_rate", "log_loss", "ne", "calibration", "rig", "auc", "users_shown_none"]


def test_the_timeline_sums_to_the_arm_totals():
    rows = SyntheticRows.generate()
    aggregates = rows.aggregate_arm(rows.serve(rows.draw_scores(0.5), keep=0.8))
    points = compute_timeline("online", [aggregates])
    assert [point.time for point in points[:2]] == ["1970-01-02T00:00:00Z", "1970-01-02T00:15:00Z"]
    assert points[0].opportunities == (rows.batch.time_us < DAY + HOUR // 4).sum()
    assert sum(point.clicks for point in points) == compute_arm_metrics([aggregates]).clicks


@pytest.mark.parametrize("span_us", [0, 1, 199 * SECOND, 14 * DAY, 9000 * DAY])
def test_the_timeline_has_at_most_200_points(span_us):
    assert CellLayout(12_345, 12_345 + span_us, []).cell_count - BUCKET_COUNT <= 200


def test_the_delay_curve_gives_the_share_of_clicks_within_each_delay():
    rows = SyntheticRows.generate()
    rows.batch.delay_us[:] = rows.random.integers(0, 11, 20_000) * SECOND
    served = rows.serve(rows.probability, keep=0.5)
    curve = {point.seconds: point.share for point in compute_arm_metrics([rows.aggregate_arm(served)]).delay_curve}
    assert curve[5] == pytest.approx((rows.batch.delay_us[served.shown & served.clicked] <= 5 * SECOND).mean())
    assert (max(curve), curve[10]) == (10, 1)
