import numpy as np
import pytest
from scipy.stats import t
from sklearn.metrics import log_loss, roc_auc_score

from replay.metrics.aggregates import LEVELS, compute_buckets
from replay.metrics.arms import compute_arm_metrics
from replay.metrics.comparisons import compare_arms
from replay.metrics.resampling import _compute_t_quantile
from tests.metrics.harness import SyntheticRows


def compare_pair(treatment, baseline, paced=False):
    return compare_arms("a", "b", [treatment], [baseline], equal_volume=paced)


def get_width(estimate):
    return estimate.high - estimate.low


def test_intervals_agree_with_a_plain_bootstrap_of_users():
    rows = SyntheticRows.generate(row_count=8000, user_count=500, log_odds=-1.5)
    treatment, baseline = rows.serve(rows.draw_scores(0.5)), rows.serve(rows.draw_scores(0.6))
    treatment = treatment._replace(shown=treatment.score > 0.1)
    label = treatment.clicked

    def compute_changes(weight):
        def compute_metrics(arm):
            shown = weight * arm.shown
            auc = roc_auc_score(label, arm.score, sample_weight=weight)
            loss = log_loss(label, arm.score, sample_weight=weight)
            return np.array([shown @ label / shown.sum(), shown @ label, shown @ (label * rows.batch.value), loss, auc])

        return compute_metrics(treatment) / compute_metrics(baseline) - 1

    replicates = [compute_changes(rows.random.poisson(1, 501)[rows.batch.user]) for _ in range(200)]
    comparison = compare_pair(rows.aggregate_arm(treatment), rows.aggregate_arm(baseline))
    estimates = [
        comparison.ctr_lift,
        comparison.clicks_change,
        comparison.revenue_change,
        comparison.ne_change,
        comparison.auc_change,
    ]
    assert [estimate.value for estimate in estimates] == pytest.approx(compute_changes(np.ones(8000)), abs=3e-5)
    assert [get_width(estimate) for estimate in estimates] == pytest.approx(
        2 * 1.96 * np.std(replicates, axis=0), rel=0.2
    )


def test_identical_arms_differ_by_exactly_zero():
    rows = SyntheticRows.generate()
    aggregates = rows.aggregate_arm(rows.serve(rows.draw_scores(0.5), keep=0.8))
    comparison = compare_pair(aggregates, aggregates, paced=True)
    for change in (
        comparison.ctr_lift,
        comparison.clicks_change,
        comparison.ne_change,
        comparison.auc_change,
        comparison.break_even,
    ):
        assert (change.low, change.value, change.high, change.sign) == (0, 0, 0, 0)
    assert (comparison.volume, comparison.test_users, comparison.revenue_per_day.high) == ("equal", {}, 0)


@pytest.mark.parametrize("log_odds", [-5, -2.5])
def test_a_slightly_smaller_volume_is_not_a_significant_gain(log_odds):
    significant_count = uncorrected_gain_count = 0
    for seed in range(20):
        rows = SyntheticRows.generate(row_count=50_000, log_odds=log_odds, seed=seed)
        score = rows.draw_scores(0.5)
        fewer, more = (rows.aggregate_arm(rows.serve(score, keep)) for keep in (0.799, 0.801))
        assert compare_pair(fewer, more, paced=True).volume == "corrected"
        significant_count += compare_pair(fewer, more, paced=True).ctr_lift.sign != 0
        uncorrected_gain_count += compare_pair(fewer, more).ctr_lift.value > 0
    assert significant_count <= 1
    assert uncorrected_gain_count >= 14


def test_arms_paced_to_different_shares_report_different_volume():
    rows = SyntheticRows.generate()
    low_volume, high_volume = (rows.serve(rows.probability, keep) for keep in (0.5, 0.9))
    comparison = compare_pair(rows.aggregate_arm(low_volume), rows.aggregate_arm(high_volume), paced=True)
    assert comparison.volume == "different"
    assert comparison.shown_change == pytest.approx(5 / 9 - 1)
    assert comparison.clicks_change.value == pytest.approx(
        low_volume.clicked[low_volume.shown].sum() / high_volume.clicked[high_volume.shown].sum() - 1
    )


def test_break_even_offsets_the_revenue_of_withheld_ads():
    rows = SyntheticRows.generate()
    arms = [rows.serve(rows.probability, keep) for keep in (0.8, 1)]
    with_values = compare_pair(*(rows.aggregate_arm(arm) for arm in arms))
    assert (1 + with_values.break_even.value) * (1 + with_values.revenue_change.value) == pytest.approx(1)
    by_click = compare_pair(*(rows.aggregate_arm(arm, has_value=False) for arm in arms))
    assert (1 + by_click.break_even.value) * (1 + by_click.clicks_change.value) == pytest.approx(1)
    by_ad = compare_pair(*(rows.aggregate_arm(arm, has_value=False, pricing="cpm") for arm in arms))
    assert by_ad.break_even.value == pytest.approx(0.25)


def test_the_fatigue_bound_weights_clicks_by_the_ratio_of_logged_ctrs():
    rows = SyntheticRows.generate(user_count=500)
    treatment, label = rows.serve(rows.draw_scores(0.5), keep=0.8), rows.batch.clicked
    counts = [rows.count_ignored(shown, label) for shown in (treatment.shown, np.ones(20_000, bool))]
    ignored, logged = np.searchsorted(LEVELS, counts, "right") - 1
    comparison = compare_pair(rows.aggregate_arm(treatment), rows.aggregate_arm(rows.serve(treatment.score)))
    ctr = np.array([label[logged == k].mean() for k in range(logged.max() + 1)])
    clicks = (ctr[ignored] / ctr[logged])[label & treatment.shown].sum()
    assert comparison.fatigue.users_tire.clicks_change.value == pytest.approx(clicks / label.sum() - 1)
    assert comparison.fatigue.users_differ.ctr_lift == comparison.ctr_lift


def test_a_corrected_change_is_significant_only_if_plain_replay_agrees():
    rows = SyntheticRows.generate()
    score = rows.draw_scores(0.5)
    treatment, baseline = (rows.aggregate_arm(rows.serve(score, keep)) for keep in (0.8, 1))
    plain = compare_pair(treatment, baseline)
    treatment.fatigue_adjustment[:] = 0.5, 1
    comparison, baseline_metrics = compare_pair(treatment, baseline), compute_arm_metrics([baseline])
    assert (plain.fatigue_corrected, comparison.fatigue_corrected) == (False, True)
    assert comparison.clicks_change.value - plain.clicks_change.value == pytest.approx(512 / baseline_metrics.clicks)
    assert comparison.revenue_change.value - plain.revenue_change.value == pytest.approx(
        1024 / baseline_metrics.revenue
    )
    assert comparison.fatigue.users_differ.revenue_change.value == plain.revenue_change.value
    assert (comparison.clicks_change.sign, comparison.get_sign("clicks_change"), comparison.get_sign("ctr_lift")) == (
        1,
        0,
        1,
    )
    assert comparison.replacement_value.value == pytest.approx(plain.replacement_value.value)


@pytest.mark.parametrize("pricing", ["cpc", "cpm"])
def test_revenue_is_reported_per_day_and_per_withheld_slot(pricing):
    rows = SyntheticRows.generate()
    treatment, baseline = (rows.aggregate_arm(rows.serve(rows.probability, keep), pricing=pricing) for keep in (0.8, 1))
    comparison, treatment_revenue, baseline_revenue = (
        compare_pair(treatment, baseline),
        compute_arm_metrics([treatment]).revenue,
        compute_arm_metrics([baseline]).revenue,
    )
    assert comparison.revenue_per_day.value == pytest.approx((treatment_revenue - baseline_revenue) / 2, rel=0.001)
    assert get_width(comparison.revenue_per_day) == pytest.approx(
        get_width(comparison.revenue_change) * baseline_revenue / 2, rel=0.001
    )
    assert comparison.replacement_value.value == pytest.approx((baseline_revenue - treatment_revenue) / 4000)
    assert comparison.replacement_share.value == pytest.approx(
        comparison.replacement_value.value / (baseline_revenue / 20_000)
    )
    assert compare_pair(baseline, treatment).replacement_value is None


def test_half_restricts_the_comparison_to_half_of_the_users():
    rows = SyntheticRows.generate()
    served = rows.serve(rows.probability, 0.8)
    treatment, baseline = rows.aggregate_arm(served), rows.aggregate_arm(rows.serve(rows.draw_scores(1)))
    halves = [compare_arms("a", "b", [treatment], [baseline], equal_volume=False, half=half) for half in (0, 1)]
    for half, comparison in enumerate(halves):
        clicked = served.clicked & (compute_buckets(rows.batch.cluster) % 2 == half)
        assert comparison.clicks_change.value == pytest.approx(served.shown[clicked].mean() - 1)
        assert comparison.auc_change.value == pytest.approx(
            compare_pair(treatment, baseline).auc_change.value, abs=0.03
        )
    daily_revenue = np.mean([comparison.revenue_per_day.value for comparison in halves])
    assert daily_revenue == pytest.approx(compare_pair(treatment, baseline).revenue_per_day.value, rel=0.02)


def test_an_arm_paced_to_a_rule_matches_its_volume_in_every_replicate():
    rows = SyntheticRows.generate(user_count=100)
    paced = rows.serve(rows.probability, 0.5)
    rule = paced._replace(near_threshold=np.zeros(20_000, bool))
    assert (
        get_width(compare_pair(rows.aggregate_arm(rule), rows.aggregate_arm(paced), paced=True).clicks_change) < 0.001
    )


def test_repeats_add_the_variance_between_seeds():
    rows = SyntheticRows.generate()
    baseline = [rows.aggregate_arm(rows.serve(rows.draw_scores(1.0)))] * 3
    seeds = [rows.aggregate_arm(rows.serve(rows.draw_scores(noise))) for noise in (0.2, 0.5, 0.8)]
    per_seed = [compare_pair(seed, baseline[0]).ne_change for seed in seeds]
    pooled = compare_arms("a", "b", seeds, baseline, equal_volume=False).ne_change
    assert pooled.value == pytest.approx(np.mean([estimate.value for estimate in per_seed]))
    assert get_width(pooled) > 2 * max(map(get_width, per_seed))


def test_too_few_clicks_or_users_is_marked():
    def compare_synthetic(**options):
        rows = SyntheticRows.generate(**options)
        return compare_pair(
            rows.aggregate_arm(rows.serve(rows.probability, 0.8)), rows.aggregate_arm(rows.serve(rows.probability))
        )

    assert compare_synthetic(row_count=300).too_few_clicks
    assert 0 < compare_synthetic(row_count=300).fewest_clicks < 100
    assert compare_synthetic(user_count=2).ctr_lift.low is None
    assert compare_synthetic(log_odds=-30).why_null["ctr_lift"] == "no shown ad was clicked"
    rows = SyntheticRows.generate()
    empty = rows.aggregate_arm(rows.serve(rows.probability), warmup_rows=20_000)
    assert compare_pair(empty, empty).why_null["ne_change"] == "no impression was scored"


@pytest.mark.parametrize("degrees_of_freedom", [1, 1.2, 1.5, 2, 5, 30, 1023])
def test_the_t_quantile_matches_scipy(degrees_of_freedom):
    assert _compute_t_quantile(degrees_of_freedom) == pytest.approx(t.ppf(0.975, degrees_of_freedom), rel=0.003)
