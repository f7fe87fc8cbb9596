"""Paired comparisons of two arms on the same users, with confidence intervals."""

from dataclasses import replace
from typing import Any

import numpy as np

from replay.metrics.aggregates import CLICKS, GROUP_COUNT, REVENUE, ROWS, SHOWN, USERS, MetricAggregates, PerSeed
from replay.metrics.arms import get_null_reason
from replay.metrics.registry import METRICS, TESTED_METRICS, Metric, compute_auc, compute_relative_change, to_finite
from replay.metrics.resampling import (
    Pair,
    PairedSums,
    classify_volume,
    compute_estimate,
    compute_jackknife_variance,
    equalize_volume,
    pair_by_seed,
    resample_sums,
    resample_tables,
)
from replay.metrics.schema import MIN_CLICKS, Comparison, Estimate, FatigueRange, NullReason, Volume
from simulator.events import FloatArray

_STANDARD_ERRORS = 1.959964 + 0.841621  # in the minimum detectable effect: 80% power, two-sided at 5%


@np.errstate(all="ignore")
def compare_arms(
    arm: str, against: str, treatment: PerSeed, baseline: PerSeed, *, equal_volume: bool, half: int | None = None
) -> Comparison:
    """Compare `treatment` with `baseline`. `equal_volume` means that a pacer matched their volumes.

    `half`, 0 or 1, restricts the comparison to that half of the users. Daily amounts still cover all users.
    """
    pairs = pair_by_seed(treatment, baseline)
    volume = classify_volume(_sum_buckets(pairs), equal_volume)
    if half is not None:
        pairs = [(_select_half(pair[0], half), _select_half(pair[1], half)) for pair in pairs]
    totals = _sum_buckets(pairs).mean(axis=0)
    is_corrected = any(run.fatigue_adjustment.any() for pair in pairs for run in pair)
    plain = PairedSums.from_pairs(pairs, volume, corrected=False)
    paired = PairedSums.from_pairs(pairs, volume, corrected=True) if is_corrected else plain
    # The break-even needs no value column: without one, every click (or under cpm every ad) has the same value.
    swapped = replace(paired, sums=[pair_sums[::-1] for pair_sums in paired.sums], has_value=True)

    changes: dict[str, Any] = paired.estimate_tested_changes() | {
        "auc_change": compute_estimate([_resample_auc_change(pair) for pair in pairs]),
        "rig_change": paired.estimate_change(METRICS["rig"], min_value=-np.inf),
        "calibration_change": paired.estimate_change(METRICS["calibration"]),
        "break_even": swapped.estimate_change(METRICS["revenue"]),
    }
    why_null = {name: _explain_null_change(name, plain, *totals) for name, change in changes.items() if change is None}
    # Below the diagonal are the clicks that followed fewer ignored ads under the arm than in the log.
    reduces_exposure = any(np.tril(run.click_transitions.sum(axis=0), -1).any() for pair in pairs for run in pair)
    fatigue = _estimate_fatigue_range(plain, pairs, volume) if is_corrected or reduces_exposure else None
    show_rate, baseline_show_rate = METRICS["show_rate"].compute(totals)
    shown_change = show_rate / baseline_show_rate - 1
    withholds_ads = volume == "different" and shown_change < 0 and plain.has_same_pricing
    value, share = _estimate_replacement_value(plain) if withholds_ads else (None, None)
    sample_sizes = {
        metric.change_key: _estimate_sample_size(pairs, metric, change.value)
        for metric in TESTED_METRICS
        if (change := changes[metric.change_key]) and baseline[0].user_count
    }
    min_clicks = round(totals[:, CLICKS].min())
    return Comparison(
        arm=arm,
        against=against,
        **changes,
        revenue_per_day=_convert_to_daily_amount(changes["revenue_change"], baseline),
        replacement_value=value if baseline[0].has_value else None,
        replacement_share=share,
        test_users={name: user_count for name, user_count in sample_sizes.items() if user_count},
        fatigue_corrected=is_corrected,
        fatigue=fatigue,
        shown_change=to_finite(shown_change),
        volume=volume,
        too_few_clicks=min_clicks < MIN_CLICKS,
        fewest_clicks=min_clicks,
        same_impressions=totals[0, ROWS] == totals[1, ROWS],
        why_null=why_null | ({} if fatigue else {"fatigue": NullReason.NO_EXPOSURE_CHANGE}),
    )


def _sum_buckets(pairs: list[Pair]) -> FloatArray:
    return np.array([[run.by_bucket.sum(axis=0) for run in pair] for pair in pairs])


def _select_half(run: MetricAggregates, half: int) -> MetricAggregates:
    """Keep the even (0) or odd (1) buckets. `by_score` has no buckets, so it is rebuilt from `by_knot`."""
    names = ("by_bucket", "fatigue_adjustment", "by_knot", "by_logged_level", "click_transitions")
    tables = {name: getattr(run, name).copy() for name in names}
    for table in tables.values():
        table[1 - half :: 2] = 0
    return replace(run, **tables, by_score=tables["by_knot"].sum(axis=0, dtype=np.float64).T)


def _resample_auc_change(pair: Pair) -> FloatArray:
    """The point estimate comes from the fine score bins, and its jackknife deviations from the coarse knots."""
    used_mask = np.any([run.by_knot.any(axis=(1, 2)) for run in pair], axis=0)
    knot_aucs = [compute_auc(resample_sums(run.by_knot, used_mask)) for run in pair]
    aucs = [auc - auc[0] + compute_auc(run.by_score.T) for auc, run in zip(knot_aucs, pair, strict=True)]
    return compute_relative_change(*aucs)


def _explain_null_change(name: str, paired: PairedSums, treatment: FloatArray, baseline: FloatArray) -> NullReason:
    if name == "revenue_change" and not paired.has_value:
        return NullReason.NO_VALUES
    if name in ("revenue_change", "break_even"):
        return NullReason.NO_REVENUE if paired.has_same_pricing else NullReason.DIFFERENT_PRICING
    if name in ("ctr_lift", "clicks_change"):
        return get_null_reason(treatment if baseline[CLICKS] else baseline, is_delivery=True)
    for sums in (treatment, baseline):
        if not np.isfinite(METRICS["rig"].compute(sums)):
            return get_null_reason(sums, is_delivery=False)
    return NullReason.NONPOSITIVE_BASELINE


def _estimate_fatigue_range(plain: PairedSums, pairs: list[Pair], volume: Volume) -> FatigueRange | None:
    full_fatigue = replace(plain, sums=[_resample_fatigue_bound(pair, volume) for pair in pairs], has_value=False)
    bounds = {"users_differ": plain.estimate_tested_changes(), "users_tire": full_fatigue.estimate_tested_changes()}
    is_defined = all(bound["ctr_lift"] and bound["clicks_change"] for bound in bounds.values())
    return FatigueRange.model_validate(bounds) if is_defined else None


def _resample_fatigue_bound(pair: Pair, volume: Volume) -> FloatArray:
    """Return the sums for `users_tire`, which attributes the whole fall in CTR after ignored ads to fatigue.

    A click after k ignored ads in the log, but k' under the arm, counts ctr[k'] / ctr[k]. `ctr` is the log's CTR at
    each level. It is resampled too, so that the interval includes its sampling error.
    """
    by_group = [run.by_bucket.reshape(-1, GROUP_COUNT, run.by_bucket.shape[1]).sum(axis=0) for run in pair]
    used_mask = by_group[0][:, ROWS] + by_group[1][:, ROWS] > 0
    sums = equalize_volume(resample_tables(by_group, used_mask), np.array([run.marginal_sums for run in pair]), volume)
    for run, arm_sums in zip(pair, sums, strict=True):
        levels = resample_sums(run.by_logged_level, used_mask)
        ctr = levels[:, 1] / levels.sum(axis=1)
        weight = ctr[:, np.newaxis, :] / ctr[:, :, np.newaxis]
        extra_clicks = resample_sums(run.click_transitions, used_mask) * np.where(np.isfinite(weight), weight - 1, 0)
        arm_sums[:, CLICKS] += extra_clicks.sum(axis=(1, 2))
    return sums


def _convert_to_daily_amount(change: Estimate | None, baseline: PerSeed) -> Estimate | None:
    """Convert a relative `change` in the revenue of `baseline` to an amount per day."""
    revenue = np.mean([run.by_bucket[:, REVENUE].sum() + run.fatigue_adjustment[:, 1].sum() for run in baseline])
    return change.scale(revenue / baseline[0].day_count) if change and baseline[0].day_count else None


def _estimate_replacement_value(paired: PairedSums) -> tuple[Estimate | None, Estimate | None]:
    """Return the break-even revenue of a withheld slot: as an amount, and as a share of the baseline's mean per ad."""
    revenue_changes, volume_changes = (paired.compute_changes(METRICS[name]) for name in ("revenue", "show_rate"))
    min_variance = paired.compute_min_variance(METRICS["revenue"]) / volume_changes[0][0] ** 2
    share = compute_estimate(list(map(np.divide, revenue_changes, volume_changes, strict=True)), min_variance)
    revenue_per_ad = float(np.mean([baseline[0, REVENUE] / baseline[0, SHOWN] for _, baseline in paired.sums]))
    return share and share.scale(revenue_per_ad), share


def _estimate_sample_size(pairs: list[Pair], metric: Metric, effect_size: float) -> int | None:
    """Return the total number of users that a 50/50 test needs to detect a relative change of `effect_size`.

    The arms of a live test have different users, so no noise cancels as it does in a paired replay.
    """
    treatment, baseline = np.mean([[_compute_user_variance(run, metric) for run in pair] for pair in pairs], axis=0)
    user_count = 2 * (treatment * (1 + effect_size) ** 2 + baseline) * (_STANDARD_ERRORS / np.float64(effect_size)) ** 2
    return int(np.ceil(user_count)) if 0 < user_count < 2**53 else None


def _compute_user_variance(run: MetricAggregates, metric: Metric) -> float:
    """Return the relative variance of `metric.live_formula` for a sample of one user."""
    assert metric.live_formula
    sums = resample_sums(run.by_bucket, run.by_bucket[:, ROWS] > 0)
    values = metric.live_formula(sums)
    return compute_jackknife_variance(values / values[0])[0] * sums[0, USERS] if len(sums) > 2 else np.nan
